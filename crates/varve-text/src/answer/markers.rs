//! The markers with which each family of models sets its reasoning and its tool calls apart. Prompts, the parser and
//! grammars all take them from here.

use serde_json::{Value, json};

use crate::ToolCall;

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallStyle {
    /// `<function=NAME>` and `<parameter=KEY>` elements inside `<tool_call>`.
    Xml,
    /// `{"name": …, "arguments": …}` inside `<tool_call>`.
    #[default]
    Json,
    /// A list of such objects after the control token `<|tool_call|>`.
    JsonList,
    /// That of gpt-oss, in which reasoning, reply and calls are separate messages; see [`harmony`](super::harmony).
    Harmony,
    /// That of Inkling, which has separate messages too; see [`inkling`](super::inkling).
    Inkling,
}

/// The text around the parts of a conversation. A part that has no such text has an empty marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Markers {
    /// Starts the reasoning.
    pub reasoning_start: &'static str,
    /// Ends it.
    pub reasoning_end: &'static str,
    /// Starts every tool call.
    pub call_start: &'static str,
    /// Ends it.
    pub call_end: &'static str,
    /// Starts a tool's result, where the template has no role for one.
    pub result_start: &'static str,
    /// Ends it.
    pub result_end: &'static str,
}

impl Markers {
    /// Qwen's tags, which many other models have taken over.
    pub const TAGS: Markers = Markers {
        reasoning_start: "<think>",
        reasoning_end: "</think>",
        call_start: "<tool_call>",
        call_end: "</tool_call>",
        result_start: "<tool_response>",
        result_end: "</tool_response>",
    };
}

impl CallStyle {
    /// The markers that go with it.
    pub const fn markers(self) -> Markers {
        match self {
            CallStyle::Xml | CallStyle::Json => Markers::TAGS,
            CallStyle::JsonList => Markers { call_start: "<|tool_call|>", call_end: "", ..Markers::TAGS },
            CallStyle::Harmony => super::harmony::MARKERS,
            CallStyle::Inkling => super::inkling::MARKERS,
        }
    }

    /// Whether an answer is a series of messages between special tokens, rather than text with tags.
    pub const fn has_messages(self) -> bool {
        matches!(self, CallStyle::Harmony | CallStyle::Inkling)
    }

    /// The marker that starts every tool call.
    pub const fn opener(self) -> &'static str {
        self.markers().call_start
    }

    /// What follows the opener for each group of `calls`, where the template does not write them.
    pub(crate) fn bodies(self, calls: &[ToolCall]) -> Vec<Value> {
        let objects = calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
        if self == CallStyle::JsonList { vec![objects.collect()] } else { objects.collect() }
    }
}
