//! Which draft head a model runs with.

use std::sync::Arc;

use varve_gguf::Gguf;
use varve_model::Model;

use crate::options::Options;
use crate::{Error, Result};

/// Gives the model the head that the options name, or none if they leave no room for drafts.
pub fn choose_draft_head(model: &mut Model, options: &Options) -> Result<()> {
    if let Some(path) = &options.model.mtp {
        let loaded = Gguf::open(path).map_err(Into::into).and_then(|gguf| model.load_draft_head(&gguf));
        loaded.map_err(|cause| Error::DraftHead { path: path.clone(), cause: Arc::new(cause) })?;
    }
    if options.plan.window == Some(1) {
        model.remove_draft_head();
    }
    Ok(())
}
