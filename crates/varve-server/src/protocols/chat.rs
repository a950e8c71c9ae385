//! OpenAI's Chat Completions.

use serde_json::{Value, json};
use varve_text::{Conversation, Message, Role, ToolCall};

use super::response_fields::{self, Envelope};
use super::{Content, Field, Protocol, request_fields};
use crate::error::{ApiError, ApiResult};
use crate::job::{Input, Job};
use crate::reply::{BlockKind, ContentBlock, Event, LogprobEntry, Reply};

pub struct ChatCompletions {
    envelope: Envelope,
    reports_logprobs: bool,
    custom_tools: Vec<String>,
}

impl Protocol for ChatCompletions {
    const ROUTE: &'static str = "/v1/chat/completions";

    fn read(body: &Field) -> ApiResult<(Job, Self)> {
        if !body.get("functions").items()?.is_empty() {
            return Err(body.get("functions").error("this older form is not supported; use tools"));
        }
        let mut tools = Vec::new();
        for tool in body.get("tools").items()? {
            match request_fields::typed(&tool)? {
                ("function", definition) => {
                    tools.push(request_fields::function_tool(&definition, "parameters")?)
                }
                ("custom", definition) => tools.push(request_fields::custom_tool(&definition)?),
                _ => {}
            }
        }
        let protocol = ChatCompletions {
            envelope: Envelope::read(body, ["chatcmpl", "chat.completion", "chat.completion.chunk"])?,
            reports_logprobs: body.get("logprobs").is_set()?,
            custom_tools: tools
                .iter()
                .filter(|tool| tool.is_free_text)
                .map(|tool| tool.name.clone())
                .collect(),
        };
        let conversation = Conversation {
            messages: body.get("messages").required_items()?.iter().map(message).collect::<ApiResult<_>>()?,
            continues: body.get("continue_final_message").is_set()?,
            ..request_fields::conversation(body, &body.get("reasoning").get("effort"), tools)?
        };
        let alternatives = request_fields::alternatives(&body.get("top_logprobs"))?.unwrap_or(0);
        let name_of = |tool: &Field| Ok(tool.get("name").required_text()?.to_owned());
        let job = Job {
            input: Input::Chat(conversation),
            tool_choice: request_fields::tool_choice(&body.get("tool_choice"), name_of)?,
            schema: Envelope::schema(body)?,
            logprobs: protocol.reports_logprobs.then_some(alternatives),
            ..request_fields::job(body)?
        };
        Ok((job, protocol))
    }

    fn body(&self, reply: &Reply) -> Value {
        let text = reply.text(&BlockKind::Text);
        let reasoning = reply.text(&BlockKind::Reasoning);
        let calls: Vec<_> = reply.calls().map(|(name, block)| self.call(name, block)).collect();
        let content = Some(text).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.envelope
            .whole(reply, json!({"message": message, "logprobs": self.logprobs(&reply.logprob_entries())}))
    }

    fn frames(&mut self, reply: &Reply, event: &Event) -> String {
        let call = |fields: Value| json!({"delta": {"tool_calls": [response_fields::merged(json!({"index": reply.calls().count() - 1}), fields)]}});
        let choice = match (event, reply.blocks.last().map(|block| (&block.kind, block))) {
            (Event::Queued, _) => json!({"delta": {"role": "assistant", "content": ""}}),
            (Event::Open(_), Some((BlockKind::Call(name), block))) => call(self.call(name, block)),
            (Event::Delta(text, _), Some((BlockKind::Call(name), _))) => {
                let (kind, key) = self.spelling(name);
                call(json!({ kind: { key: text } }))
            }
            (Event::Delta(text, _), Some((BlockKind::Reasoning, _))) => {
                json!({"delta": {"reasoning_content": text}})
            }
            (Event::Delta(text, logprob_entries), _) => {
                json!({"delta": {"content": text}, "logprobs": self.logprobs(logprob_entries)})
            }
            _ => return self.envelope.frames(reply, event, json!({"delta": {}})),
        };
        self.envelope.chunk(reply, choice)
    }

    fn failure(&mut self, _: &Reply, error: &ApiError) -> String {
        Envelope::failure(error)
    }
}

impl ChatCompletions {
    /// The type of a call of this tool, and the word for its arguments.
    fn spelling(&self, name: &str) -> (&'static str, &'static str) {
        if self.custom_tools.iter().any(|custom| custom == name) {
            ("custom", "input")
        } else {
            ("function", "arguments")
        }
    }

    fn call(&self, name: &str, block: &ContentBlock) -> Value {
        let (kind, key) = self.spelling(name);
        json!({"id": format!("call_{}", block.id), "type": kind, kind: {"name": name, key: block.text}})
    }

    fn logprobs(&self, logprob_entries: &[LogprobEntry]) -> Option<Value> {
        self.reports_logprobs
            .then(|| json!({"content": response_fields::logprobs(logprob_entries), "refusal": null}))
    }
}

fn message(field: &Field) -> ApiResult<Message> {
    let role = request_fields::role(field)?;
    let content = field.get("content");
    if role == Role::User {
        content.required()?;
    }
    let reasoning = field.first(&["reasoning_content", "reasoning"]).value.as_str().unwrap_or_default();
    Ok(Message {
        reasoning: reasoning.to_owned(),
        calls: field.get("tool_calls").items()?.iter().map(past_call).collect::<ApiResult<_>>()?,
        call_id: field.get("tool_call_id").text_or_empty()?.to_owned(),
        ..Content::read(&content, role)?.into_message(role)
    })
}

fn past_call(field: &Field) -> ApiResult<ToolCall> {
    let id = field.get("id").text_or_empty()?;
    let (kind, call) = request_fields::typed(field)?;
    let name = call.get("name").required_text()?;
    Ok(match kind {
        "custom" => ToolCall::free_text(id, name, call.get("input").text_or_empty()?),
        _ => ToolCall::new(id, name, call.get("arguments").value),
    })
}
