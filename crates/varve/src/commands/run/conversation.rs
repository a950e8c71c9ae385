//! The turns so far, and the prompt for the next one.

use serde_json::{Value, json};
use varve_text::{Chat, ChatTemplate, Result, Tokenizer};

/// How a prompt ends when the answer starts inside the model's reasoning.
pub const OPEN_THOUGHT: &str = "<think>\n";
const CLOSE_THOUGHT: &str = "</think>";

/// Text, and tokens that spell it.
#[derive(Default)]
pub struct Transcript {
    pub text: String,
    pub tokens: Vec<u32>,
}

pub struct Conversation {
    template: ChatTemplate,
    chat: Chat,
    /// The messages that were there before the first turn.
    opening_messages: usize,
    /// The pictures that go before the text of the first turn.
    pictures: usize,
    /// The last prompt and its answer, as the engine saw them.
    seen: Transcript,
}

impl Conversation {
    pub fn new(template: ChatTemplate, opening: Chat, pictures: usize) -> Self {
        Conversation {
            template,
            opening_messages: opening.messages.len(),
            chat: opening,
            pictures,
            seen: Transcript::default(),
        }
    }

    /// The prompt for the user's next message, which is not recorded yet.
    pub fn prompt(&self, message: &str, tokenizer: &Tokenizer) -> Result<Transcript> {
        let mut chat = self.chat.clone();
        chat.messages.push(self.question(message));
        let text = self.template.render(&chat)?;
        // A model may spell its answer in other tokens than the tokenizer would. Keeping its own lets the
        // engine go on from its state instead of reading the whole conversation again.
        let tokens = match text.strip_prefix(&self.seen.text) {
            Some(rest) if !self.seen.tokens.is_empty() => {
                [self.seen.tokens.clone(), tokenizer.encode(rest)].concat()
            }
            _ => tokenizer.encode_prompt(&text),
        };
        Ok(Transcript { text, tokens })
    }

    /// Records a turn: the `message`, the `prompt` made for it, and the tokens of the `answer`.
    pub fn record(&mut self, message: &str, prompt: Transcript, answer: &[u32], tokenizer: &Tokenizer) {
        let text = tokenizer.decode(answer);
        let thought =
            if prompt.text.ends_with(OPEN_THOUGHT) { Some(&*text) } else { text.strip_prefix(OPEN_THOUGHT) };
        let reply = match thought.map(|thought| thought.split_once(CLOSE_THOUGHT).unwrap_or((thought, ""))) {
            Some((reasoning, content)) => {
                json!({"role": "assistant", "reasoning_content": reasoning.trim(), "content": content.trim_start()})
            }
            None => json!({"role": "assistant", "content": text}),
        };
        self.chat.messages.push(self.question(message));
        self.chat.messages.push(reply);
        self.seen = Transcript { text: prompt.text + &text, tokens: [&prompt.tokens, answer].concat() };
    }

    fn question(&self, text: &str) -> Value {
        if self.pictures == 0 || self.chat.messages.len() > self.opening_messages {
            return json!({"role": "user", "content": text});
        }
        let mut parts = vec![json!({"type": "image"}); self.pictures];
        parts.push(json!({"type": "text", "text": text}));
        json!({"role": "user", "content": parts})
    }

    /// Forgets every turn.
    pub fn clear(&mut self) {
        self.chat.messages.truncate(self.opening_messages);
        self.seen = Transcript::default();
    }
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;

    use super::*;

    const TURNS: &str = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}";

    fn start(template: &str) -> (Conversation, Tokenizer) {
        let mut opening = Chat::default();
        opening.push("system", "S");
        let tokenizer = Tokenizer::load(&Blueprint::granitemoe().file().metadata).unwrap();
        (Conversation::new(ChatTemplate::parse(template).unwrap(), opening, 0), tokenizer)
    }

    #[test]
    fn the_next_prompt_keeps_the_answers_own_tokens_until_cleared() {
        let (mut conversation, tokenizer) = start(&format!("{TURNS}{{{{ '[|' }}}}"));
        let first = conversation.prompt("a", &tokenizer).unwrap();
        let seen = [first.tokens.clone(), vec![259]].concat();
        assert_ne!(tokenizer.encode(&tokenizer.decode(&[259])), [259]);
        conversation.record("a", first, &[259], &tokenizer);
        let second = conversation.prompt("b", &tokenizer).unwrap();
        assert_eq!(second.text, "[|S][|a][|[259]][|b][|");
        assert!(second.tokens.starts_with(&seen));
        assert_eq!(tokenizer.decode(&second.tokens), second.text);
        conversation.clear();
        assert_eq!(conversation.prompt("c", &tokenizer).unwrap().tokens, tokenizer.encode("[|S][|c][|"));
    }

    #[test]
    fn reasoning_reaches_the_template_apart_from_the_reply() {
        let (mut conversation, tokenizer) = start(&format!("{TURNS}{{{{ '<think>\\n' }}}}"));
        for (message, answer) in [("a", "Hm.\n</think>\n\nYes."), ("b", "Cut off")] {
            let prompt = conversation.prompt(message, &tokenizer).unwrap();
            conversation.record(message, prompt, &tokenizer.encode(answer), &tokenizer);
        }
        let prompt = conversation.prompt("c", &tokenizer).unwrap();
        assert_eq!(tokenizer.decode(&prompt.tokens), "[|S][|a][Hm.|Yes.][|b][Cut off|][|c]<think>\n");
    }
}
