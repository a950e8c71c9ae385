//! Collects a request's messages and tools.
//!
//! The start of the prompt lists the tools that the conversation began with. Every later change is told in the place
//! where it happened, so that the cached prefix stays valid.

use std::collections::HashMap;
use std::mem;

use varve_text::{Conversation, Message, Role, Tool};

use super::{Content, Field, request_fields};
use crate::error::{ApiError, ApiResult};
use crate::job::{Input, Job, ToolChoice};

const MAX_TOOLS: usize = 1024;
const MAX_TOOL_CHANGES: usize = 1 << 18;

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    listed: Vec<Tool>,
    known: Vec<KnownTool>,
    /// Indices into `known`, by name.
    places: HashMap<String, usize>,
    /// The changes of tools that no message has told yet.
    notes: Vec<String>,
    undescribed: Vec<Tool>,
    changes: usize,
    /// Why the first hosted tool cannot be used.
    hosted: Option<ApiError>,
    /// The last message of the user's with content that was left out, and why it was.
    left_out: Option<(usize, ApiError)>,
}

struct KnownTool {
    tool: Tool,
    is_described: bool,
    is_available: bool,
}

impl History {
    /// Starts with the request's `instructions`.
    pub fn new(instructions: &Field) -> ApiResult<Self> {
        let mut content = Content::read(instructions, Role::System)?;
        match content.left_out.take() {
            Some(refusal) => Err(refusal),
            None => Ok(History { messages: vec![content.into_message(Role::System)], ..History::default() }),
        }
    }

    /// Adds a tool of the request's own list, unless its name came before. One that `is_deferred` can be called, but is
    /// described only where a search finds it.
    pub fn declare_tool(&mut self, tool: Tool, is_deferred: bool) -> ApiResult<()> {
        if !self.places.contains_key(&tool.name) {
            self.listed.extend((!is_deferred).then(|| tool.clone()));
            self.learn(KnownTool { tool, is_described: !is_deferred, is_available: true })?;
        }
        Ok(())
    }

    /// Takes note of a tool that the API's own provider would run, or whose schema only its models know.
    pub fn pass_over_hosted(&mut self, tool: &Field) {
        self.hosted.get_or_insert_with(|| {
            tool.error("this server runs no hosted tools, and the request has no other; give it a tool that the client runs")
        });
    }

    /// Adds a tool in the middle of the conversation, or defines a known one anew.
    pub fn define_tool(&mut self, tool: Tool) -> ApiResult<()> {
        let name = tool.name.clone();
        if !self.places.contains_key(&name) && self.has_only_instructions() {
            return self.declare_tool(tool, false);
        }
        match self.places.get(&name).map(|&place| &mut self.known[place]) {
            None => self.learn(KnownTool { tool, is_described: false, is_available: true })?,
            Some(known) => {
                known.is_described &= known.tool == tool;
                known.tool = tool;
            }
        }
        self.set_available(&name, true)
    }

    /// Offers or withdraws a known tool. Any other name is passed over.
    pub fn set_available(&mut self, name: &str, is_available: bool) -> ApiResult<()> {
        self.count_changes(1)?;
        let Some(known) = self.places.get(name).map(|&place| &mut self.known[place]) else { return Ok(()) };
        let was_available = mem::replace(&mut known.is_available, is_available);
        if is_available && !mem::replace(&mut known.is_described, true) {
            self.undescribed.push(known.tool.clone());
        } else if known.is_described && was_available != is_available {
            let state = if is_available { "available again" } else { "no longer available" };
            self.notes.push(format!("The tool {name} is {state}."));
        }
        Ok(())
    }

    /// For a change that may concern every tool.
    pub fn tool_names(&mut self) -> ApiResult<Vec<String>> {
        self.count_changes(self.known.len())?;
        Ok(self.known.iter().map(|known| known.tool.name.clone()).collect())
    }

    /// Tells the changes of tools since the last time in a message of their own, if there are any.
    pub fn tell_changes(&mut self) {
        if !self.notes.is_empty() || !self.undescribed.is_empty() {
            let note = Message::new(Role::System, mem::take(&mut self.notes).join("\n"));
            self.messages.push(Message { tools: mem::take(&mut self.undescribed), ..note });
        }
    }

    /// Adds a message, and returns it for what it has besides its content. A result describes the tools that it found.
    pub fn push(&mut self, mut content: Content, role: Role) -> ApiResult<&mut Message> {
        for name in mem::take(&mut content.found_tools) {
            self.set_available(&name, true)?;
        }
        match (content.left_out.take(), role) {
            // A client sends its instructions with the first turn, so a refusal costs no conversation.
            (Some(refusal), Role::System) if self.has_only_instructions() => return Err(refusal),
            (Some(refusal), Role::User) => self.left_out = Some((self.messages.len(), refusal)),
            _ => {}
        }
        let tools = if role == Role::Tool { mem::take(&mut self.undescribed) } else { Vec::new() };
        Ok(self.messages.push_mut(Message { tools, ..content.into_message(role) }))
    }

    /// The job, with the fields that all APIs have in common. `effort` is where the protocol states that, and
    /// `continues` is whether the answer goes on from a last message of the assistant's.
    pub fn into_job(
        self,
        body: &Field,
        effort: &Field,
        tool_choice: ToolChoice,
        continues: bool,
    ) -> ApiResult<Job> {
        let available = self.known.into_iter().filter(|known| known.is_available);
        let tools: Vec<_> = available.map(|known| known.tool).collect();
        // An answer from the model's memory would pass for the result of the hosted tool.
        if let Some(refusal) = self.hosted.filter(|_| tools.is_empty() && tool_choice != ToolChoice::None) {
            return Err(refusal);
        }
        let settings = request_fields::conversation(body, effort)?;
        let conversation =
            Conversation { messages: self.messages, tools: self.listed, continues, ..settings };
        if let Some((_, refusal)) = self.left_out.filter(|(index, _)| conversation.question() == Some(*index))
        {
            return Err(refusal);
        }
        Ok(Job { input: Input::Chat(conversation), tools, tool_choice, ..request_fields::job(body)? })
    }

    fn has_only_instructions(&self) -> bool {
        self.messages.iter().all(|message| message.role == Role::System)
    }

    fn count_changes(&mut self, count: usize) -> ApiResult<()> {
        self.changes += count;
        if self.changes > MAX_TOOL_CHANGES {
            return Err(ApiError::invalid(
                "tools",
                format!("a conversation may change {MAX_TOOL_CHANGES} at most, in all"),
            ));
        }
        Ok(())
    }

    fn learn(&mut self, known: KnownTool) -> ApiResult<()> {
        if self.known.len() == MAX_TOOLS {
            return Err(ApiError::invalid("tools", format!("expected {MAX_TOOLS} at most")));
        }
        self.places.insert(known.tool.name.clone(), self.known.len());
        self.known.push(known);
        Ok(())
    }
}
