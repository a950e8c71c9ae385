//! Special-token escaping: keeps the text of messages from being tokenized as control or markup tokens.
//!
//! Before the template sees a text, a marker is inserted after each character that can start a special token. So only
//! the template's own text can match one. The markers are removed again before the text between special tokens is
//! encoded.

use std::borrow::Cow;

use serde_json::Value;

use crate::Tokenizer;

/// A code point that Unicode reserves for uses like this. One in a message survives all the same.
const MARK: char = '\u{FDD0}';

#[derive(Debug)]
pub struct SpecialTokenEscaper {
    first_characters: Vec<char>,
}

impl SpecialTokenEscaper {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let first_character = |&token: &u32| tokenizer.decode(&[token]).chars().next();
        let mut first_characters: Vec<char> =
            tokenizer.special_tokens().iter().filter_map(first_character).collect();
        // Some vocabularies have runs of spaces or common words as added tokens. They delimit nothing, so they need no
        // escape.
        first_characters.retain(|character| !character.is_whitespace() && !character.is_alphanumeric());
        first_characters.sort_unstable();
        first_characters.dedup();
        SpecialTokenEscaper { first_characters }
    }

    pub fn escape(&self, text: &str) -> String {
        let mut marked = String::with_capacity(text.len());
        for part in text.split_inclusive(&*self.first_characters) {
            marked.push_str(part);
            marked.extend(part.ends_with(&*self.first_characters).then_some(MARK));
        }
        marked
    }

    pub fn escape_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, member)| (self.escape(key), self.escape_json(member))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn unescape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !text.contains(MARK) {
            return Cow::Borrowed(text);
        }
        let parts = text.split_inclusive(MARK).map(|part| {
            part.strip_suffix(MARK).filter(|before| before.ends_with(&*self.first_characters)).unwrap_or(part)
        });
        Cow::Owned(parts.collect())
    }
}
