//! The content of a message: text, and images within it.

use varve_text::{Attachment, Message, Role};

use super::Field;
use crate::error::{ApiError, ApiResult};

/// Claude Code starts its system text with a line that changes with every request, and so would spoil the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct Content {
    pub text: String,
    images: Vec<Attachment>,
    /// The names of the tools that a search has found.
    pub found_tools: Vec<String>,
    /// The refusal of the first part that a note has replaced.
    pub left_out: Option<ApiError>,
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

    pub fn prepend(&mut self, lead: &str) {
        self.images.iter_mut().for_each(|image| image.at += lead.len());
        self.text.insert_str(0, lead);
    }

    fn add_all(&mut self, field: &Field, role: Role) -> ApiResult<()> {
        let parts = if field.value.is_string() { vec![field.clone()] } else { field.items()? };
        parts.iter().try_for_each(|part| self.add(part, role))
    }

    /// Adds one content part. An unsupported one becomes a note to the model, because the client sends its history
    /// again with every turn.
    pub fn add(&mut self, part: &Field, role: Role) -> ApiResult<()> {
        let kind = part.value["type"].as_str().unwrap_or("text");
        let source = part.get("source");
        let text = match kind {
            _ if part.value.is_string() => part.required_text()?,
            "text" | "input_text" | "output_text" => part.get("text").required_text()?,
            "refusal" => part.get("refusal").text_or_empty()?,
            "compaction" => part.get("content").text_or_empty()?,
            "tool_reference" => {
                let name = part.get("tool_name").text_or_empty()?;
                self.found_tools.push(name.to_owned());
                name
            }
            "document" if source.value["type"] == "text" || source.value["type"] == "content" => {
                let pieces = [part.get("title"), part.get("context"), source.first(&["data", "content"])];
                return pieces.iter().try_for_each(|piece| self.add_all(piece, role));
            }
            "search_result" => return self.add_all(&part.get("content"), role),
            "image" | "image_url" | "input_image" if role == Role::System => {
                let problem = || part.error("instructions cannot hold an image; put it in a user's message");
                self.left_out.get_or_insert_with(problem);
                "[image left out: instructions cannot hold one]"
            }
            "image" | "image_url" | "input_image" if role != Role::Assistant => {
                self.add_image(part);
                return Ok(());
            }
            _ if part.value["text"].is_string() => part.get("text").required_text()?,
            _ if role == Role::Assistant => "",
            _ => {
                let problem =
                    || part.error(format!("content of type {kind:?} is not supported; send text or images"));
                self.left_out.get_or_insert_with(problem);
                &format!("[{kind} left out: this model cannot read it]")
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
    fn add_image(&mut self, part: &Field) {
        let source = part.first(&["image_url", "source"]).value;
        let url = match source["data"].as_str() {
            Some(data) => format!("data:;base64,{data}"),
            None => source.as_str().or(source["url"].as_str()).unwrap_or_default().to_owned(),
        };
        self.images.push(Attachment { at: self.text.len(), url: url.into(), origin: part.path.clone() });
    }
}
