//! From any conversation to the tokens of a prompt.

mod adapter;
mod capabilities;
mod escaping;
mod harmony_turns;
#[cfg(test)]
mod tests;

use crate::answer::{THINK_END, THINK_START, harmony, inkling};
use crate::{
    AnswerOptions, Attachment, CallStyle, ChatTemplate, Conversation, Effort, Error, Result, Role, Tokenizer,
};
use adapter::TemplateAdapter;
use capabilities::TemplateCapabilities;
use escaping::SpecialTokenEscaper;

/// Variables that the conversation itself decides.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// A template, and the knowledge of how to fit conversations to it.
#[derive(Debug)]
pub struct ChatFormat {
    template: ChatTemplate,
    capabilities: TemplateCapabilities,
    escaper: SpecialTokenEscaper,
}

/// A conversation as the model reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    /// Up to where the answer starts.
    pub tokens: Vec<u32>,
    /// The token offset of each turn but the first. The last is that of the turn to be generated.
    pub turn_starts: Vec<usize>,
    /// The images in the order in which the template has seen them. It writes one placeholder for each.
    pub images: Vec<Attachment>,
    /// Whether the answer starts inside the reasoning.
    pub opens_reasoning: bool,
    /// Whether the model will reason before it replies, because the prompt or the model itself opens the reasoning.
    pub expects_reasoning: bool,
    /// Whether it ends with the start of the reply.
    pub continues_reply: bool,
}

impl ChatFormat {
    /// Tries the template out, and fails if it cannot render a single message.
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let capabilities = TemplateCapabilities::probe(&template, tokenizer)?;
        Ok(ChatFormat { template, capabilities, escaper: SpecialTokenEscaper::new(tokenizer) })
    }

    /// How the model writes tool calls.
    pub fn call_style(&self) -> CallStyle {
        self.capabilities.style
    }

    /// Whether the model can reason before it replies.
    pub fn thinks(&self) -> bool {
        self.capabilities.thinks
    }

    /// How to read the answer to `prompt`, before tools and grammars are added.
    pub fn answer_options(&self, prompt: &Prompt) -> AnswerOptions {
        AnswerOptions {
            starts_thinking: prompt.opens_reasoning,
            may_think: self.thinks(),
            continues_reply: prompt.continues_reply,
            style: self.call_style(),
            ..AnswerOptions::default()
        }
    }

    /// The prompt for the next answer. Fails with [`Error::TooLong`] beyond `limit` tokens.
    pub fn prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer, limit: usize) -> Result<Prompt> {
        let Conversation { messages, tools, effort, continues, variables } = conversation;
        let has_tools = !tools.is_empty() || messages.iter().any(|message| !message.tools.is_empty());
        if has_tools && !self.capabilities.knows_style {
            return Err(Error::UnknownCallStyle);
        }
        let (messages, begun) = match messages.split_last() {
            Some((last, before)) if *continues && last.role == Role::Assistant && last.calls.is_empty() => {
                (before, last.text.as_str())
            }
            _ => (messages.as_slice(), ""),
        };
        // A prefilled answer continues after its reasoning, so thinking is turned off.
        let effort = if begun.is_empty() { *effort } else { Some(Effort::NONE) };
        let mut chat = TemplateAdapter { capabilities: &self.capabilities, escaper: &self.escaper, tools }
            .chat(messages, effort);
        for (name, value) in variables.iter().filter(|(name, _)| !RESERVED_VARIABLES.contains(&name.as_str()))
        {
            chat.options.entry(name).or_insert_with(|| self.escaper.escape_json(value));
        }
        let mut text = self.template.render(&chat)?;
        let mut is_closed = text.trim_end().ends_with(THINK_END);
        // Harmony has no switch for reasoning, so the prompt leads the model past it.
        if self.call_style() == CallStyle::Harmony && effort == Some(Effort::NONE) {
            let markers = self.call_style().markers();
            text += &match begun {
                "" => {
                    [markers.reasoning_start, markers.reasoning_end, harmony::START, harmony::ROLE].concat()
                }
                _ => harmony::reply_header(),
            };
            is_closed = true;
        }
        if self.call_style() == CallStyle::Inkling {
            // Its template may leave even the start of the model's message to the model.
            text += if text.ends_with(inkling::START) { "" } else { inkling::START };
            text += if begun.is_empty() { "" } else { inkling::REPLY };
            is_closed = effort == Some(Effort::NONE);
        }
        text += &self.escaper.escape(begun);

        let encode = |text: &str| tokenizer.encode_between(text, &|plain| self.escaper.unescape(plain));
        if let Some(tokens) = estimate_beyond(&text, limit, encode) {
            return Err(Error::TooLong { tokens });
        }
        let tokens = tokenizer.with_start(encode(&text));
        if tokens.len() > limit {
            return Err(Error::TooLong { tokens: tokens.len() });
        }
        let turns = (0..tokens.len()).filter(|&at| Some(tokens[at]) == self.capabilities.turn_token);
        // In Inkling only the model's turns have that token, so the first of them is not the prompt's first.
        let turn_starts = turns.skip(usize::from(self.call_style() != CallStyle::Inkling)).collect();
        let images = adapter::images(messages);
        let opens_reasoning = text.trim_end().ends_with(THINK_START);
        let expects_reasoning = opens_reasoning || (self.capabilities.opens_own_reasoning && !is_closed);
        Ok(Prompt {
            tokens,
            turn_starts,
            images,
            opens_reasoning,
            expects_reasoning,
            continues_reply: !begun.is_empty(),
        })
    }
}

/// Estimates the number of tokens in `text` if that is far beyond `limit`, and otherwise returns `None`. The time
/// depends only on the limit, where encoding many megabytes would take seconds.
pub fn estimate_beyond(text: &str, limit: usize, encode: impl Fn(&str) -> Vec<u32>) -> Option<usize> {
    const STRIDE: usize = 1 << 16;
    if text.len() / 8 <= limit {
        return None;
    }
    let mut done = 0;
    let mut tokens = 0;
    while done < text.len() {
        let end = text.ceil_char_boundary(done + STRIDE);
        tokens += encode(&text[done..end]).len();
        done = end;
        if tokens / 2 > limit {
            return Some((tokens as f64 * text.len() as f64 / done as f64) as usize);
        }
    }
    None
}
