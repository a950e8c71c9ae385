//! From the `MODEL` argument to a running engine.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use varve_engine::{Engine, Loading, Model, Options};
use varve_gguf::Gguf;
use varve_hub::{Entry, Hub, Store};

use crate::console::Progress;
use crate::home;

/// The model that a verb works on.
#[derive(clap::Args)]
pub struct ModelArg {
    /// A catalogue name such as granite; a GGUF file, any shard or their folder; or a folder of safetensors
    model: PathBuf,
}

impl ModelArg {
    /// Where the GGUF is, after a download or an import if that is needed.
    pub fn path(&self) -> Result<PathBuf> {
        let path = &self.model;
        match Entry::named(&path.to_string_lossy()) {
            Ok(entry) => pull(entry),
            Err(_) if varve_hub::is_checkpoint(path) => {
                let progress = Progress::of_bytes();
                Ok(store()?.import(path, &|task, done, total| progress.show(task, done, total))?)
            }
            Err(unknown) if path.extension().is_none() && !path.is_absolute() && !path.exists() => {
                bail!("there is no such file or folder, and {unknown}")
            }
            Err(_) => Ok(path.clone()),
        }
    }

    pub fn open(&self) -> Result<Gguf> {
        Ok(Gguf::open(self.path()?)?)
    }

    pub fn load(&self) -> Result<Model> {
        Ok(Model::load(&self.open()?)?)
    }
}

fn store() -> Result<Store> {
    Ok(Store::new(home::folder().context("there is no folder for models; set VARVE_HOME")?.join("models")))
}

/// The GGUF of a catalogue entry, fetched with a progress bar if it is absent.
pub fn pull(entry: &Entry) -> Result<PathBuf> {
    let progress = Progress::of_bytes();
    Ok(store()?
        .pull(entry, &Hub::from_environment(), &|task, done, total| progress.show(task, done, total))?)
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
