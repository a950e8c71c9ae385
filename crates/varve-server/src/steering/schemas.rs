//! Prepares JSON schemas for the grammar compiler.

use serde_json::{Map, Value, json};
use varve_text::Tool;

/// The compiler enforces these formats. By the standard, any other only describes.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// How much of a tool's schema is enforced, unless the tool is strict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rigour {
    /// Every keyword that the compiler knows.
    Full,
    /// Less regular expressions, of which it knows only some.
    NoPatterns,
    AnyObject,
}

/// The schema that a tool's arguments are held to.
pub fn arguments(tool: &Tool, rigour: Rigour) -> Value {
    let mut schema = tool.parameters.clone();
    match rigour {
        _ if tool.is_strict || tool.is_free_text => {}
        Rigour::Full => {}
        Rigour::NoPatterns => edit_strings(&mut schema, "pattern", &|_| None),
        Rigour::AnyObject => schema = json!({}),
    }
    schema["type"] = "object".into();
    schema
}

/// A part of `root` as a schema of its own, whose references still lead where they did.
pub fn excerpt(root: &Value, part: &Value) -> Value {
    let mut schema = json!({"anyOf": [part]});
    if part.to_string().contains("\"$ref\"") {
        schema["$defs"] = json!({"root": root});
        edit_strings(&mut schema, "$id", &|_| None);
        edit_strings(&mut schema, "$ref", &|path| Some(path.replacen('#', "#/$defs/root", 1)));
    }
    schema
}

/// Replaces or removes every string that stands under `key`.
fn edit_strings(schema: &mut Value, key: &str, edit: &dyn Fn(&str) -> Option<String>) {
    edit_objects(schema, &|members| match members.get(key).and_then(Value::as_str).map(edit) {
        Some(Some(text)) => members[key] = text.into(),
        Some(None) => drop(members.shift_remove(key)),
        None => {}
    });
}

/// Leaves alone the values that a schema lists, which are data.
fn edit_objects(value: &mut Value, edit: &dyn Fn(&mut Map<String, Value>)) {
    match value {
        Value::Object(members) => {
            edit(members);
            let schemas = members.iter_mut().filter(|(key, _)| !matches!(key.as_str(), "const" | "enum"));
            schemas.for_each(|(_, member)| edit_objects(member, edit));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| edit_objects(item, edit)),
        _ => {}
    }
}

/// The grammar's term for JSON that fits `schema`, an object. Unless `is_exact`, unknown keywords are passed over.
pub fn json_term(schema: &Value, is_exact: bool) -> String {
    let mut schema = schema.clone();
    edit_strings(&mut schema, "format", &|format| FORMATS.contains(&format).then(|| format.to_owned()));
    // Schema generators write this for a map. It rules nothing out, but the compiler does not know the keyword.
    edit_objects(&mut schema, &|members| {
        if members.contains_key("additionalProperties")
            && members.get("propertyNames") == Some(&json!({"type": "string"}))
        {
            members.shift_remove("propertyNames");
        }
    });
    // With free white space a model can go on for ever without a word.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": !is_exact,
    });
    format!("%json {schema}")
}
