//! The content of a message: text, and images within it.

use varve_text::{Attachment, Message, Role};

use super::Field;
use crate::error::ApiResult;

/// Claude Code starts its system text with a line that changes with every request, and so would spoil the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct Content {
    pub text: String,
    images: Vec<Attachment>,
}

impl Content {
    /// A string, or an array of parts.
    pub fn read(field: &Field, role: Role) -> ApiResult<Self> {
        let mut content = Content::default();
        content.add_all(field, role)?;
        Ok(content)
    }

    pub fn into_message(self, role: Role) -> Message {
        Message { images: self.images, ..Message::new(role, self.text) }
    }

    /// Converts the content to the result of a tool call, with `lead` before its text.
    pub fn into_result(mut self, call_id: &str, lead: &str) -> Message {
        self.images.iter_mut().for_each(|image| image.at += lead.len());
        Message { images: self.images, ..Message::result(call_id, lead.to_owned() + &self.text) }
    }

    fn add_all(&mut self, field: &Field, role: Role) -> ApiResult<()> {
        let parts = if field.value.is_string() { vec![field.clone()] } else { field.items()? };
        parts.iter().try_for_each(|part| self.add(part, role))
    }

    /// Adds one content part. An unsupported part is an error in a user's message. In a tool's result it becomes a note
    /// to the model, because the agent would send that result again with every turn.
    pub fn add(&mut self, part: &Field, role: Role) -> ApiResult<()> {
        let kind = part.value["type"].as_str().unwrap_or("text");
        let text = match kind {
            _ if part.value.is_string() => part.required_text()?,
            "text" | "input_text" | "output_text" => part.get("text").required_text()?,
            "refusal" => part.get("refusal").text_or_empty()?,
            "tool_reference" => part.get("tool_name").text_or_empty()?,
            "document" if part.value["source"]["type"] == "text" => {
                part.get("source").get("data").required_text()?
            }
            "search_result" => return self.add_all(&part.get("content"), role),
            "image" | "image_url" | "input_image" if role != Role::Assistant => {
                return self.add_image(part, role);
            }
            _ if part.value["text"].is_string() => part.get("text").required_text()?,
            _ if role == Role::Assistant => "",
            _ if role == Role::Tool => &format!("[{kind} left out: this model cannot read it]"),
            _ => {
                let problem = format!("content of type {kind:?} is not supported; send text or images");
                return Err(part.error(problem));
            }
        };
        let is_stamped = role == Role::System && text.starts_with(BILLING_HEADER);
        let text = if is_stamped { text.split_once('\n').map_or("", |(_, rest)| rest) } else { text };
        let follows_text = self.text.len() > self.images.last().map_or(0, |image| image.at);
        self.text += if follows_text && !text.is_empty() { "\n" } else { "" };
        self.text += text;
        Ok(())
    }

    /// Accepts the image part of any of the APIs. The URL is checked later, when it is fetched.
    fn add_image(&mut self, part: &Field, role: Role) -> ApiResult<()> {
        if role == Role::System {
            return Err(part.error("instructions cannot hold an image; put it in a user's message"));
        }
        let source = part.first(&["image_url", "source"]).value;
        let url = match source["data"].as_str() {
            Some(data) => format!("data:;base64,{data}"),
            None => source.as_str().or(source["url"].as_str()).unwrap_or_default().to_owned(),
        };
        self.images.push(Attachment { at: self.text.len(), url: url.into(), origin: part.path.clone() });
        Ok(())
    }
}
