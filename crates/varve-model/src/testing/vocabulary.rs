//! A byte-level vocabulary and a ChatML template, so that a random model can chat.

use varve_gguf::Metadata;

use crate::vision_encoder::PLACEHOLDER;

const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
/// The id of `<|endoftext|>`.
pub const END_OF_TEXT: u32 = 256;
const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                        {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
/// Takes the place of `{{ message.content }}`.
const CONTENT_IN_PARTS: &str = "{% if message.content is string %}{{ message.content }}{% else %}\
    {% for part in message.content %}{{ part.text if part.type == 'text' else '(|<|image_pad|>|)' }}{% endfor %}\
    {% endif %}";
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;

pub fn add(metadata: &mut Metadata, size: usize, images: bool) {
    // Byte-level BPE spells the bytes that do not print as the code points from 256 on.
    let mut substitutes = ('\u{100}'..).map(String::from);
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => substitutes.next().unwrap_or_default(),
    };
    let mut tokens: Vec<String> = (0..=u8::MAX).map(spell).collect();
    let mut types = vec![NORMAL; tokens.len()];
    tokens.extend(CONTROL_TOKENS.map(String::from));
    types.resize(tokens.len(), CONTROL);
    tokens.extend((tokens.len()..size).map(|id| format!("[{id}]")));
    types.resize(size, NORMAL);
    let mut template = TEMPLATE.to_owned();
    if images {
        tokens[size - 1] = PLACEHOLDER.to_owned();
        types[size - 1] = CONTROL;
        template = template.replace("{{ message.content }}", CONTENT_IN_PARTS);
    }
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "qwen35");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    metadata.set("tokenizer.ggml.eos_token_id", END_OF_TEXT + 2);
    metadata.set("tokenizer.chat_template", template);
}
