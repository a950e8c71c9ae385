//! The turns so far, and the prompt for the next one.

use varve_text::{
    AnswerDelta, AnswerOptions, AnswerParser, Attachment, ChatFormat, Conversation, Effort, Message, Prompt,
    Result, Role, Tokenizer, Utf8Stream,
};

pub struct ChatHistory {
    format: ChatFormat,
    conversation: Conversation,
    /// The messages that were there before the first turn.
    opening_messages: usize,
    /// The images that go before the text of the first turn.
    images: usize,
    /// The last prompt and its answer, as the engine saw them.
    seen: Vec<u32>,
}

impl ChatHistory {
    pub fn new(format: ChatFormat, opening: Conversation, images: usize) -> Self {
        let opening_messages = opening.messages.len();
        ChatHistory { format, conversation: opening, opening_messages, images, seen: Vec::new() }
    }

    /// The prompt for the user's next message, which is not recorded yet.
    pub fn prompt(&self, message: &str, tokenizer: &Tokenizer) -> Result<Prompt> {
        let mut conversation = self.conversation.clone();
        conversation.messages.push(self.question(message));
        let mut prompt = self.format.prompt(&conversation, tokenizer, usize::MAX)?;
        // A model may generate other tokens for its text than the tokenizer would. Keeping its own tokens lets the
        // prefix cache match, so the conversation is not prefilled again.
        if let Some(count) = count_spelling(&prompt.tokens, &self.seen, tokenizer) {
            prompt.tokens.splice(..count, self.seen.iter().copied());
        }
        Ok(prompt)
    }

    /// How to read the answer to `prompt`.
    pub fn answer_options(&self, prompt: &Prompt) -> AnswerOptions {
        self.format.answer_options(prompt)
    }

    /// Records a turn: the `message`, the `prompt` made for it, and the tokens of the `answer`.
    pub fn record(&mut self, message: &str, prompt: Prompt, answer: &[u32], tokenizer: &Tokenizer) {
        let mut parser = AnswerParser::new(self.answer_options(&prompt));
        let mut characters = Utf8Stream::default();
        let mut deltas = Vec::new();
        for &token in answer {
            let of_marker = parser.push_marker(tokenizer, token);
            deltas.extend(of_marker.unwrap_or_else(|| parser.push(&characters.push(tokenizer.bytes(token)))));
        }
        let mut reply = Message::new(Role::Assistant, "");
        for delta in [deltas, parser.push(&characters.finish()), parser.finish()].concat() {
            match delta {
                AnswerDelta::Reasoning(text) => reply.reasoning += &text,
                AnswerDelta::Text(text) => reply.text += &text,
                AnswerDelta::Call(_) | AnswerDelta::Arguments(_) | AnswerDelta::CallEnd => {}
            }
        }
        self.conversation.messages.extend([self.question(message), reply]);
        self.seen = [&prompt.tokens, answer].concat();
    }

    fn question(&self, text: &str) -> Message {
        let count = if self.conversation.messages.len() == self.opening_messages { self.images } else { 0 };
        Message { images: vec![Attachment::default(); count], ..Message::new(Role::User, text) }
    }

    /// Replaces the system message. An empty text removes it.
    pub fn set_system(&mut self, text: &str) {
        let system = (!text.is_empty()).then(|| Message::new(Role::System, text));
        let opening_messages = std::mem::replace(&mut self.opening_messages, system.iter().len());
        self.conversation.messages.splice(..opening_messages, system);
    }

    pub fn set_effort(&mut self, effort: Option<Effort>) {
        self.conversation.effort = effort;
    }

    /// Forgets every turn.
    pub fn clear(&mut self) {
        self.conversation.messages.truncate(self.opening_messages);
        self.seen.clear();
    }
}

/// Returns how many of the first `tokens` decode to the same bytes as `others`, if some number does.
fn count_spelling(tokens: &[u32], others: &[u32], tokenizer: &Tokenizer) -> Option<usize> {
    let bytes: Vec<u8> = others.iter().flat_map(|&token| tokenizer.bytes(token)).copied().collect();
    let mut rest = &bytes[..];
    let mut count = 0;
    while !rest.is_empty() {
        rest = rest.strip_prefix(tokenizer.bytes(*tokens.get(count)?))?;
        count += 1;
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;
    use varve_text::ChatTemplate;

    use super::*;

    const TURNS: &str = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}";

    fn start(template: &str) -> (ChatHistory, Tokenizer) {
        let opening =
            Conversation { messages: vec![Message::new(Role::System, "S")], ..Conversation::default() };
        let tokenizer = Tokenizer::load(&Blueprint::granitemoe().file().metadata).unwrap();
        let format = ChatFormat::new(ChatTemplate::parse(template).unwrap(), &tokenizer).unwrap();
        (ChatHistory::new(format, opening, 0), tokenizer)
    }

    #[test]
    fn the_next_prompt_keeps_the_answers_own_tokens_until_cleared() {
        let (mut conversation, tokenizer) = start(&format!("{TURNS}{{{{ '[|' }}}}"));
        let first = conversation.prompt("a", &tokenizer).unwrap();
        let seen = [first.tokens.clone(), vec![259]].concat();
        assert_ne!(tokenizer.encode(&tokenizer.decode(&[259])), [259]);
        conversation.record("a", first, &[259], &tokenizer);
        let second = conversation.prompt("b", &tokenizer).unwrap();
        assert_eq!(tokenizer.decode(&second.tokens), "[|S][|a][|[259]][|b][|");
        assert!(second.tokens.starts_with(&seen));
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
