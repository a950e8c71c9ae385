//! Rewrites a conversation into one that a template accepts, and supplies what the template lacks.
//!
//! Each message is rewritten where it stands, so a longer history still renders as the shorter one and a suffix.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::capabilities::TemplateCapabilities;
use super::escaping::SpecialTokenEscaper;
use super::harmony_turns;
use crate::answer::{THINK_END, THINK_START};
use crate::tojson::python_json;
use crate::{Attachment, CallStyle, Chat, Effort, Markers, Message, Role, Tool};

pub struct TemplateAdapter<'a> {
    pub capabilities: &'a TemplateCapabilities,
    pub escaper: &'a SpecialTokenEscaper,
    /// The tools that the start of the prompt lists.
    pub tools: &'a [Tool],
}

impl TemplateAdapter<'_> {
    pub fn chat(&self, messages: &[Message], effort: Option<Effort>) -> Chat {
        let mut chat =
            Chat { tools: self.tools.iter().map(|tool| self.tool(tool)).collect(), ..Chat::default() };
        let (leading, turns) =
            messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
        let mut instructions: Vec<_> = leading.iter().map(|message| self.text(message, 0)).collect();
        instructions.extend(self.tool_instructions(&chat.tools));
        instructions.retain(|text| !text.is_empty());
        if !instructions.is_empty() {
            let role = if self.capabilities.has_system_role { "system" } else { "user" };
            chat.push(role, &instructions.join("\n\n"));
        }
        if turns.iter().all(|message| message.role != Role::User) {
            chat.push("user", "");
        }
        chat.messages.extend(in_call_order(turns).into_iter().map(|message| self.message(message)));
        let is_harmony = self.capabilities.style == CallStyle::Harmony;
        if is_harmony {
            chat.messages = harmony_turns::rewrite(chat.messages);
        }

        if let Some(effort) = effort {
            chat.options.insert("enable_thinking".into(), (effort != Effort::NONE).into());
            let level = match self.capabilities.style {
                // Its effort is the only switch for reasoning.
                CallStyle::Inkling if effort == Effort::NONE => Some(effort),
                _ => {
                    self.capabilities.nearest_effort(effort).filter(|_| effort != Effort::NONE || is_harmony)
                }
            };
            if let Some(level) = level {
                chat.options.insert("reasoning_effort".into(), level.name().into());
            }
        }
        chat
    }

    fn tool(&self, tool: &Tool) -> Value {
        let function =
            json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
        json!({"type": "function", "function": self.escaper.escape_json(&function)})
    }

    fn tool_instructions(&self, tools: &[Value]) -> Vec<String> {
        let mut paragraphs = Vec::new();
        if !tools.is_empty() && !self.capabilities.lists_tools {
            let lines: Vec<_> = tools.iter().map(python_json).collect();
            paragraphs.push(format!("You have these tools:\n{}", lines.join("\n")));
        }
        if !tools.is_empty() && !self.capabilities.explains_calls {
            paragraphs.push(self.call_instructions());
        }
        paragraphs
    }

    fn call_instructions(&self) -> String {
        let Markers { call_start, call_end, .. } = self.capabilities.style.markers();
        let example = match self.capabilities.style {
            CallStyle::Xml => "\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n",
            CallStyle::Json => "\n{\"name\": NAME, \"arguments\": {KEY: VALUE}}\n",
            CallStyle::JsonList => " followed by a JSON list of calls, each with a name and arguments.",
            CallStyle::Inkling => "{\"name\": NAME, \"args\": {KEY: VALUE}}",
            CallStyle::Harmony => ".NAME in the commentary channel.",
        };
        format!("When you need a tool, respond with {call_start}{example}{call_end}")
    }

    /// The message's text from the byte `start` on, and then the tools that it brings.
    fn text(&self, message: &Message, start: usize) -> String {
        let mut paragraphs = vec![self.escaper.escape(&message.text[start..])];
        if !message.tools.is_empty() {
            let lines: Vec<_> = message.tools.iter().map(|tool| python_json(&self.tool(tool))).collect();
            paragraphs
                .push(format!("You now have these tools too:\n<tools>\n{}\n</tools>", lines.join("\n")));
            paragraphs.extend(self.tools.is_empty().then(|| self.call_instructions()));
            paragraphs.retain(|text| !text.is_empty());
        }
        paragraphs.join("\n\n")
    }

    fn message(&self, message: &Message) -> Value {
        match message.role {
            Role::System if self.capabilities.has_late_system_role => {
                json!({"role": "system", "content": self.text(message, 0)})
            }
            Role::System => json!({"role": "user", "content": self.text(message, 0)}),
            Role::User => json!({"role": "user", "content": self.content(message, ["", ""])}),
            Role::Tool if self.capabilities.has_tool_role => {
                let content = self.content(message, ["", ""]);
                json!({"role": "tool", "content": content, "tool_call_id": self.escaper.escape(&message.call_id)})
            }
            Role::Tool => {
                let Markers { result_start, result_end, .. } = self.capabilities.style.markers();
                let content =
                    self.content(message, [&format!("{result_start}\n"), &format!("\n{result_end}")]);
                json!({"role": "user", "content": content})
            }
            Role::Assistant => self.answer(message),
        }
    }

    /// The message between two tags: a string, or a list of parts if it has images.
    fn content(&self, message: &Message, [open, close]: [&str; 2]) -> Value {
        let mut parts = Vec::new();
        let mut text = open.to_owned();
        let mut done = 0;
        for image in &message.images {
            text += &self.escaper.escape(&message.text[done..image.at]);
            parts.extend([
                json!({"type": "text", "text": std::mem::take(&mut text)}),
                json!({"type": "image"}),
            ]);
            done = image.at;
        }
        text = text + &self.text(message, done) + close;
        if parts.is_empty() {
            return text.into();
        }
        parts.push(json!({"type": "text", "text": text}));
        parts.into()
    }

    fn answer(&self, message: &Message) -> Value {
        let (inner_reasoning, text) = split_reasoning(&message.text)
            .filter(|_| self.capabilities.thinks)
            .filter(|_| message.reasoning.is_empty() || message.text.trim_start().starts_with(THINK_START))
            .unwrap_or(("", &message.text));
        let reasoning = if message.reasoning.is_empty() { inner_reasoning } else { &message.reasoning };
        let mut text = self.escaper.escape(text);
        let mut turn = json!({"role": "assistant"});
        if !reasoning.is_empty() {
            turn["reasoning_content"] = self.escaper.escape(reasoning).into();
        }
        if !message.calls.is_empty() && self.capabilities.writes_calls {
            let calls = message.calls.iter().map(|call| {
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            });
            turn["tool_calls"] = self.escaper.escape_json(&calls.collect());
        } else if !message.calls.is_empty() {
            let style = self.capabilities.style;
            for body in style.bodies(&message.calls) {
                let Markers { call_start, call_end, .. } = style.markers();
                let json = self.escaper.escape(&python_json(&body));
                text += if text.is_empty() { "" } else { "\n" };
                let line_break = if call_end.is_empty() { "" } else { "\n" };
                text += &[call_start, line_break, &json, line_break, call_end].concat();
            }
        }
        turn["content"] = text.into();
        turn
    }
}

/// The reasoning and the reply of a past answer that a client sent back as one text.
fn split_reasoning(text: &str) -> Option<(&str, &str)> {
    let Some(thought) = text.trim_start().strip_prefix(THINK_START) else {
        // Where the prompt opened the reasoning, the answer has only the closing tag, on a line of its own.
        let (thought, reply) = text.split_once(&format!("\n{THINK_END}\n"))?;
        let is_quoted = thought.contains(THINK_START) || thought.matches("```").count() % 2 == 1;
        return (!is_quoted).then(|| (thought.trim(), reply.trim_start()));
    };
    let is_quoted = |&at: &usize| {
        thought[..at].ends_with(['`', '"', '\''])
            && thought[at + THINK_END.len()..].starts_with(&thought[at - 1..at])
    };
    Some(match thought.match_indices(THINK_END).map(|(at, _)| at).find(|at| !is_quoted(at)) {
        Some(at) => (thought[..at].trim(), thought[at + THINK_END.len()..].trim_start()),
        None => (thought.trim(), ""),
    })
}

/// The images in the order in which [`TemplateAdapter::chat`] shows them.
pub fn images(messages: &[Message]) -> Vec<Attachment> {
    let showing =
        in_call_order(messages).into_iter().filter(|message| matches!(message.role, Role::User | Role::Tool));
    showing.flat_map(|message| message.images.iter().cloned()).collect()
}

/// Puts each run of results in the order of the calls before it: templates print no ids to match them by.
fn in_call_order(turns: &[Message]) -> Vec<&Message> {
    let mut ordered: Vec<_> = turns.iter().collect();
    for run in ordered.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let places: HashMap<_, _> = run[0].calls.iter().map(|call| &call.id).zip(0..).collect();
        run[1..].sort_by_key(|result| places.get(&result.call_id).copied().unwrap_or(usize::MAX));
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::split_reasoning;

    #[test]
    fn past_reasoning_may_lack_its_opening_tag() {
        assert_eq!(split_reasoning("Add.\n</think>\n\n4"), Some(("Add.", "4")));
        for quoted in ["It is </think> here.", "```\n</think>\n```", "So:\n<think>\na\n</think>\nb"] {
            assert_eq!(split_reasoning(quoted), None);
        }
    }
}
