//! The templates of the server's tests, each with the control tokens that it needs.

use varve_gguf::{Metadata, Value};

/// A blueprint's vocabulary has only fillers from here on.
const FIRST_FILLER: usize = 260;
const CONTROL: i32 = 3;

pub struct ChatFormat {
    pub template: &'static str,
    /// Those that frame the messages of an answer come first.
    pub controls: &'static [&'static str],
}

/// Thinks, writes calls as XML, and fills gaps.
pub const THINKER: ChatFormat = ChatFormat {
    template: include_str!("../../crates/varve-server/src/tests/thinker.jinja"),
    controls: &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"],
};

pub const HARMONY: ChatFormat = ChatFormat {
    template: include_str!("../../crates/varve-server/src/tests/harmony.jinja"),
    controls: &[
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|end|>",
        "<|call|>",
        "<|return|>",
    ],
};

pub const INKLING: ChatFormat = ChatFormat {
    template: include_str!("../../crates/varve-server/src/tests/inkling.jinja"),
    controls: &[
        "<|message_model|>",
        "<|content_thinking|>",
        "<|content_text|>",
        "<|content_invoke_tool_json|>",
        "<|end_message|>",
        "<|message_system|>",
        "<|message_user|>",
        "<|message_tool|>",
    ],
};

impl ChatFormat {
    /// Gives this format to the metadata of a blueprint's file.
    pub fn apply(&self, metadata: &mut Metadata) {
        let mut tokens: Vec<&str> = metadata.get("tokenizer.ggml.tokens").unwrap();
        let mut kinds: Vec<i32> = metadata.get("tokenizer.ggml.token_type").unwrap();
        let ids = FIRST_FILLER..FIRST_FILLER + self.controls.len();
        tokens[ids.clone()].copy_from_slice(self.controls);
        kinds[ids].fill(CONTROL);
        let tokens = Value::from(tokens);
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", kinds);
        metadata.set("tokenizer.chat_template", self.template);
    }
}
