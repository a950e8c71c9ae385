//! Finds out what a template can do by giving it small conversations.

use serde_json::{Value, json};

use crate::answer::{THINK_END, THINK_START, harmony, inkling};
use crate::{CallStyle, Chat, ChatTemplate, Effort, Result, Tokenizer};

/// A word that no template says by itself.
const PROBE: &str = "probe_4711";

#[derive(Debug)]
pub struct TemplateCapabilities {
    /// The default, if the template has a style of its own that is not known.
    pub style: CallStyle,
    pub knows_style: bool,
    pub lists_tools: bool,
    /// Whether it says how to write a call, even beside a system message of the client's.
    pub explains_calls: bool,
    pub writes_calls: bool,
    pub has_tool_role: bool,
    pub has_system_role: bool,
    pub has_late_system_role: bool,
    pub thinks: bool,
    /// Whether the model opens the reasoning itself, unless the prompt has closed it.
    pub opens_own_reasoning: bool,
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
        let known_style = call_style(&called, &listing, tokenizer);
        let style = known_style.unwrap_or_default();
        let is_harmony = style == CallStyle::Harmony;

        let unopened = with("add_generation_prompt", false.into()).unwrap_or_default();
        let opening = plain.strip_prefix(&unopened).unwrap_or_default();
        let opening_tokens =
            tokenizer.encode(if style == CallStyle::Inkling { inkling::START } else { opening });
        let [thinking, not_thinking] =
            [true, false].map(|on| with("enable_thinking", on.into()).unwrap_or_default());
        let closes_reasoning = not_thinking.trim_end().ends_with(THINK_END);
        // Harmony's template writes any word that it is given, but the models know only these.
        let is_trained = |effort: &Effort| !is_harmony || matches!(effort.name(), "low" | "medium" | "high");
        Ok(TemplateCapabilities {
            style,
            knows_style: known_style.is_some(),
            lists_tools: listing.contains(PROBE),
            explains_calls: style.has_messages() || listing.contains(style.opener()),
            writes_calls: called.contains(PROBE)
                && (known_style.is_none() || called.contains(style.opener())),
            has_tool_role: render(vec![user(), call("f"), turn("tool", PROBE)], vec![]).contains(PROBE),
            has_system_role,
            has_late_system_role: render(vec![user(), turn("system", PROBE), user()], vec![]).contains(PROBE),
            thinks: style.has_messages()
                || thinking.contains(THINK_START)
                || not_thinking.contains(THINK_START),
            opens_own_reasoning: style.has_messages() || (closes_reasoning && thinking != not_thinking),
            efforts: Effort::thinking_levels()
                .filter(is_trained)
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

/// The style of a template that renders a past call as `called`, and a list of tools as `listing`. `None` if it has one
/// that is not known.
fn call_style(called: &str, listing: &str, tokenizer: &Tokenizer) -> Option<CallStyle> {
    // Instructions earlier in the text may mention the opener too.
    let before_call = called.rfind(PROBE).map(|at| &called[..at]);
    let after_opener = |style: CallStyle| Some(before_call?.rsplit_once(style.opener())?.1.trim_start());
    let is_followed_by = |style, start: &str| after_opener(style).is_some_and(|rest| rest.starts_with(start));
    if called.contains(&format!("<function={PROBE}>")) && called.contains(CallStyle::Xml.opener()) {
        Some(CallStyle::Xml)
    } else if is_followed_by(CallStyle::Json, "{") {
        Some(CallStyle::Json)
    } else if is_followed_by(CallStyle::JsonList, "[") {
        Some(CallStyle::JsonList)
    } else if is_followed_by(CallStyle::Harmony, ".") && tokenizer.special_token(harmony::CHANNEL).is_some() {
        Some(CallStyle::Harmony)
    } else if is_followed_by(CallStyle::Inkling, "{") && tokenizer.special_token(inkling::START).is_some() {
        Some(CallStyle::Inkling)
    } else if before_call.is_some() {
        None
    } else if tokenizer.special_token(CallStyle::JsonList.opener()).is_some() {
        Some(CallStyle::JsonList)
    } else {
        // If the template says nothing of tools, the prompt will tell the model how to call them.
        (!listing.contains(PROBE) || listing.contains(CallStyle::Json.opener())).then_some(CallStyle::Json)
    }
}
