//! Keeps the text of messages from becoming control or markup tokens.
//!
//! Before the template sees a text, a mark goes after each letter that such a token can start with, so only
//! the template's own words spell one. The marks come out again before the text between them is encoded.

use std::borrow::Cow;

use serde_json::Value;

use crate::Tokenizer;

/// A code point that Unicode reserves for uses like this. One in a message survives all the same.
const MARK: char = '\u{FDD0}';

#[derive(Debug)]
pub struct Shield {
    first_letters: Vec<char>,
}

impl Shield {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let first_letter = |&token: &u32| tokenizer.decode(&[token]).chars().next();
        let mut first_letters: Vec<char> =
            tokenizer.special_tokens().iter().filter_map(first_letter).collect();
        // Some vocabularies have runs of spaces or common words among their markup; those frame nothing.
        first_letters.retain(|letter| !letter.is_whitespace() && !letter.is_alphanumeric());
        first_letters.sort_unstable();
        first_letters.dedup();
        Shield { first_letters }
    }

    pub fn text(&self, text: &str) -> String {
        let mut marked = String::with_capacity(text.len());
        for part in text.split_inclusive(&*self.first_letters) {
            marked.push_str(part);
            marked.extend(part.ends_with(&*self.first_letters).then_some(MARK));
        }
        marked
    }

    pub fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, member)| (self.text(key), self.value(member))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn remove<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !text.contains(MARK) {
            return Cow::Borrowed(text);
        }
        let parts = text.split_inclusive(MARK).map(|part| {
            part.strip_suffix(MARK).filter(|before| before.ends_with(&*self.first_letters)).unwrap_or(part)
        });
        Cow::Owned(parts.collect())
    }
}
