//! Rewrites a conversation into one that a template accepts, and supplies what the template lacks.
//!
//! Each message is rewritten where it stands, so a longer history still renders as the shorter one and a suffix.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::capabilities::TemplateCapabilities;
use super::escaping::SpecialTokenEscaper;
use crate::tojson::python_json;
use crate::{Attachment, CallStyle, Chat, Effort, Message, Role, Tool};

pub struct TemplateAdapter<'a> {
    pub capabilities: &'a TemplateCapabilities,
    pub escaper: &'a SpecialTokenEscaper,
}

impl TemplateAdapter<'_> {
    pub fn chat(&self, messages: &[Message], tools: &[Tool], effort: Option<Effort>) -> Chat {
        let mut chat = Chat { tools: tools.iter().map(|tool| self.tool(tool)).collect(), ..Chat::default() };
        let (leading, turns) =
            messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
        let mut instructions: Vec<_> =
            leading.iter().map(|message| self.escaper.escape(&message.text)).collect();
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

        if let Some(effort) = effort {
            chat.options.insert("enable_thinking".into(), (effort != Effort::NONE).into());
            if let Some(level) = self.capabilities.nearest_effort(effort).filter(|_| effort != Effort::NONE) {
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
            let example = match self.capabilities.style {
                CallStyle::Xml => {
                    "\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
                }
                CallStyle::Json => "\n{\"name\": NAME, \"arguments\": {KEY: VALUE}}\n</tool_call>",
                CallStyle::JsonList => " followed by a JSON list of calls, each with a name and arguments.",
            };
            paragraphs.push(format!(
                "When you need a tool, respond with {}{example}",
                self.capabilities.style.opener()
            ));
        }
        paragraphs
    }

    fn message(&self, message: &Message) -> Value {
        let text = || self.escaper.escape(&message.text);
        match message.role {
            Role::System if self.capabilities.has_late_system_role => {
                json!({"role": "system", "content": text()})
            }
            Role::System => json!({"role": "user", "content": text()}),
            Role::User => json!({"role": "user", "content": self.content(message, ["", ""])}),
            Role::Tool if self.capabilities.has_tool_role => {
                let content = self.content(message, ["", ""]);
                json!({"role": "tool", "content": content, "tool_call_id": self.escaper.escape(&message.call_id)})
            }
            Role::Tool => {
                json!({"role": "user", "content": self.content(message, ["<tool_response>\n", "\n</tool_response>"])})
            }
            Role::Assistant => self.answer(message, text()),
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
        text = text + &self.escaper.escape(&message.text[done..]) + close;
        if parts.is_empty() {
            return text.into();
        }
        parts.push(json!({"type": "text", "text": text}));
        parts.into()
    }

    fn answer(&self, message: &Message, mut text: String) -> Value {
        let mut turn = json!({"role": "assistant"});
        if !message.reasoning.is_empty() {
            turn["reasoning_content"] = self.escaper.escape(&message.reasoning).into();
        }
        if !message.calls.is_empty() && self.capabilities.writes_calls {
            let calls = message.calls.iter().map(|call| {
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            });
            turn["tool_calls"] = self.escaper.escape_json(&calls.collect());
        } else if !message.calls.is_empty() {
            let style = self.capabilities.style;
            for body in style.bodies(&message.calls) {
                let opener = style.opener();
                let json = self.escaper.escape(&python_json(&body));
                text += if text.is_empty() { "" } else { "\n" };
                text += &match style {
                    CallStyle::JsonList => format!("{opener}{json}"),
                    CallStyle::Xml | CallStyle::Json => format!("{opener}\n{json}\n</tool_call>"),
                };
            }
        }
        turn["content"] = text.into();
        turn
    }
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
