//! The `tojson` filter that chat templates are written for: Python's `json.dumps`, with no escaping of HTML
//! or, by default, of other scripts.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// Stops a structure that contains itself.
const MAX_DEPTH: usize = 200;
/// Twice the size of the largest request. A template's fuel pays for this filter's result only once that is whole.
const MAX_BYTES: usize = 64 << 20;
const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<String>,
    after_item: String,
    after_key: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style {
        indent,
        after_item,
        after_key,
        ensure_ascii: flag("ensure_ascii")?,
        sort_keys: flag("sort_keys")?,
    };
    options.assert_all_used()?;
    let mut out = String::new();
    style.write(value, 0, &mut out)?;
    Ok(out)
}

/// What the filter gives with no options.
pub fn python_json(value: &serde_json::Value) -> String {
    let options = Kwargs::from_iter(std::iter::empty::<(String, Value)>());
    tojson(&Value::from(Serde(value)), options).unwrap_or_else(|_| value.to_string())
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => out.push_str(&value.to_string()),
            ValueKind::Number => out.push_str(&python_float(f64::try_from(value.clone())?)),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default(), out),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_container(value, depth, out)?
            }
            kind => return Err(invalid(&format!("a value of type {kind} has no JSON form"))),
        }
        Ok(())
    }

    fn write_container(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if depth == MAX_DEPTH {
            return Err(invalid("the value is nested too deeply for JSON"));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if out.len() > MAX_BYTES {
                return Err(invalid(&format!("the JSON is longer than {} MiB", MAX_BYTES >> 20)));
            }
            if index > 0 {
                out.push_str(&self.after_item);
            }
            self.new_line(depth + 1, out);
            if is_map {
                self.write_string(&item.to_string(), out);
                out.push_str(&self.after_key);
            }
            self.write(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, out)?;
        }
        if !items.is_empty() {
            self.new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(character);
            }
        }
    }
}

/// Python and Rust choose the same digits and switch to an exponent at the same sizes, but Python gives the
/// exponent a sign and two digits.
pub(crate) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_owned())
}
