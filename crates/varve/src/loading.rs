//! From an open model to a running engine.

use anyhow::{Result, ensure};
use varve_engine::{Engine, Loading, Model, Options};
use varve_gguf::Gguf;
use varve_text::{ChatFormat, ChatTemplate, Tokenizer};

use crate::console::Progress;

/// The chat template in a model's file.
pub fn chat_format(gguf: &Gguf, tokenizer: &Tokenizer) -> varve_text::Result<ChatFormat> {
    ChatFormat::new(ChatTemplate::load(gguf.metadata())?, tokenizer)
}

/// Starts the engine, with a progress bar.
pub fn start_engine(model: Model, options: &Options) -> Result<Engine> {
    let progress = Progress::new();
    Ok(Engine::start(model, options, &|Loading { task, done, total }| progress.show(task, done, total))?)
}

/// The context that the user chose, or else the one that just holds `tokens`, as far as the rope reaches.
pub fn fit_context(options: &mut Options, model: &Model, tokens: usize) -> usize {
    // A factor below 1 is left to the engine, which says what is wrong with it.
    let stretched = |factor: f64| (model.trained_context() as f64 * factor.max(1.0)) as usize;
    let reach = options.model.rope_scale.map_or(model.program.context_length, stretched);
    *options.plan.max_context.get_or_insert(tokens.min(reach).max(1))
}

/// As [`fit_context`], but a job that does not fit is refused, before any weights are loaded.
pub fn require_context(options: &mut Options, model: &Model, tokens: usize) -> Result<usize> {
    let context = fit_context(options, model, tokens);
    ensure!(
        tokens <= context,
        "this needs {tokens} tokens, but the context holds {context}; shorten it or raise --max-context"
    );
    Ok(context)
}
