//! The folder of pulled models, and which files may be pulled into it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use varve_engine::Model;
use varve_gguf::Gguf;
use varve_hub::{Hub, Name, Store};

use crate::console::Progress;
use crate::home;

pub fn open() -> Result<Store> {
    let home = home::folder().context("there is no folder for models; set VARVE_HOME")?;
    Ok(Store::new(home.join("models")).with_header_check(check_model_or_auxiliary))
}

/// The names of the models that have been pulled completely, without draft heads and vision encoders.
pub fn pulled_models() -> Vec<PathBuf> {
    let is_model = |path: &PathBuf| Gguf::open(path).is_ok_and(|gguf| !is_auxiliary(&gguf));
    let stored = open().map(|store| store.list()).unwrap_or_default().into_iter();
    let models = stored.filter(|stored| stored.path.as_ref().is_some_and(is_model));
    // What was imported from a folder has no name on the hub.
    models.filter(|it| it.entry.name.parse::<Name>().is_ok()).map(|it| it.entry.name.into()).collect()
}

/// Whether the header is that of a model that varve can run, on a large enough PC.
pub fn check_model(header: &Gguf) -> Result<(), String> {
    Model::load(header).map(drop).map_err(|error| error.to_string())
}

/// Also passes a vision encoder or a draft head, whose tensors can be checked only together with their model.
fn check_model_or_auxiliary(header: &Gguf) -> Result<(), String> {
    if is_vision_encoder(header) {
        return Ok(());
    }
    match Model::load(header) {
        Err(error) if !is_draft_head(header) || matches!(error, varve_model::Error::Architecture(_)) => {
            Err(error.to_string())
        }
        _ => Ok(()),
    }
}

fn is_auxiliary(header: &Gguf) -> bool {
    is_vision_encoder(header) || is_draft_head(header)
}

fn is_vision_encoder(header: &Gguf) -> bool {
    matches!(header.metadata().get("general.architecture"), Ok("clip"))
}

fn is_draft_head(header: &Gguf) -> bool {
    let names = || header.tensors().iter().map(|tensor| tensor.info.name.as_str());
    let draft_blocks: Vec<_> = names().filter_map(|name| Some(name.split_once("nextn.")?.0)).collect();
    let is_in_draft_block = |name: &str| draft_blocks.iter().any(|block| name.starts_with(block));
    !draft_blocks.is_empty() && names().filter(|name| name.starts_with("blk.")).all(is_in_draft_block)
}

/// The GGUF of a named model, fetched with a progress bar if it is absent.
pub fn pull(name: &Name) -> Result<PathBuf> {
    let progress = Progress::of_bytes();
    Ok(open()?.pull(name, &Hub::from_environment(), &|task, done, total| progress.show(task, done, total))?)
}
