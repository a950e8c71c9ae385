//! From the `MODEL` argument to a running engine.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use varve_engine::{Engine, Loading, Model, Options};
use varve_gguf::Gguf;
use varve_hub::{Entry, Hub, Name, Store};

use crate::console::Progress;
use crate::home;

/// The model that a verb works on.
#[derive(clap::Args)]
pub struct ModelArg {
    /// A catalogue name such as granite; owner/repo[:QUANT]; a GGUF file, any shard or their folder; or a folder of safetensors
    model: PathBuf,
}

impl ModelArg {
    /// Where the GGUF is, after a download or an import if that is needed.
    pub fn path(&self) -> Result<PathBuf> {
        let progress = Progress::of_bytes();
        self.path_with(&|task, done, total| progress.show(task, done, total))
    }

    /// As [`path`](Self::path), with the progress going to `report`.
    pub fn path_with(&self, report: varve_hub::Progress) -> Result<PathBuf> {
        let path = &self.model;
        // A catalogue name means the same everywhere; `owner/repo` only where there is no such path.
        let may_be_name = !path.exists() && path.extension().is_none_or(|extension| extension != "gguf");
        match path.to_string_lossy().parse() {
            Ok(Name::Listed(Entry { name, unsupported: Some(architecture), .. })) => {
                bail!("{name} has the architecture `{architecture}`, which varve cannot run")
            }
            Ok(Name::Listed(Entry { name, is_extra: true, summary, .. })) => {
                bail!("{name} is no model, but {summary}")
            }
            Ok(name) if may_be_name || matches!(name, Name::Listed(_)) => {
                Ok(store()?.pull(&name, &Hub::from_environment(), report)?)
            }
            _ if varve_hub::is_checkpoint(path) => Ok(store()?.import(path, report)?),
            Err(unknown) if may_be_name && !path.is_absolute() => {
                bail!("there is no such file or folder, and {unknown}")
            }
            _ => Ok(path.clone()),
        }
    }

    /// Gives the model the vision tower that the options ask for, after a download if that is needed.
    pub fn load_tower(&self, model: &mut Model, options: &Options) -> Result<()> {
        let progress = Progress::of_bytes();
        self.load_tower_with(model, options, &|task, done, total| progress.show(task, done, total))
    }

    /// As [`load_tower`](Self::load_tower), with the progress going to `report`.
    pub fn load_tower_with(
        &self,
        model: &mut Model,
        options: &Options,
        report: varve_hub::Progress,
    ) -> Result<()> {
        let mut options = options.clone();
        if let Ok(Name::Listed(Entry { mmproj: Some(tower), .. })) = self.model.to_string_lossy().parse()
            && options.vision
            && options.mmproj.is_none()
        {
            options.mmproj = Some(store()?.pull(&tower.parse()?, &Hub::from_environment(), report)?);
        }
        Ok(varve_engine::choose_tower(model, &options)?)
    }

    pub fn open(&self) -> Result<Gguf> {
        Ok(Gguf::open(self.path()?)?)
    }

    pub fn load(&self) -> Result<Model> {
        Ok(Model::load(&self.open()?)?)
    }
}

pub fn store() -> Result<Store> {
    Ok(Store::new(home::folder().context("there is no folder for models; set VARVE_HOME")?.join("models")))
}

/// The GGUF of a named model, fetched with a progress bar if it is absent.
pub fn pull(name: &Name) -> Result<PathBuf> {
    let progress = Progress::of_bytes();
    Ok(store()?
        .pull(name, &Hub::from_environment(), &|task, done, total| progress.show(task, done, total))?)
}

/// Starts the engine, with a progress bar.
pub fn start_engine(model: Model, options: &Options) -> Result<Engine> {
    let progress = Progress::new();
    Ok(Engine::start(model, options, &|Loading { task, done, total }| progress.show(task, done, total))?)
}

/// Makes the context just hold a job of `tokens`, unless the user chose one. A job beyond what the rope reaches
/// is then refused as too long.
pub fn fit_context(options: &mut Options, model: &Model, tokens: usize) {
    let stretched = |factor| (model.trained_context() as f64 * factor) as usize;
    let reach = options.rope_scale.map_or(model.program.context_length, stretched);
    options.max_context.get_or_insert(tokens.min(reach).max(1));
}
