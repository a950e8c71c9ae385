//! From the `MODEL` argument to a running engine.

use std::path::PathBuf;

use anyhow::Result;
use varve_engine::{Engine, Loading, Model, Options};
use varve_gguf::Gguf;

use crate::console::Progress;

/// The model that a verb works on.
#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file, any of its shards, or their folder
    model: PathBuf,
}

impl ModelArg {
    pub fn open(&self) -> Result<Gguf> {
        Ok(Gguf::open(&self.model)?)
    }

    pub fn load(&self) -> Result<Model> {
        Ok(Model::load(&self.open()?)?)
    }
}

/// Starts the engine, with a progress bar.
pub fn start_engine(model: Model, options: &Options) -> Result<Engine> {
    let progress = Progress::new();
    Ok(Engine::start(model, options, &|Loading { task, done, total }| progress.show(task, done, total))?)
}

/// Makes the context just hold a job of `tokens`, unless the user chose one. A job beyond the model's own
/// context is then refused as too long.
pub fn fit_context(options: &mut Options, model: &Model, tokens: usize) {
    options.max_context.get_or_insert(tokens.clamp(1, model.program.context_length));
}
