//! Reads a Responses request.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde_json::{Value, json};
use varve_text::{Conversation, Message, Role, Tool, ToolCall};

use super::{REASONING_PREFIX, Responses, Target};
use crate::error::ApiResult;
use crate::job::{Input, Job};
use crate::protocols::{Content, Field, request_fields};

const STATELESS: &str = "this server stores no responses; send the whole history as input";

pub fn read(body: &Field) -> ApiResult<(Job, Responses)> {
    let stored = body.first(&["previous_response_id", "conversation"]);
    if !stored.is_absent() {
        return Err(stored.error(STATELESS));
    }
    if body.get("background").is_set()? {
        return Err(body.get("background").error(STATELESS));
    }
    if !body.get("prompt").get("id").is_absent() {
        return Err(body.get("prompt").error("this server stores no prompts; send the text as instructions"));
    }
    let mut tools = Vec::new();
    let mut targets = HashMap::new();
    read_tools(&body.get("tools"), None, &mut tools, &mut targets)?;
    let mut messages =
        vec![Message::new(Role::System, request_fields::text(&body.get("instructions"), Role::System)?)];
    let input = body.get("input");
    let reasoning = body.get("reasoning");
    let mut effort = reasoning.get("effort");
    if let Value::String(text) = input.value {
        messages.push(Message::new(Role::User, text));
    } else {
        for item in input.required_items()? {
            match item.get("type").text()? {
                Some("additional_tools") => read_tools(&item.get("tools"), None, &mut tools, &mut targets)?,
                Some("configuration_update") => effort = updated_effort(&item)?.unwrap_or(effort),
                _ => read_item(&item, &mut messages)?,
            }
        }
    }

    let includes =
        |what: &str| body.value["include"].as_array().is_some_and(|list| list.contains(&what.into()));
    let alternatives = request_fields::alternatives(&body.get("top_logprobs"))?.unwrap_or(0);
    let job = request_fields::job(body)?;
    let only_caches = body.get("prompt_cache_options").get("prewarm").is_set()?;
    let job = Job {
        input: Input::Chat(Conversation { messages, ..request_fields::conversation(body, &effort, tools)? }),
        max_tokens: if only_caches { Some(0) } else { job.max_tokens },
        tool_choice: request_fields::tool_choice(&body.get("tool_choice"), mentioned_name)?,
        schema: request_fields::output_schema(&body.get("text").get("format"))?,
        logprobs: (alternatives > 0 || includes("message.output_text.logprobs")).then_some(alternatives),
        ..job
    };
    let protocol = Responses {
        echo: echo(body.value),
        targets,
        summarises: !reasoning.get("summary").is_absent(),
        carries_reasoning: includes("reasoning.encrypted_content"),
        sequence_number: 0,
    };
    Ok((job, protocol))
}

/// Of the settings that an item can change, only the effort is followed.
fn updated_effort<'a>(update: &Field<'a>) -> ApiResult<Option<Field<'a>>> {
    let other = update.first(&["tools", "text"]);
    if !other.is_absent() {
        return Err(other.error("an item cannot change this; set it in the request itself"));
    }
    Ok(Some(update.get("reasoning").get("effort")).filter(|effort| !effort.is_absent()))
}

/// The request's settings, which a response repeats.
fn echo(body: &Value) -> Value {
    let mut echo = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten().filter(|(name, _)| !body[name].is_null())
    {
        *value = body[name].clone();
    }
    echo
}

/// The model sees one flat list of tools.
fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

fn mentioned_name(mention: &Field) -> ApiResult<String> {
    Ok(flat_name(mention.get("namespace").text()?, mention.get("name").required_text()?))
}

/// Hosted tools are passed over, and so is a name that comes again.
fn read_tools(
    list: &Field,
    namespace: Option<&str>,
    tools: &mut Vec<Tool>,
    targets: &mut HashMap<String, Target>,
) -> ApiResult<()> {
    for entry in list.items()? {
        let tool = match request_fields::typed(&entry)? {
            ("function", definition) => request_fields::function_tool(&definition, "parameters")?,
            ("custom", definition) => request_fields::custom_tool(&definition)?,
            ("namespace", group) => {
                read_tools(&group.get("tools"), Some(&request_fields::tool_name(&group)?), tools, targets)?;
                continue;
            }
            _ => continue,
        };
        let name = flat_name(namespace, &tool.name);
        let target = Target {
            name: tool.name.clone(),
            namespace: namespace.map(str::to_owned),
            is_custom: tool.is_free_text,
        };
        if let Entry::Vacant(unknown) = targets.entry(name.clone()) {
            unknown.insert(target);
            tools.push(Tool { name, ..tool });
        }
    }
    Ok(())
}

/// Items of hosted tools are passed over.
fn read_item(item: &Field, messages: &mut Vec<Message>) -> ApiResult<()> {
    let call_id = item.get("call_id").text_or_empty()?;
    match item.get("type").text()?.unwrap_or("message") {
        "message" => {
            let role = request_fields::role(item)?;
            let content = Content::read(item.get("content").required()?, role)?;
            if role == Role::Assistant {
                answer(messages, |last| last.text.is_empty()).text = content.text;
            } else {
                messages.push(content.into_message(role));
            }
        }
        "reasoning" => {
            let text = reasoning(item)?;
            if !text.is_empty() {
                answer(messages, |_| false).reasoning = text;
            }
        }
        "function_call" => {
            let call = ToolCall::new(call_id, &mentioned_name(item)?, item.get("arguments").value);
            answer(messages, |_| true).calls.push(call);
        }
        "custom_tool_call" => {
            let call =
                ToolCall::free_text(call_id, &mentioned_name(item)?, item.get("input").text_or_empty()?);
            answer(messages, |_| true).calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(Content::read(&item.get("output"), Role::Tool)?.into_result(call_id, ""));
        }
        "item_reference" => return Err(item.error(STATELESS)),
        "compaction_trigger" => return Err(item.error("this server does not compact; ask for a summary")),
        _ => {}
    }
    Ok(())
}

/// One assistant message is spread over several items. Returns the last message if it is the assistant's and `has_room`
/// for the item, and otherwise appends a new one.
fn answer(messages: &mut Vec<Message>, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    let open = messages.pop_if(|last| last.role == Role::Assistant && has_room(last));
    messages.push_mut(open.unwrap_or_else(|| Message::new(Role::Assistant, "")))
}

/// What another server encrypted cannot be read, which leaves its summary if it has one.
fn reasoning(item: &Field) -> ApiResult<String> {
    if let Some(text) = item.get("encrypted_content").text_or_empty()?.strip_prefix(REASONING_PREFIX) {
        return Ok(text.to_owned());
    }
    let text = request_fields::text(&item.get("content"), Role::Assistant)?;
    if text.is_empty() { request_fields::text(&item.get("summary"), Role::Assistant) } else { Ok(text) }
}
