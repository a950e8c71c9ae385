//! Finds out what a template can do by giving it small conversations.

use serde_json::{Value, json};

use crate::answer::THINK_START;
use crate::{CallStyle, Chat, ChatTemplate, Effort, Result, Tokenizer};

/// A word that no template says by itself.
const PROBE: &str = "probe_4711";

#[derive(Debug)]
pub struct TemplateCapabilities {
    pub style: CallStyle,
    pub lists_tools: bool,
    /// Whether it says how to write a call, even beside a system message of the client's.
    pub explains_calls: bool,
    pub writes_calls: bool,
    pub has_tool_role: bool,
    pub has_system_role: bool,
    pub has_late_system_role: bool,
    pub thinks: bool,
    /// The reasoning efforts that the template accepts, in rising order.
    pub efforts: Vec<Effort>,
    /// The token that starts every turn.
    pub turn_token: Option<u32>,
}

impl TemplateCapabilities {
    /// Fails if the template cannot render even one message of the user's.
    pub fn probe(template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let turn = |role: &str, content: &str| json!({"role": role, "content": content});
        let user = || turn("user", "Hello.");
        let greeting = Chat { messages: vec![user()], ..Chat::default() };
        let plain = template.render(&greeting)?;
        let render = |messages: Vec<Value>, tools: Vec<Value>| {
            template.render(&Chat { messages, tools, ..Chat::default() }).unwrap_or_default()
        };
        let with = |name: &str, value: Value| {
            template.render(&Chat {
                options: [(name.to_owned(), value)].into_iter().collect(),
                ..greeting.clone()
            })
        };

        let function =
            json!({"name": PROBE, "description": "", "parameters": {"type": "object", "properties": {}}});
        let has_system_role = render(vec![turn("system", PROBE), user()], vec![]).contains(PROBE);
        let opening = has_system_role.then(|| turn("system", "Be brief.")).into_iter().chain([user()]);
        let listing = render(opening.collect(), vec![json!({"type": "function", "function": function})]);
        let call = |name: &str| {
            let call =
                json!({"id": "call_0001", "type": "function", "function": {"name": name, "arguments": {}}});
            json!({"role": "assistant", "content": "", "tool_calls": [call]})
        };
        let called = render(vec![user(), call(PROBE), user()], vec![]);
        let style = if called.contains(&format!("<function={PROBE}>")) {
            CallStyle::Xml
        } else if !called.contains(CallStyle::Json.opener())
            && tokenizer.special_token(CallStyle::JsonList.opener()).is_some()
        {
            CallStyle::JsonList
        } else {
            CallStyle::Json
        };

        let unopened = with("add_generation_prompt", false.into()).unwrap_or_default();
        let opening_tokens = tokenizer.encode(plain.strip_prefix(&unopened).unwrap_or_default());
        let opens_reasoning =
            |on: bool| with("enable_thinking", on.into()).is_ok_and(|text| text.contains(THINK_START));
        Ok(TemplateCapabilities {
            style,
            lists_tools: listing.contains(PROBE),
            explains_calls: listing.contains(style.opener()),
            writes_calls: called.contains(PROBE) && called.contains(style.opener()),
            has_tool_role: render(vec![user(), call("f"), turn("tool", PROBE)], vec![]).contains(PROBE),
            has_system_role,
            has_late_system_role: render(vec![user(), turn("system", PROBE), user()], vec![]).contains(PROBE),
            thinks: opens_reasoning(true) || opens_reasoning(false),
            efforts: Effort::thinking_levels()
                .filter(|effort| with("reasoning_effort", effort.name().into()).is_ok())
                .collect(),
            turn_token: opening_tokens
                .first()
                .copied()
                .filter(|token| tokenizer.special_tokens().contains(token)),
        })
    }

    /// The lowest accepted level that is at least `effort`, or else the highest.
    pub fn nearest_effort(&self, effort: Effort) -> Option<Effort> {
        self.efforts.iter().find(|&&level| level >= effort).or(self.efforts.last()).copied()
    }
}
