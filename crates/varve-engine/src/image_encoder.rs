//! Runs the vision encoder when a step reaches an image, and keeps the results for later steps and requests.

use varve_image::SizedLru;

use crate::images::Images;
use crate::stage_runner::SharedStage;
use crate::threads::lock;
use crate::{CacheSalt, Result};

const RECENT_BYTES: usize = 256 << 20;

pub struct ImageEncoder {
    /// The first stage.
    stage: SharedStage,
    hidden: usize,
    recent: SizedLru<Vec<f32>, (CacheSalt, [u8; 32])>,
}

impl ImageEncoder {
    pub fn new(stage: SharedStage, hidden: usize) -> Self {
        ImageEncoder { stage, hidden, recent: SizedLru::new(RECENT_BYTES) }
    }

    /// Takes the embeddings of `count` tokens from `first` on off the front of `rows`, and replaces those that
    /// belong to images.
    pub fn overlay(
        &mut self,
        images: &mut Images,
        first: usize,
        count: usize,
        rows: &mut &mut [f32],
    ) -> Result<()> {
        let hidden = self.hidden;
        let last = first + count;
        let embeddings = rows.split_off_mut(..count * hidden).expect("every token has an embedding");
        for (image, _) in &images.placed {
            let shared = image.start.max(first)..image.span().end.min(last);
            if shared.is_empty() {
                continue;
            }
            let key = (images.cache_salt, image.image.id());
            let cells = match self.recent.get(key) {
                Some(cells) => cells,
                None => {
                    let cells = lock(&self.stage).encode(&image.image)?;
                    images.encoded += 1;
                    self.recent.insert(key, size_of_val(&*cells), cells)
                }
            };
            let cells = &cells[(shared.start - image.start) * hidden..][..shared.len() * hidden];
            embeddings[(shared.start - first) * hidden..][..cells.len()].copy_from_slice(cells);
        }
        Ok(())
    }
}
