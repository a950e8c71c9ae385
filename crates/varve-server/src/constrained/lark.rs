//! Writes what a request demands as a grammar in llguidance's Lark dialect.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::Value;
use varve_text::schema::{branches, listed_values, types};
use varve_text::{CallStyle, Tool};

use super::schemas::{self, Strictness};
use super::spec::GrammarSpec;

const MAX_BYTES: usize = 4 << 20;
const END_OF_VALUE: &str = "\n</parameter>";

/// `opener_token` is the control token that starts a call, if the vocabulary has one.
pub fn grammar(
    spec: &GrammarSpec,
    strictness: Strictness,
    opener_token: Option<u32>,
) -> Result<String, String> {
    let mut rules = Rules::default();
    let mut replies = Vec::new();
    if let Some(schema) = &spec.schema {
        replies.push(rules.add("", &schemas::json_term(&schema.value, true))?);
    }
    if !spec.tools.is_empty() {
        replies.push(rules.calls(spec, strictness, opener_token)?);
    }
    let lead = if spec.follows_reasoning { r"/\n\n?/? " } else { "" };
    let any_text = r#"any_text[suffix="</parameter>"]: /(?s:.*)/"#;
    Ok(format!("start: {lead}({})\n{any_text}\n{}", replies.join(" | "), rules.text))
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

#[derive(Default)]
struct Rules {
    text: String,
    /// Each rule's number, by its definition. Equal rules are shared, because the compiler limits the number of
    /// symbols.
    numbers: HashMap<String, usize>,
    /// Repeated definitions count too, which bounds the work.
    bytes: usize,
}

impl Rules {
    /// Gives the rule's name.
    fn add(&mut self, attributes: &str, body: &str) -> Result<String, String> {
        self.bytes += body.len();
        if self.bytes > MAX_BYTES {
            return Err(format!("its grammar exceeds {} MiB", MAX_BYTES >> 20));
        }
        let next = self.numbers.len();
        let number = self.numbers.entry(format!("{attributes}: {body}")).or_insert_with_key(|definition| {
            self.text += &format!("rule_{next}{definition}\n");
            next
        });
        Ok(format!("rule_{number}"))
    }

    fn calls(
        &mut self,
        spec: &GrammarSpec,
        strictness: Strictness,
        opener_token: Option<u32>,
    ) -> Result<String, String> {
        let mut each = Vec::new();
        for tool in &spec.tools {
            let schema = schemas::arguments(tool, strictness);
            each.push(match spec.style {
                CallStyle::Xml => self.xml_call(tool, &schema)?,
                CallStyle::Json | CallStyle::JsonList => self.json_call(tool, &schema)?,
            });
        }
        let call = self.add("", &each.join(" | "))?;
        let opener = match opener_token {
            Some(token) => format!("<[{token}]>"),
            None => literal(spec.style.opener()),
        };
        let several = |item: &str, separator: &str| match spec.is_single_call {
            true => item.to_owned(),
            false => format!("{item} ({} {item})*", literal(separator)),
        };
        Ok(match spec.style {
            CallStyle::JsonList => format!(r#"{opener} "[" {} "]""#, several(&call, ", ")),
            CallStyle::Xml | CallStyle::Json => {
                several(&format!(r#"{opener} "\n" {call} "\n</tool_call>""#), "\n")
            }
        })
    }

    fn json_call(&mut self, tool: &Tool, schema: &Value) -> Result<String, String> {
        let start = literal(&format!("{{\"name\": {}, \"arguments\": ", literal(&tool.name)));
        Ok(format!(r#"{start} {} "}}""#, self.add("", &schemas::json_term(schema, tool.is_strict))?))
    }

    fn xml_call(&mut self, tool: &Tool, root: &Value) -> Result<String, String> {
        let forms = branches(root, root).into_iter().map(|object| self.xml_parameters(tool, root, object));
        let forms = forms.collect::<Result<Vec<_>, _>>()?.join(" | ");
        Ok(format!("{} ({forms})", literal(&format!("<function={}>\n", tool.name))))
    }

    /// The parameters come in the schema's order.
    fn xml_parameters(&mut self, tool: &Tool, root: &Value, object: &Value) -> Result<String, String> {
        let required: Vec<_> =
            object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let declared = object["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        let undeclared = required.iter().copied().filter(|&name| object["properties"].get(name).is_none());
        let mut terms = String::new();
        for name in declared.chain(undeclared) {
            let start = literal(&format!("<parameter={name}>\n"));
            let value = self.xml_value(tool, root, &object["properties"][name])?;
            let value = self.add("", &value)?;
            terms +=
                &format!(r#"({start} {value} "\n"){} "#, if required.contains(&name) { "" } else { "?" });
        }
        if terms.is_empty() && object.get("properties").is_none() && object["additionalProperties"] != false {
            terms += r#"(/<parameter=[^<>\n]{1,64}>\n/ any_text "\n")* "#;
        }
        Ok(terms + r#""</function>""#)
    }

    /// Strings are bare and other values are JSON. The closing tag is included.
    fn xml_value(&mut self, tool: &Tool, root: &Value, schema: &Value) -> Result<String, String> {
        let mut forms = Vec::new();
        for branch in branches(root, schema) {
            if let Some(values) = listed_values(branch) {
                let spelling =
                    |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                forms.extend(values.iter().map(|value| literal(&(spelling(value) + END_OF_VALUE))));
            } else if !types(branch).contains(&"string") {
                let json =
                    self.add("", &schemas::json_term(&schemas::excerpt(root, branch), tool.is_strict))?;
                forms.push(format!("{json} {}", literal(END_OF_VALUE)));
            } else if let Some(shape) = string_shape(branch) {
                forms.push(self.add(&format!("[suffix={}]", literal(END_OF_VALUE)), &shape)?);
            } else {
                return Ok("any_text".to_owned());
            }
        }
        Ok(if forms.is_empty() { "any_text".to_owned() } else { forms.join(" | ") })
    }
}

/// The terminal for a string with a pattern or bounds on its length.
fn string_shape(schema: &Value) -> Option<String> {
    let mut shapes = Vec::new();
    if let Some(pattern) = schema["pattern"].as_str() {
        // A schema's pattern may match anywhere unless it is anchored.
        let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (pattern, after) = anchored.map_or((pattern, "(?s:.*)"), |rest| (rest, ""));
        shapes.push(format!("/{before}(?:{}){after}/", regex_to_lark(pattern, "dw")));
    }
    let least = schema["minLength"].as_u64();
    let most = schema["maxLength"].as_u64();
    if least.or(most).is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        shapes.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
    }
    (!shapes.is_empty()).then(|| shapes.join(" & "))
}
