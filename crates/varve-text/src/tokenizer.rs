//! Byte-level BPE, built from a GGUF's vocabulary.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, MatchKind};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};
use varve_gguf::Metadata;

use crate::merges::{FastMap, Merges, Scratch, SeenWords};
use crate::pre_tokenizer::PreTokenizer;
use crate::{Error, Result, byte_alphabet};

/// A longer word is merged in parts of this many bytes, since merging takes 40 bytes of memory for each.
const MAX_WORD_BYTES: usize = 1 << 20;

/// What `tokenizer.ggml.token_type` says of a token; the values are the file's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// Bytes of ordinary text.
    Normal = 1,
    /// Frames a conversation and is not shown, such as `<|im_end|>`.
    Control = 3,
    /// Text that is always one token, such as `<think>`.
    Markup = 4,
    /// Pads the vocabulary and stands for nothing.
    Unused = 5,
}

impl TokenKind {
    fn from_file(code: i32) -> Self {
        // 2 is the token for unknown text.
        match code {
            2 | 3 => Self::Control,
            4 => Self::Markup,
            5 => Self::Unused,
            _ => Self::Normal,
        }
    }
}

/// Turns text into token ids, and ids into bytes.
#[derive(Debug)]
pub struct Tokenizer {
    kinds: Vec<TokenKind>,
    /// Every token's bytes in a row; token `i` is `bounds[i]..bounds[i + 1]`.
    bytes: Vec<u8>,
    bounds: Vec<usize>,
    byte_tokens: [Option<u32>; 256],
    /// Empty unless the splitter's rule prefers whole words.
    whole_words: FastMap<Vec<u8>, u32>,
    merges: Merges,
    pre_tokenizer: PreTokenizer,
    /// Finds control and markup tokens; a pattern's index is its place in `special_tokens`.
    specials: AhoCorasick,
    special_tokens: Vec<u32>,
    /// The token that every prompt starts with, if the file asks for one.
    start_token: Option<u32>,
}

/// One text on its way to tokens.
#[derive(Default)]
struct Encoding {
    tokens: Vec<u32>,
    scratch: Scratch,
    seen: SeenWords,
}

impl Tokenizer {
    /// Reads the `tokenizer.ggml.*` keys.
    pub fn load(metadata: &Metadata) -> Result<Self> {
        let model: &str = metadata.get("tokenizer.ggml.model")?;
        if model != "gpt2" {
            return Err(Error::Unsupported(format!("`tokenizer.ggml.model` is {model:?}, not \"gpt2\"")));
        }
        let pre_tokenizer = PreTokenizer::named(metadata.get("tokenizer.ggml.pre")?)?;
        let spellings: Vec<&str> = metadata.get("tokenizer.ggml.tokens")?;
        let kinds = read_kinds(metadata, spellings.len())?;
        let mut bytes = Vec::new();
        let mut bounds = vec![0];
        let mut special_tokens = Vec::new();
        let mut ids = FastMap::with_capacity_and_hasher(spellings.len(), Default::default());
        let mut whole_words = FastMap::default();
        for ((&spelling, kind), token) in spellings.iter().zip(&kinds).zip(0..) {
            let start = bytes.len();
            match kind {
                TokenKind::Normal => byte_alphabet::decode_into(spelling, &mut bytes),
                TokenKind::Control | TokenKind::Markup if !spelling.is_empty() => {
                    bytes.extend(spelling.bytes());
                    special_tokens.push(token);
                }
                _ => {}
            }
            if pre_tokenizer.rule.ignores_merges && *kind == TokenKind::Normal {
                whole_words.insert(bytes[start..].to_vec(), token);
            }
            bounds.push(bytes.len());
            ids.entry(spelling).or_insert(token);
        }
        let mut byte_tokens = [None; 256];
        for (character, byte) in byte_alphabet::characters() {
            byte_tokens[usize::from(byte)] = ids.get(&*character.encode_utf8(&mut [0; 4])).copied();
        }
        let specials = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(special_tokens.iter().map(|&token| spellings[token as usize]))
            .map_err(|error| Error::Vocabulary(error.to_string()))?;
        let merges = Merges::parse(&metadata.get::<Vec<&str>>("tokenizer.ggml.merges")?, &ids)?;
        let start_token = match metadata.optional("tokenizer.ggml.add_bos_token")? {
            Some(true) => Some(metadata.get("tokenizer.ggml.bos_token_id")?),
            _ => None,
        };
        Ok(Self {
            kinds,
            bytes,
            bounds,
            byte_tokens,
            whole_words,
            merges,
            pre_tokenizer,
            specials,
            special_tokens,
            start_token,
        })
    }

    /// The ids of `text`. The spelling of a control or markup token becomes that token.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.encode_between(text, &Cow::Borrowed)
    }

    /// The ids of `text` as ordinary text, whatever it spells.
    pub fn encode_text(&self, text: &str) -> Vec<u32> {
        let mut encoding = Encoding::default();
        self.encode_plain(text, &mut encoding);
        encoding.tokens
    }

    /// As [`encode`](Self::encode), with `edit` applied to the text between control and markup tokens.
    pub(crate) fn encode_between<'a>(
        &self,
        text: &'a str,
        edit: &dyn Fn(&'a str) -> Cow<'a, str>,
    ) -> Vec<u32> {
        let mut encoding = Encoding::default();
        let mut done = 0;
        for special in self.specials.find_iter(text) {
            self.encode_plain(&edit(&text[done..special.start()]), &mut encoding);
            encoding.tokens.push(self.special_tokens[special.pattern()]);
            done = special.end();
        }
        self.encode_plain(&edit(&text[done..]), &mut encoding);
        encoding.tokens
    }

    /// As [`encode`](Self::encode), beginning with the file's start token if it asks for one.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        self.with_start(self.encode(text))
    }

    pub(crate) fn with_start(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        // Many templates write the start token themselves.
        if let Some(start) = self.start_token.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens
    }

    fn encode_plain(&self, text: &str, encoding: &mut Encoding) {
        let Encoding { tokens: out, scratch, seen } = encoding;
        let normalizes_nfc =
            self.pre_tokenizer.rule.normalizes_nfc && is_nfc_quick(text.chars()) != IsNormalized::Yes;
        let text = if normalizes_nfc { Cow::Owned(text.nfc().collect()) } else { Cow::Borrowed(text) };
        self.pre_tokenizer.split(&text, &mut |word| match self.whole_words.get(word.as_bytes()) {
            Some(&token) => out.push(token),
            None => seen.append(word.as_bytes(), out, |out| {
                for part in word.as_bytes().chunks(MAX_WORD_BYTES) {
                    // Some vocabularies lack a few rare bytes; the models were trained with those left out.
                    let tokens = part.iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)]);
                    self.merges.apply(tokens, scratch, out);
                }
            }),
        });
    }

    /// What a token stands for, which may be part of a character. Unused and unknown ids give nothing.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// The control and markup tokens.
    pub(crate) fn special_tokens(&self) -> &[u32] {
        &self.special_tokens
    }

    /// The control or markup token with this spelling.
    pub fn special_token(&self, spelling: &str) -> Option<u32> {
        self.special_tokens.iter().copied().find(|&token| self.bytes(token) == spelling.as_bytes())
    }

    /// A token's kind. An id beyond the vocabulary is unused.
    pub fn kind(&self, token: u32) -> TokenKind {
        self.kinds.get(token as usize).copied().unwrap_or(TokenKind::Unused)
    }

    /// The text of `tokens`, control tokens included. Invalid UTF-8 becomes U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

fn read_kinds(metadata: &Metadata, tokens: usize) -> Result<Vec<TokenKind>> {
    match metadata.optional::<Vec<i32>>("tokenizer.ggml.token_type")? {
        None => Ok(vec![TokenKind::Normal; tokens]),
        Some(codes) if codes.len() == tokens => Ok(codes.into_iter().map(TokenKind::from_file).collect()),
        Some(codes) => Err(Error::Vocabulary(format!("{tokens} tokens have {} types", codes.len()))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    /// Ids 0-255 are the bytes, then: ab 256, bc 257, abc 258, Ġa 259, <s> 260, <s>> 261, padding 262.
    fn vocabulary(rule: &str) -> Metadata {
        let mut characters: Vec<_> = byte_alphabet::characters().collect();
        characters.sort_by_key(|&(_, byte)| byte);
        let mut tokens: Vec<String> = characters.iter().map(|(character, _)| character.to_string()).collect();
        tokens.extend(["ab", "bc", "abc", "Ġa", "<s>", "<s>>", "[PAD]"].map(String::from));
        let mut metadata = Metadata::default();
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", rule);
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", [vec![1; 260], vec![3, 4, 5]].concat());
        metadata.set("tokenizer.ggml.merges", vec!["b c", "a b", "Ġ a", "ab c"]);
        metadata
    }

    fn encode(rule: &str, text: &str) -> Vec<u32> {
        Tokenizer::load(&vocabulary(rule)).unwrap().encode(text)
    }

    #[test]
    fn merges_go_by_rank_unless_the_rule_prefers_whole_words() {
        assert_eq!(encode("qwen35", "abc ab a"), [97, 257, 32, 256, 259]);
        assert_eq!(encode("llama3", "abc ab a"), [258, 32, 256, 259]);
    }

    #[test]
    fn the_longest_special_token_wins_and_padding_is_plain_text() {
        assert_eq!(encode("qwen35", "a<s>b<s>><s"), [97, 260, 98, 261, 60, 115]);
        assert_eq!(encode("qwen35", "[PAD]").len(), 5);
        let tokenizer = Tokenizer::load(&vocabulary("qwen35")).unwrap();
        assert_eq!(tokenizer.decode(&[260, 262, 263, u32::MAX, 259]), "<s> a");
        assert_eq!([260, 261, 263].map(|id| tokenizer.kind(id) as i32), [3, 4, 5]);
    }

    #[test]
    fn an_endless_word_is_merged_in_parts() {
        let tokens = encode("gpt-2", &("x".repeat(MAX_WORD_BYTES - 1) + "abab"));
        assert_eq!(tokens[MAX_WORD_BYTES - 2..], [120, 97, 98, 256]);
    }

    #[test]
    fn a_word_that_recurs_gets_the_tokens_that_it_has_alone() {
        let long = "abc".repeat(5);
        let words = ["abc", "ab", "!!", "!!\u{2}", "!!\u{3}", "!!\0", &long, &long[1..], &long.repeat(2)];
        let text = words.map(|word| format!("{word}<s>"));
        let alone: Vec<u32> = text.iter().flat_map(|text| encode("qwen35", text)).collect();
        assert_eq!(encode("qwen35", &text.concat().repeat(2)), alone.repeat(2));
    }

    #[test]
    fn only_some_rules_compose_accents() {
        assert_eq!(encode("qwen35", "e\u{301}"), [0xC3, 0xA9]);
        assert_eq!(encode("gpt-2", "e\u{301}"), [101, 0xCC, 0x81]);
    }

    #[test]
    fn a_prompt_gets_one_start_token() {
        let mut metadata = vocabulary("gpt-2");
        metadata.set("tokenizer.ggml.bos_token_id", 260);
        assert_eq!(Tokenizer::load(&metadata).unwrap().encode_prompt("a"), [97]);
        metadata.set("tokenizer.ggml.add_bos_token", true);
        let tokenizer = Tokenizer::load(&metadata).unwrap();
        assert_eq!([tokenizer.encode_prompt("a"), tokenizer.encode_prompt("<s>a")], [[260, 97]; 2]);
    }

    #[test]
    fn damage_is_named() {
        let error = |key: &str, value: varve_gguf::Value| {
            let mut metadata = vocabulary("qwen35");
            metadata.set(format!("tokenizer.ggml.{key}"), value);
            Tokenizer::load(&metadata).unwrap_err().to_string()
        };
        assert!(error("merges", vec!["a z"].into()).contains("\"a z\""));
        assert!(error("merges", vec!["ab"].into()).contains("merge 0"));
        assert!(error("token_type", vec![1].into()).contains("263 tokens have 1 types"));
        assert!(error("model", "llama".into()).contains("\"llama\""));
        assert!(error("add_bos_token", true.into()).contains("bos_token_id"));
    }

    #[test]
    fn any_text_survives_a_round_trip() {
        for rule in ["qwen35", "gpt-2", "refact", "llama3"] {
            let tokenizer = Tokenizer::load(&vocabulary(rule)).unwrap();
            let config = ProptestConfig {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..Default::default()
            };
            let outcome = TestRunner::new(config).run(&r"([abc 1'\n\t]|\s|(?s:.)){0,40}", |text| {
                let expected = if rule == "qwen35" { text.nfc().collect() } else { text.clone() };
                prop_assert_eq!(tokenizer.decode(&tokenizer.encode(&text)), expected);
                Ok(())
            });
            outcome.unwrap();
        }
    }
}
