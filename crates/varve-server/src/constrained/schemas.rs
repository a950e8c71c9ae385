//! Prepares JSON schemas for the grammar compiler.

use std::collections::{HashMap, VecDeque};
use std::ptr;

use serde_json::{Map, Value, json};
use varve_text::Tool;

/// The compiler enforces these formats. By the standard, any other only describes.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

const PLAIN_OBJECT_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
];

/// How much of a tool's schema is enforced, unless the tool is strict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Every keyword that the compiler knows.
    Full,
    /// Without `pattern`, since the compiler supports only some regular expressions.
    NoPatterns,
    AnyObject,
}

/// The schema that a tool's arguments are held to.
pub fn arguments(tool: &Tool, strictness: Strictness) -> Value {
    let mut schema = tool.parameters.clone();
    match strictness {
        _ if tool.is_strict || tool.is_free_text => {}
        Strictness::Full => {}
        Strictness::NoPatterns => edit_strings(&mut schema, "pattern", &mut |_| None),
        Strictness::AnyObject => schema = json!({}),
    }
    schema["type"] = "object".into();
    schema
}

/// The properties of a schema that says nothing of an object but which members it has, and which of them it must have.
pub fn plain_properties(schema: &Value) -> Option<&Map<String, Value>> {
    let is_plain = schema.as_object()?.keys().all(|key| PLAIN_OBJECT_KEYWORDS.contains(&key.as_str()));
    let properties = schema["properties"].as_object()?;
    let is_declared = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
    let required =
        schema.get("required").map_or(Some(&[][..]), |names| names.as_array().map(Vec::as_slice))?;
    (is_plain && required.iter().all(is_declared)).then_some(properties)
}

/// A part of `root` as a schema of its own, with the parts that its references lead to and no others.
pub fn excerpt(root: &Value, part: &Value) -> Value {
    let mut numbers = HashMap::new();
    let mut open = VecDeque::from([part]);
    // The part, and then each target in the order of their numbers.
    let mut copies = Vec::new();
    while let Some(mut copy) = open.pop_front().cloned() {
        edit_strings(&mut copy, "$id", &mut |_| None);
        edit_strings(&mut copy, "$ref", &mut |path| {
            let Some(pointer) = path.strip_prefix('#') else { return Some(path.to_owned()) };
            // The compiler may still follow a pointer that is spelled otherwise, such as with percent signs.
            let (target, rest) = root.pointer(pointer).map_or((root, pointer), |target| (target, ""));
            let next = numbers.len();
            let number = numbers.entry(ptr::from_ref(target)).or_insert_with(|| {
                open.push_back(target);
                next
            });
            Some(format!("#/$defs/{number}{rest}"))
        });
        copies.push(copy);
    }
    let targets = copies.drain(1..).enumerate().map(|(number, target)| (number.to_string(), target));
    json!({"$defs": targets.collect::<Value>(), "anyOf": copies})
}

/// Replaces or removes every string that stands under `key`.
fn edit_strings(schema: &mut Value, key: &str, edit: &mut dyn FnMut(&str) -> Option<String>) {
    edit_objects(schema, &mut |members| match members.get(key).and_then(Value::as_str).map(&mut *edit) {
        Some(Some(text)) => members[key] = text.into(),
        Some(None) => drop(members.shift_remove(key)),
        None => {}
    });
}

/// Leaves alone the values that a schema lists, which are data, and takes no property's name for a keyword.
fn edit_objects(value: &mut Value, edit: &mut dyn FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Object(members) => {
            edit(members);
            for (key, member) in members {
                match (key.as_str(), member) {
                    ("const" | "enum", _) => {}
                    ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|schema| edit_objects(schema, edit));
                    }
                    (_, member) => edit_objects(member, edit),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| edit_objects(item, edit)),
        _ => {}
    }
}

/// The grammar's term for JSON that fits `schema`, an object. Unless `is_exact`, unknown keywords are passed over.
pub fn json_term(schema: &Value, is_exact: bool) -> String {
    let mut schema = schema.clone();
    edit_strings(&mut schema, "format", &mut |format| FORMATS.contains(&format).then(|| format.to_owned()));
    // Without titles and descriptions many schemas are equal, and share a rule.
    for key in ["title", "description"] {
        edit_strings(&mut schema, key, &mut |_| None);
    }
    // Schema generators write this for a map. It rules nothing out, but the compiler does not know the keyword.
    edit_objects(&mut schema, &mut |members| {
        if members.contains_key("additionalProperties")
            && members.get("propertyNames") == Some(&json!({"type": "string"}))
        {
            members.shift_remove("propertyNames");
        }
    });
    // If any white space were allowed, a model could generate it for ever.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": !is_exact,
    });
    format!("%json {schema}")
}
