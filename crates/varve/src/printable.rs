//! Keeps text from a model, a file or a server from commanding the terminal.
//!
//! No control character but line feed and tab gets through, which alone makes the text safe. The rest of an escape
//! sequence is dropped too, as it would be litter.

use std::io::{self, IsTerminal, Write};

/// An unfinished sequence hides no more than this many characters, and never the next line.
const MAX_SEQUENCE_CHARS: usize = 256;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    /// After ESC.
    Escape,
    /// In a sequence that ends with a letter, such as a colour.
    Parameters,
    /// In one that ends with a control character, such as a window title or a write to the clipboard.
    Payload,
}

/// Filters text that comes in pieces, which may split a sequence.
#[derive(Default)]
pub struct Filter {
    state: State,
    hidden: usize,
}

impl Filter {
    pub fn push(&mut self, text: &str) -> String {
        let mut shown = String::new();
        for character in text.chars() {
            if self.shows(character) {
                shown.push(character);
            }
        }
        shown
    }

    fn shows(&mut self, character: char) -> bool {
        let state = if self.hidden < MAX_SEQUENCE_CHARS { self.state } else { State::Text };
        let (next, is_shown) = match (state, character) {
            (_, '\x1b') => (State::Escape, false),
            (_, '\u{9b}') | (State::Escape, '[') => (State::Parameters, false),
            (_, '\u{9d}') | (State::Escape, ']' | 'P' | 'X' | '^' | '_') => (State::Payload, false),
            (_, character) if character.is_control() => (State::Text, matches!(character, '\n' | '\t')),
            (State::Escape, ' '..='/') | (State::Parameters, ' '..='?') | (State::Payload, _) => {
                (state, false)
            }
            (State::Escape | State::Parameters, '0'..='~') => (State::Text, false),
            _ => (State::Text, true),
        };
        self.state = next;
        self.hidden = if next == State::Text { 0 } else { self.hidden + 1 };
        is_shown
    }
}

/// A whole text without control sequences.
pub fn printable(text: &str) -> String {
    Filter::default().push(text)
}

/// Standard output, filtered if it is a terminal. A pipe or a file gets the exact text.
pub struct Stdout(Option<Filter>);

pub fn stdout() -> Stdout {
    Stdout(io::stdout().is_terminal().then(Filter::default))
}

impl Write for Stdout {
    /// Takes whole characters, as formatting gives them.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Some(filter) => {
                io::stdout().write_all(filter.push(&String::from_utf8_lossy(bytes)).as_bytes())?
            }
            None => io::stdout().write_all(bytes)?,
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_go_and_text_stays_however_it_is_split() {
        let cases = [
            ("a\x1b[1;31mb\x1b[0m\u{9b}2J\x1b(B\x1bcç", "abç"),
            ("a\x1b]52;c;aGk=\x07b\x1b]0;title\x1b\\c\x1bPq\u{9c}d", "abcd"),
            ("a\r\x08\0\x7f\u{85}\tb\n[1m 你好 🌊", "a\tb\n[1m 你好 🌊"),
            ("a\x1b]never ended\nb\x1b[é", "a\nbé"),
        ];
        for (text, shown) in cases {
            assert_eq!(printable(text), shown);
            let mut filter = Filter::default();
            assert_eq!(text.chars().map(|piece| filter.push(&piece.to_string())).collect::<String>(), shown);
        }
    }

    #[test]
    fn an_unfinished_sequence_hides_little() {
        assert_eq!(printable(&format!("\x1b]{}", "a".repeat(1000))).len(), 1002 - MAX_SEQUENCE_CHARS);
    }
}
