//! Renders a model's chat template as Jinja2 does under the transformers library.

mod limits;

use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use regex_automata::meta::Regex;
use varve_gguf::Metadata;

use crate::{Error, Result, tojson};

const NAME: &str = "chat_template";

/// A conversation, in the JSON shapes that templates expect.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// Objects with a `role`, a `content` and whatever else the role has.
    pub messages: Vec<serde_json::Value>,
    /// The functions that the model may call.
    pub tools: Vec<serde_json::Value>,
    /// Further variables, such as `enable_thinking`. `add_generation_prompt` is true unless set here.
    pub options: serde_json::Map<String, serde_json::Value>,
}

impl Chat {
    /// Appends a message of plain text.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(serde_json::json!({ "role": role, "content": content }));
    }
}

/// A parsed template.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

/// The message of a template's `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl ChatTemplate {
    /// The file's own template, which may use `bos_token` and `eos_token`.
    pub fn load(metadata: &Metadata) -> Result<Self> {
        Self::for_model(metadata.optional("tokenizer.chat_template")?.ok_or(Error::NoTemplate)?, metadata)
    }

    /// A template from its source, with the file's `bos_token` and `eos_token`.
    pub fn for_model(source: &str, metadata: &Metadata) -> Result<Self> {
        let mut template = Self::parse(source)?;
        let tokens: Vec<&str> = metadata.optional("tokenizer.ggml.tokens")?.unwrap_or_default();
        for name in ["bos_token", "eos_token"] {
            let id = metadata.optional::<usize>(&format!("tokenizer.ggml.{name}_id"))?;
            if let Some(&text) = id.and_then(|id| tokens.get(id)) {
                template.environment.add_global(name, text);
            }
        }
        Ok(template)
    }

    /// A template from its source.
    pub fn parse(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax.clone());
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        limits::install(&mut environment);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson::tojson);
        environment.add_filter("trim", trim);
        environment.add_filter("string", string);
        // In Python `None` cannot be iterated, and strings and dicts are sequences.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Jinja2 reads every kind of line ending as "\n".
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = limits::with_checks(&without_generation_tags(&source), &syntax)?;
        limits::on_large_stack(|| Ok(environment.add_template_owned(NAME, source)?))?;
        Ok(Self { environment })
    }

    /// The prompt for `chat`.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        limits::on_large_stack(|| self.render_here(chat))
    }

    fn render_here(&self, chat: &Chat) -> Result<String> {
        let standard = [
            ("messages", Value::from(Serde(&chat.messages))),
            ("tools", Value::from(Serde(Some(&chat.tools).filter(|tools| !tools.is_empty())))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(true)),
        ];
        let options = chat.options.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let variables = Value::from_pairs(standard.into_iter().chain(options));
        Ok(self.environment.get_template(NAME)?.render(variables)?)
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
            Some(Raised(message)) => Error::Refused(message.clone()),
            None => Error::Template(error.to_string()),
        }
    }
}

/// `generation` blocks mark the assistant's text for training. As `with` blocks they print the same.
fn without_generation_tags(source: &str) -> String {
    let tags = Regex::new(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}").expect("the pattern is valid");
    let mut out = String::new();
    let mut done = 0;
    for tag in tags.find_iter(source) {
        out.extend([&source[done..tag.start()], &source[tag.range()].replace("generation", "with")]);
        done = tag.end();
    }
    out + &source[done..]
}

/// Python also counts the four ASCII separators as whitespace.
fn trim(value: &Value, characters: Option<&str>) -> String {
    let stripped = |character: char| match characters {
        Some(characters) => characters.contains(character),
        None => character.is_whitespace() || ('\x1c'..='\x1f').contains(&character),
    };
    value.to_string().trim_matches(stripped).to_owned()
}

/// Python writes very small and very large floats with an exponent. Templates print a schema's bounds in this way.
fn string(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() => tojson::python_float(number),
        _ => value.to_string(),
    }
}

fn raise_exception(message: String) -> std::result::Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {error}")))
}
