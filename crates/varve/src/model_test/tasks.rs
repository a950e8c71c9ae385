//! The test's texts, as tokens of one model.

use std::fmt;

use varve_engine::Model;
use varve_text::{ChatFormat, Conversation, Message, Role, Tokenizer};

const TEXT_QUESTION: &str = "Describe an experiment with soap bubbles, in the English of 1700.";
/// This and [`TEXT`] are from Isaac Newton's Opticks (fourth edition, 1730), book 2, part 1, observation 17, which is in
/// the public domain. The transcription is the Online Distributed Proofreading Team's.
const TEXT_START: &str =
    "If a Bubble be blown with Water first made tenacious by dissolving a little Soap in it,";
const TEXT: &str = " 'tis a common Observation, that after a while it will appear tinged with a great variety of Colours. \
    To defend these Bubbles from being agitated by the external Air (whereby their Colours are irregularly moved one \
    among another, so that no accurate Observation can be made of them,) as soon as I had blown any of them I cover'd it \
    with a clear Glass, and by that means its Colours emerged in a very regular order, like so many concentrick Rings \
    encompassing the top of the Bubble. And as the Bubble grew thinner by the continual subsiding of the Water, these \
    Rings dilated slowly and overspread the whole Bubble, descending in order to the bottom of it, where they vanish'd \
    successively.";

/// A large model may know the text by heart, but no model has seen these words in this order.
const LIST_START: &str = "Words: garden silver";
const LIST: &str = " horse window pepper cloud engine river candle forest paper island butter doctor mirror winter basket \
    thunder letter sugar bridge tiger pencil market ocean ladder";

/// The tokens of the answer in which the draft head is tried.
pub const DRAFTED_TOKENS: usize = 48;
/// Bounds the far copy, whose distance comes from the model's file.
const MAX_DISTANCE: usize = 16_384;

/// How a task is put to the model. A model that was trained only on conversations predicts plain text badly, and one
/// that was not trained on them may still have a template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PromptFormat {
    Chat,
    Plain,
}

impl fmt::Display for PromptFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            PromptFormat::Chat => "in a chat",
            PromptFormat::Plain => "as plain text",
        })
    }
}

/// A prompt, and what should follow it.
pub struct Task {
    pub prompt: Vec<u32>,
    /// The tokens of each word, with the space before it.
    pub pieces: Vec<Vec<u32>>,
    /// The length of those words as UTF-8.
    pub bytes: usize,
}

/// Each task in each format, in the order in which they are tried.
pub struct Tasks {
    pub text: Vec<(PromptFormat, Task)>,
    pub copy: Vec<(PromptFormat, Task)>,
    /// Empty unless it has been [asked for](Self::with_far_copy).
    pub far_copy: Vec<(PromptFormat, Task)>,
}

impl Tasks {
    pub fn new(tokenizer: &Tokenizer, chat: Option<&ChatFormat>) -> Self {
        Tasks {
            text: in_each_format(tokenizer, chat, TEXT_QUESTION, TEXT_START, TEXT),
            copy: in_each_format(tokenizer, chat, &copy_question(""), LIST_START, LIST),
            far_copy: Vec::new(),
        }
    }

    /// Sparse attention sees every token of a short prompt, so only a long one tests how it chooses them. For a model
    /// that has it, this adds a copy across twice as many tokens as it sees.
    pub fn with_far_copy(self, model: &Model, tokenizer: &Tokenizer, chat: Option<&ChatFormat>) -> Self {
        let indexers = model.program.layers.iter().filter_map(|layer| layer.attention()?.indexer.as_ref());
        let Some(seen) = indexers.map(|indexer| indexer.budget_blocks * indexer.block_tokens).max() else {
            return self;
        };
        let paragraph = format!("{TEXT_START}{TEXT}\n\n");
        let distance = (2 * seen).min(MAX_DISTANCE);
        let filler = paragraph.repeat(distance.div_ceil(tokenizer.encode_text(&paragraph).len().max(1)));
        Tasks { far_copy: in_each_format(tokenizer, chat, &copy_question(&filler), LIST_START, LIST), ..self }
    }

    /// The context that the test needs.
    pub fn tokens(&self) -> usize {
        let all = self.text.iter().chain(&self.copy).chain(&self.far_copy);
        all.map(|(_, task)| task.prompt.len() + task.pieces.concat().len().max(DRAFTED_TOKENS))
            .max()
            .unwrap_or(0)
    }
}

fn copy_question(filler: &str) -> String {
    format!("{LIST_START}{LIST}\n\n{filler}Repeat the line that starts with \"Words:\" exactly.")
}

/// The answer to `question` has begun with `start`, and should go on with `rest`. A template that refuses the question
/// leaves only plain text.
fn in_each_format(
    tokenizer: &Tokenizer,
    chat: Option<&ChatFormat>,
    question: &str,
    start: &str,
    rest: &str,
) -> Vec<(PromptFormat, Task)> {
    let messages = vec![Message::new(Role::User, question), Message::new(Role::Assistant, start)];
    let conversation = Conversation { messages, continues: true, ..Conversation::default() };
    let in_chat = chat.and_then(|chat| chat.prompt(&conversation, tokenizer, usize::MAX).ok());
    let in_chat = in_chat.map(|prompt| (PromptFormat::Chat, prompt.tokens));
    let plain = (PromptFormat::Plain, tokenizer.encode_prompt(&format!("{question}\n\n{start}")));
    let pieces: Vec<_> =
        rest.split_whitespace().map(|word| tokenizer.encode_text(&format!(" {word}"))).collect();
    let task = |(format, prompt)| (format, Task { prompt, pieces: pieces.clone(), bytes: rest.len() });
    in_chat.into_iter().chain([plain]).map(task).collect()
}
