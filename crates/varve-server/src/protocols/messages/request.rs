//! Reads a Messages request.

use varve_text::{Conversation, Effort, Message, Role, ToolCall};

use crate::error::ApiResult;
use crate::job::{Input, Job, ToolChoice};
use crate::protocols::{Content, Field, request_fields};

pub fn read(body: &Field) -> ApiResult<Job> {
    let mut tools = Vec::new();
    for tool in body.get("tools").items()? {
        // The other types are run by Anthropic, or have schemas that only its models know.
        if matches!(tool.get("type").text()?, None | Some("custom")) {
            tools.push(request_fields::function_tool(&tool, "input_schema")?);
        }
    }
    let mut messages =
        vec![Message::new(Role::System, request_fields::text(&body.get("system"), Role::System)?)];
    for message in body.get("messages").required_items()? {
        read_message(&message, &mut messages)?;
    }

    let output = body.get("output_config");
    let thinking = body.get("thinking");
    let choice = body.get("tool_choice");
    let mut conversation = Conversation {
        messages,
        continues: true,
        ..request_fields::conversation(body, &output.get("effort"), tools)?
    };
    // In this API a model thinks only if it is asked to.
    let is_asked = conversation.effort.is_some() || conversation.variables.contains_key("enable_thinking");
    match thinking.object()?.map(|_| thinking.get("type").required_text()).transpose()? {
        Some("disabled") => conversation.effort = Some(Effort::NONE),
        Some(_) => drop(conversation.variables.insert("enable_thinking".to_owned(), true.into())),
        None if is_asked => {}
        None => conversation.effort = Some(Effort::NONE),
    }
    let format =
        Some(output.get("format")).filter(|format| !format.is_absent()).unwrap_or(body.get("output_format"));
    let job = request_fields::job(body)?;
    Ok(Job {
        input: Input::Chat(conversation),
        // In this API, 0 does not mean unlimited: it asks only to prefill the prompt into the prefix cache.
        max_tokens: if body.value["max_tokens"] == 0.0 { Some(0) } else { job.max_tokens },
        tool_choice: tool_choice(&choice)?,
        is_single_call: choice.get("disable_parallel_tool_use").is_set()?,
        schema: request_fields::output_schema(&format)?,
        reasoning_budget: thinking.get("budget_tokens").count_or(usize::MAX)?.or(job.reasoning_budget),
        ..job
    })
}

fn tool_choice(field: &Field) -> ApiResult<ToolChoice> {
    match field.object()?.map(|_| field.get("type").required_text()).transpose()? {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("any") => Ok(ToolChoice::Required),
        Some("tool") => Ok(ToolChoice::named(field.get("name").required_text()?.to_owned())),
        Some(_) => Err(field.get("type").error("expected auto, none, any or tool")),
    }
}

/// The results in a user's message become messages of their own, ahead of the rest.
fn read_message(field: &Field, messages: &mut Vec<Message>) -> ApiResult<()> {
    let role = request_fields::role(field)?;
    let content = field.get("content");
    let blocks = if content.required()?.value.is_string() { vec![content] } else { content.items()? };
    let mut own = None;
    let mut thoughts = Vec::new();
    let mut calls = Vec::new();
    let mut results = Vec::new();
    for block in blocks {
        match block.value["type"].as_str() {
            Some("thinking") => thoughts.push(block.get("thinking").text_or_empty()?.to_owned()),
            Some("tool_use") => {
                let id = block.get("id").text_or_empty()?;
                let name = block.get("name").required_text()?;
                calls.push(ToolCall::new(id, name, block.get("input").value));
            }
            Some("tool_result") => {
                let lead = if block.get("is_error").is_set()? { "Error: " } else { "" };
                let content = Content::read(&block.get("content"), Role::Tool)?;
                results.push(content.into_result(block.get("tool_use_id").text_or_empty()?, lead));
            }
            _ => own.get_or_insert_with(Content::default).add(&block, role)?,
        }
    }
    let has_more = results.is_empty() || own.is_some() || !calls.is_empty();
    thoughts.retain(|thought| !thought.is_empty());
    let message =
        Message { calls, reasoning: thoughts.join("\n"), ..own.unwrap_or_default().into_message(role) };
    messages.extend(results.into_iter().chain(has_more.then_some(message)));
    Ok(())
}
