//! The pre-tokenizer: splits text into the words within which BPE merges apply. `tokenizer.ggml.pre` names the rule.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::{Error, Result};

/// One family's way of preparing text.
#[derive(Debug)]
pub struct Rule {
    names: &'static [&'static str],
    /// The family's pattern without its last two alternatives, `\s+(?!\S)|\s+`, which all share.
    pattern: &'static str,
    /// Each digit is cut out before the pattern applies.
    isolates_digits: bool,
    /// Text is composed to NFC first.
    pub normalizes_nfc: bool,
    /// A word that is a token stays whole, whatever the merges say.
    pub ignores_merges: bool,
}

const GPT2: Rule = Rule {
    names: &["gpt-2", "phi-2", "olmo", "mpt", "granite-docling"],
    pattern: r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+",
    isolates_digits: false,
    normalizes_nfc: false,
    ignores_merges: false,
};

const LLAMA3: Rule = Rule {
    names: &["llama3", "llama-v3", "llama-bpe"],
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    ignores_merges: true,
    ..GPT2
};

const RULES: [Rule; 7] = [
    Rule {
        names: &["gpt-4o", "inkling2"],
        pattern: concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
        ),
        ..LLAMA3
    },
    Rule {
        names: &["qwen35"],
        pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
        normalizes_nfc: true,
        ..GPT2
    },
    Rule {
        names: &["qwen2", "deepseek-r1-qwen"],
        pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
        normalizes_nfc: true,
        ..GPT2
    },
    Rule { names: &["refact", "starcoder", "smollm"], isolates_digits: true, ..GPT2 },
    Rule { names: &["dbrx", "smaug-bpe"], ignores_merges: false, ..LLAMA3 },
    GPT2,
    LLAMA3,
];

/// A compiled [`Rule`].
#[derive(Debug)]
pub struct PreTokenizer {
    pub rule: &'static Rule,
    /// The rule's pattern, then a run of whitespace. Without look-ahead, matching takes linear time.
    words: Regex,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Result<Self> {
        let rule = RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            let known: Vec<&str> = RULES.iter().flat_map(|rule| rule.names).copied().collect();
            Error::Unsupported(format!("`tokenizer.ggml.pre` is {name:?}, not one of {}", known.join(", ")))
        })?;
        let words = Regex::new_many(&[rule.pattern, r"\s+"]).expect("the rules' patterns are valid");
        Ok(Self { rule, words })
    }

    /// Calls `visit` with consecutive words that add up to `text`.
    pub fn split<'a>(&self, mut text: &'a str, visit: &mut impl FnMut(&'a str)) {
        while self.rule.isolates_digits
            && let Some((at, digit)) = text.match_indices(char::is_numeric).next()
        {
            self.split_by_pattern(&text[..at], visit);
            visit(digit);
            text = &text[at + digit.len()..];
        }
        self.split_by_pattern(text, visit);
    }

    fn split_by_pattern<'a>(&self, mut text: &'a str, visit: &mut impl FnMut(&'a str)) {
        // The alternatives cover every character, so only the end of the text fails to match.
        while let Some(found) = self.words.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            let mut end = found.offset();
            // `\s+(?!\S)`: a run of several spaces leaves its last one to the word that follows.
            if found.pattern().as_usize() == 1 && end < text.len() {
                end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > 0).unwrap_or(end);
            }
            visit(&text[..end]);
            text = &text[end..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(rule: &str, text: &str) -> String {
        let mut words = Vec::new();
        PreTokenizer::named(rule).unwrap().split(text, &mut |word| words.push(word));
        words.join("|")
    }

    #[test]
    fn each_family_cuts_its_own_way() {
        let text = "I'LL pay   12345, x\u{302}y!\n\n  ok  ";
        assert_eq!(words("qwen35", text), "I|'LL| pay|  | |1|2|3|4|5|,| x\u{302}y|!\n\n| | ok|  ");
        assert_eq!(words("qwen2", text), "I|'LL| pay|  | |1|2|3|4|5|,| x|\u{302}y|!\n\n| | ok|  ");
        assert_eq!(words("llama3", text), "I|'LL| pay|  | |123|45|,| x|\u{302}y|!\n\n| | ok|  ");
        assert_eq!(words("gpt-4o", text), "I'LL| pay|  | |123|45|,| x\u{302}y|!\n\n| | ok|  ");
        assert_eq!(words("gpt-4o", "camelCase HTTPServer a;/b"), "camel|Case| HTTPServer| a|;/|b");
        assert_eq!(words("gpt-2", text), "I|'|LL| pay|  | 12345|,| x|\u{302}|y|!|\n\n | ok|  ");
        assert_eq!(words("refact", text), "I|'|LL| pay|   |1|2|3|4|5|,| x|\u{302}|y|!|\n\n | ok|  ");
    }

    #[test]
    fn an_unknown_rule_is_named() {
        assert!(PreTokenizer::named("zz9").unwrap_err().to_string().contains("zz9"));
    }
}
