//! Which draft head a model runs with.

use std::sync::Arc;

use varve_gguf::Gguf;
use varve_model::Model;
use varve_plan::Options;

use crate::{Error, Result};

/// What Strata's setup makes of a draft layer.
const STRATA_FILES: [&str; 3] = ["dense.bin", "experts.bin", "mtp-q2_0.gguf"];
/// What to tell a user whose `--mtp` names that.
pub const STRATA_HEAD_ADVICE: &str = "varve cannot read Strata's packed draft layer, and goes on without it; give \
    `--mtp flash-next-mtp`, or another MTP GGUF (mtp-*.gguf)";

/// Gives the model the head that the options name, or none if they leave no room for drafts.
pub fn choose_draft_head(model: &mut Model, options: &Options) -> Result<()> {
    if let Some(path) = &options.mtp {
        if STRATA_FILES.iter().any(|name| path.join(name).exists() || path.ends_with(name)) {
            tracing::warn!("--mtp {}: {STRATA_HEAD_ADVICE}", path.display());
        } else {
            let loaded = Gguf::open(path).map_err(Into::into).and_then(|gguf| model.load_draft_head(&gguf));
            loaded.map_err(|cause| Error::DraftHead { path: path.clone(), cause: Arc::new(cause) })?;
        }
    }
    if options.window == Some(1) {
        model.remove_draft_head();
    }
    Ok(())
}
