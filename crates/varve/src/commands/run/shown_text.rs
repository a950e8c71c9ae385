//! The text that the terminal shows for the tokens of an answer. Reasoning stands between `<think>` tags, whichever
//! way the model marks it.

use varve_text::{AnswerDelta, AnswerOptions, AnswerParser, Markers, TokenKind, Tokenizer, Utf8Stream};

pub struct ShownText<'a> {
    tokenizer: &'a Tokenizer,
    characters: Utf8Stream,
    parser: AnswerParser,
    /// Whether the model does not write the tags itself, so that the parser's text is shown and not the tokens'.
    adds_tags: bool,
    has_open_tag: bool,
    /// What is shown before the first token.
    opening: String,
}

impl<'a> ShownText<'a> {
    pub fn new(tokenizer: &'a Tokenizer, options: AnswerOptions) -> Self {
        ShownText {
            tokenizer,
            characters: Utf8Stream::default(),
            has_open_tag: false,
            opening: if options.starts_thinking { tag(true) } else { String::new() },
            adds_tags: options.style.has_messages(),
            parser: AnswerParser::new(options),
        }
    }

    /// Whether the next token belongs to the reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.parser.is_only_thinking()
    }

    pub fn push(&mut self, token: u32) -> String {
        if let Some(deltas) = self.parser.push_marker(self.tokenizer, token).filter(|_| self.adds_tags) {
            return self.with_tags(deltas);
        }
        let is_shown = self.tokenizer.kind(token) != TokenKind::Control;
        let text = if is_shown { self.characters.push(self.tokenizer.bytes(token)) } else { String::new() };
        let deltas = self.parser.push(&text);
        if self.adds_tags { self.with_tags(deltas) } else { std::mem::take(&mut self.opening) + &text }
    }

    /// What has been held back.
    pub fn finish(mut self) -> String {
        let deltas = if self.adds_tags { self.parser.finish() } else { Vec::new() };
        self.with_tags(deltas) + &self.characters.finish()
    }

    fn with_tags(&mut self, deltas: Vec<AnswerDelta>) -> String {
        let mut shown = String::new();
        for delta in deltas {
            let is_reasoning = matches!(delta, AnswerDelta::Reasoning(_));
            if let AnswerDelta::Reasoning(text) | AnswerDelta::Text(text) = delta {
                if is_reasoning != std::mem::replace(&mut self.has_open_tag, is_reasoning) {
                    shown += &tag(is_reasoning);
                }
                shown += &text;
            }
        }
        shown
    }
}

fn tag(opens: bool) -> String {
    let Markers { reasoning_start, reasoning_end, .. } = Markers::TAGS;
    if opens { format!("{reasoning_start}\n") } else { format!("\n{reasoning_end}\n\n") }
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;
    use varve_text::CallStyle;

    use super::*;

    #[test]
    fn harmony_s_reasoning_is_shown_between_tags() {
        let mut metadata = Blueprint::gpt_oss().file().metadata;
        let mut tokens: Vec<&str> = metadata.get("tokenizer.ggml.tokens").unwrap();
        let mut kinds: Vec<i32> = metadata.get("tokenizer.ggml.token_type").unwrap();
        tokens.extend(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]);
        kinds.resize(tokens.len(), TokenKind::Control as i32);
        let tokens: Vec<String> = tokens.into_iter().map(String::from).collect();
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", kinds);
        let tokenizer = Tokenizer::load(&metadata).unwrap();

        let answer =
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
        let mut shown = ShownText::new(
            &tokenizer,
            AnswerOptions { style: CallStyle::Harmony, ..AnswerOptions::default() },
        );
        let text: String = tokenizer.encode(answer).into_iter().map(|token| shown.push(token)).collect();
        assert_eq!(text + &shown.finish(), "<think>\nHm.\n</think>\n\nYes.");
    }
}
