//! Writes what a request demands as a grammar in llguidance's Lark dialect.

use std::collections::{HashMap, HashSet};

use llguidance::regex_to_lark;
use serde_json::Value;
use varve_text::schema::{branches, listed_values, types};
use varve_text::{CallStyle, Markers, Tool, harmony, inkling, xml_grammar};

use super::schemas::{self, Strictness};
use super::spec::GrammarSpec;

const MAX_BYTES: usize = 4 << 20;
/// The bits in the argument of one of llguidance's parametric rules.
const MAX_UNORDERED: usize = 64;
/// A string in XML, up to and with its end, which [`xml_grammar`] describes. Of `plain_text` and `to_own_element`, the
/// one that ends first counts. `more_text` starts after a `<`, which may be that of the next closing tag.
const ANY_TEXT: &str = r"any_text: plain_text | to_own_element to_closing_tag more_text*
plain_text[lazy]: LINES? CLOSING_LINE
to_own_element[lazy]: /(?s:.*)<parameter[ >]/
to_closing_tag[lazy]: LINES CLOSING_LINE
more_text[lazy]: (/\/parameter>\n</ | LINES CLOSING_LINE) & ~/(parameter=|\/function>)(?s:.*)/
LINES: /(?s:.*)\n/
CLOSING_LINE: CLOSING_TAG /\n</
CLOSING_TAG: /([^\n<]*[^\n< \t][ \t]*)?<\/parameter>/";
/// The strings that a parser would end before the closing tag that follows them. Any bytes are written as the
/// complement of nothing, since with `.*` the lexer would try every permitted length before it rules a string out.
const ENDS_EARLY: &str = r#"(LINES? CLOSING_TAG ("\n<" ~/[^\s\S]/)?)"#;

/// Gives the control token that has a spelling, if the vocabulary has one.
type ControlToken<'a> = &'a dyn Fn(&str) -> Option<u32>;

pub fn grammar(
    spec: &GrammarSpec,
    strictness: Strictness,
    control_token: ControlToken,
) -> Result<String, String> {
    let token = |spelling| marker(spelling, control_token);
    let mut rules = Rules::default();
    let mut replies = Vec::new();
    if let Some(schema) = &spec.schema {
        let json = rules.add("", &schemas::json_term(&schema.value, true))?;
        replies.push(match spec.style {
            CallStyle::Harmony => harmony_header(harmony::REPLY_CHANNEL, "", control_token) + &json,
            CallStyle::Inkling => format!("{} {json} {}", token(inkling::REPLY), token(inkling::END)),
            CallStyle::Xml | CallStyle::Json | CallStyle::JsonList => json,
        });
    }
    if !spec.tools.is_empty() {
        replies.push(rules.calls(spec, strictness, control_token)?);
    }
    let lead = match spec.style {
        _ if !(spec.is_forced && spec.follows_reasoning) => String::new(),
        CallStyle::Harmony => format!("{} {} ", token(harmony::START), literal(harmony::ROLE)),
        CallStyle::Inkling => token(inkling::START) + " ",
        CallStyle::Xml | CallStyle::Json | CallStyle::JsonList => r"/\n\n?/? ".to_owned(),
    };
    Ok(format!("start: {lead}({})\n{ANY_TEXT}\n{}", replies.join(" | "), rules.text))
}

fn marker(spelling: &str, control_token: ControlToken) -> String {
    control_token(spelling).map_or_else(|| literal(spelling), |token| format!("<[{token}]>"))
}

/// The header of a Harmony message in JSON, from its channel on. `recipient` is a term that follows the channel.
fn harmony_header(channel: &str, recipient: &str, control_token: ControlToken) -> String {
    let start = marker(harmony::CHANNEL, control_token);
    format!("{start} {} {recipient} {}", literal(channel), harmony_header_end(control_token))
}

fn harmony_header_end(control_token: ControlToken) -> String {
    let [constrain, message] = [harmony::CONSTRAIN, harmony::MESSAGE].map(|text| marker(text, control_token));
    format!(r#"(" " {constrain}? "json")? {message} "#)
}

fn json_call(tool: &Tool, arguments: &str) -> String {
    let start = literal(&format!("{{\"name\": {}, \"arguments\": ", literal(&tool.name)));
    format!(r#"{start} {arguments} "}}""#)
}

/// If the grammar `is_forced` it starts before the channel. Otherwise it starts at the recipient, which a model may name
/// before the channel or after it.
fn harmony_call(tool: &Tool, arguments: &str, is_forced: bool, control_token: ControlToken) -> String {
    let recipient = literal(&format!("{}.{}", CallStyle::Harmony.opener(), tool.name));
    let header = if is_forced {
        harmony_header(harmony::CALL_CHANNEL, &format!(r#"" " {recipient}"#), control_token)
    } else {
        let channel =
            format!("{} {}", marker(harmony::CHANNEL, control_token), literal(harmony::CALL_CHANNEL));
        format!("{recipient} ({channel})? {}", harmony_header_end(control_token))
    };
    header + arguments
}

/// If the grammar `is_forced` it starts at the name in the header, which a model may leave out.
fn inkling_call(tool: &Tool, arguments: &str, is_forced: bool, control_token: ControlToken) -> String {
    let name = if is_forced { literal(&tool.name) + "? " } else { String::new() };
    let [opener, end] = [CallStyle::Inkling.opener(), inkling::END].map(|text| marker(text, control_token));
    let start = literal(&format!("{{\"name\":{},\"args\":", literal(&tool.name)));
    format!(r#"{name}{opener} {start} {arguments} "}}" {end}"#)
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn required_names(object: &Value) -> impl Iterator<Item = &str> {
    object["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// A parameter in XML or a member in JSON, with its value.
struct Parameter {
    term: String,
    is_required: bool,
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
        self.add_recursive(attributes, |_| body.to_owned())
    }

    /// `body` gets the rule's own name.
    fn add_recursive(&mut self, attributes: &str, body: impl Fn(&str) -> String) -> Result<String, String> {
        let definition = format!("{attributes}: {}", body(""));
        self.bytes += definition.len();
        if self.bytes > MAX_BYTES {
            return Err(format!("its grammar exceeds {} MiB", MAX_BYTES >> 20));
        }
        let next = self.numbers.len();
        let number = self.numbers.entry(definition).or_insert_with(|| {
            self.text += &format!("rule_{next}{attributes}: {}\n", body(&format!("rule_{next}")));
            next
        });
        Ok(format!("rule_{number}"))
    }

    fn calls(
        &mut self,
        spec: &GrammarSpec,
        strictness: Strictness,
        control_token: ControlToken,
    ) -> Result<String, String> {
        let mut each = Vec::new();
        for tool in &spec.tools {
            let schema = schemas::arguments(tool, strictness);
            let mut json = || self.json_arguments(tool, &schema, spec.keeps_order);
            each.push(match spec.style {
                CallStyle::Json | CallStyle::JsonList => json_call(tool, &json()?),
                CallStyle::Harmony => harmony_call(tool, &json()?, spec.is_forced, control_token),
                CallStyle::Inkling => inkling_call(tool, &json()?, spec.is_forced, control_token),
                CallStyle::Xml => self.xml_call(tool, &schema)?,
            });
        }
        let call = self.add("", &each.join(" | "))?;
        let Markers { call_start, call_end, .. } = spec.style.markers();
        let opener = marker(call_start, control_token);
        let several = |item: &str, separator: &str| match spec.is_single_call {
            true => item.to_owned(),
            false => format!("{item} ({} {item})*", literal(separator)),
        };
        Ok(match spec.style {
            // A turn ends with its first call.
            CallStyle::Harmony => call,
            CallStyle::Inkling if spec.is_forced && !spec.is_single_call => {
                format!("{call} ({} {call})*", marker(inkling::START, control_token))
            }
            CallStyle::Inkling => call,
            CallStyle::JsonList => format!(r#"{opener} "[" {} "]""#, several(&call, ", ")),
            CallStyle::Xml | CallStyle::Json => {
                let wrapped = format!(r#"{opener} "\n" {call} {}"#, literal(&format!("\n{call_end}")));
                // Between the calls that it makes by choice, the model is free.
                if spec.is_forced { several(&wrapped, "\n") } else { wrapped }
            }
        })
    }

    /// The compiler's own grammar for an object has its members in the schema's order. A model that begins with a later
    /// one could then no longer give an earlier one that is optional.
    fn json_arguments(&mut self, tool: &Tool, root: &Value, keeps_order: bool) -> Result<String, String> {
        let properties =
            schemas::plain_properties(root).filter(|all| (2..=MAX_UNORDERED).contains(&all.len()));
        let Some(properties) = properties.filter(|_| !keeps_order) else {
            return self.add("", &schemas::json_term(root, tool.is_strict));
        };
        let member = |rules: &mut Self, key: &str, schema: &Value| {
            let value =
                rules.add("", &schemas::json_term(&schemas::excerpt(root, schema), tool.is_strict))?;
            rules.add("", &format!("{key} /: ?/ {value}"))
        };
        let required: HashSet<_> = required_names(root).collect();
        let mut parameters = Vec::new();
        let mut others = String::new();
        for (name, schema) in properties {
            let key = literal(&literal(name));
            parameters.push(Parameter {
                term: member(self, &key, schema)?,
                is_required: required.contains(&**name),
            });
            others += &format!(" & ~{key}");
        }
        let further = match root.get("additionalProperties").unwrap_or(&Value::Bool(true)) {
            Value::Bool(false) => None,
            schema => {
                // With escapes, a further key could spell a declared one.
                let key = self.add("[lazy]", &format!(r#"/"[^"\\\x00-\x1f]*"/{others}"#))?;
                Some(member(self, &key, schema)?)
            }
        };
        let rest = self.in_any_order(&mut parameters, further.as_deref(), "/, ?/ ", "}")?;
        let first =
            |(bit, Parameter { term, .. }): (usize, &Parameter)| format!("{term} {rest}::{:#x}", 1u64 << bit);
        let mut starts: Vec<_> = parameters.iter().enumerate().map(first).collect();
        starts.extend(further.map(|term| format!("{term} {rest}::0x0")));
        starts.extend(required.is_empty().then(|| literal("}")));
        self.add("", &format!(r#""{{" ({})"#, starts.join(" | ")))
    }

    fn xml_call(&mut self, tool: &Tool, root: &Value) -> Result<String, String> {
        let forms = branches(root, root).into_iter().map(|object| self.xml_parameters(tool, root, object));
        let forms = forms.collect::<Result<Vec<_>, _>>()?.join(" | ");
        Ok(format!("{} ({forms})", literal(&format!("<function={}>\n<", tool.name))))
    }

    /// The parameters and the function's closing tag. Each tag's `<` ends the term before it.
    fn xml_parameters(&mut self, tool: &Tool, root: &Value, object: &Value) -> Result<String, String> {
        let required: HashSet<_> = required_names(object).collect();
        let declared = object["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        let mut seen = HashSet::new();
        let undeclared = required_names(object)
            .filter(|&name| object["properties"].get(name).is_none() && seen.insert(name));
        let mut parameters = Vec::new();
        let mut tags = Vec::new();
        for name in declared.chain(undeclared) {
            let tag = literal(&format!("parameter={name}>\n"));
            let value = self.xml_value(tool, root, &object["properties"][name])?;
            parameters.push(Parameter {
                term: format!("{tag} {}", self.add("", &value)?),
                is_required: required.contains(name),
            });
            tags.push(tag);
        }
        let additional = &object["additionalProperties"];
        let is_open = if additional.is_null() {
            tags.is_empty() && object.get("properties").is_none()
        } else {
            *additional != false
        };
        let mut further = None;
        if is_open {
            let others: String = tags.iter().map(|tag| format!(" & ~{tag}")).collect();
            let tag = self.add("[lazy]", &format!(r"/parameter=[^<>\n =]{{1,64}}>\n/{others}"))?;
            further = Some(format!("{tag} ({})", self.xml_value(tool, root, additional)?));
        }
        if (1..=MAX_UNORDERED).contains(&parameters.len()) {
            return Ok(self.in_any_order(&mut parameters, further.as_deref(), "", "/function>")? + "::0x0");
        }
        let optional = |Parameter { term, is_required }: &Parameter| {
            format!("({term}){} ", if *is_required { "" } else { "?" })
        };
        let further = further.map(|term| format!("({term})* ")).unwrap_or_default();
        Ok(format!(r#"{}{further}"/function>""#, parameters.iter().map(optional).collect::<String>()))
    }

    /// A parametric rule, whose argument has a bit for each parameter that has come, by its place in `parameters` after
    /// this call. The term `lead` goes before each of them, and the text `closer` after the last.
    fn in_any_order(
        &mut self,
        parameters: &mut [Parameter],
        further: Option<&str>,
        lead: &str,
        closer: &str,
    ) -> Result<String, String> {
        parameters.sort_by_key(|parameter| !parameter.is_required);
        let end = match parameters.iter().filter(|parameter| parameter.is_required).count() {
            0 => literal(closer),
            required => format!("{} %if is_ones([0:{required}])", literal(closer)),
        };
        let body = |rule: &str| {
            let next = |(bit, Parameter { term, .. }): (usize, &Parameter)| {
                format!("{lead}{term} {rule}::set_bit({bit}) %if bit_clear({bit})")
            };
            let further = further.iter().map(|term| format!("{lead}{term} {rule}::_"));
            parameters
                .iter()
                .enumerate()
                .map(next)
                .chain(further)
                .chain([end.clone()])
                .collect::<Vec<_>>()
                .join(" | ")
        };
        self.add_recursive("::_", body)
    }

    /// Strings are bare and other values are JSON. The closing tag is included.
    fn xml_value(&mut self, tool: &Tool, root: &Value, schema: &Value) -> Result<String, String> {
        let end = format!("\n{}", xml_grammar::VALUE_END);
        let mut forms = Vec::new();
        for branch in branches(root, schema) {
            if let Some(values) = listed_values(branch) {
                let spelling =
                    |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                forms.extend(values.iter().map(|value| literal(&(spelling(value) + &end))));
            } else if !types(branch).contains(&"string") {
                let json =
                    self.add("", &schemas::json_term(&schemas::excerpt(root, branch), tool.is_strict))?;
                forms.push(format!("{json} {}", literal(&end)));
            } else if let Some(shape) = string_shape(branch) {
                let text = format!("{shape} & ~{ENDS_EARLY}");
                forms.push(self.add(&format!("[suffix={}]", literal(&end)), &text)?);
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
