//! Decodes image files and resizes them for a vision encoder, as transformers' processor does.

mod decode;
mod resize;
mod sized_lru;
mod sizing;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};
use varve_device::{Grid, Image};

use decode::EncodedImage;
pub use sized_lru::SizedLru;

/// The most pixels in a file. Cameras in phones give up to 50 million by default.
const MAX_PIXELS: u64 = 64 << 20;
/// The most that one side may be of the other, as in transformers.
const MAX_ASPECT: u32 = 200;
const RECENT_BYTES: usize = 128 << 20;

/// The result of reading an image.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a file is no image that can be read. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It does not start like any format that is known.
    #[error("this is no PNG, JPEG, WebP or GIF image")]
    Format,
    /// The decoder gave up.
    #[error("the image is damaged: {0}")]
    Damaged(String),
    /// Its width and height, of which the product is too large.
    #[error("the image has {0} × {1} pixels, but at most {MAX_PIXELS} are read; make it smaller")]
    TooLarge(u32, u32),
    /// Its width and height, which differ too much.
    #[error("the image has {0} × {1} pixels, but a side may be {MAX_ASPECT} times the other at most")]
    TooNarrow(u32, u32),
    /// The caller no longer wants the image.
    #[error("decoding was cancelled")]
    Cancelled,
}

/// What a decoded image is cached under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheKey {
    owner: usize,
    file_hash: [u8; 32],
}

impl CacheKey {
    /// Different owners never share an entry, because a quick answer would tell one that another has sent the same
    /// file.
    pub fn new(owner: usize, file: &[u8]) -> Self {
        CacheKey { owner, file_hash: Sha256::digest(file).into() }
    }
}

/// Turns files into images for one vision encoder.
pub struct Reader {
    cell_side: usize,
    tokens: RangeInclusive<usize>,
    /// Decoded images by the hash of their file, because a client sends all its images again with every turn.
    recent: Mutex<SizedLru<Image, CacheKey>>,
}

impl Reader {
    /// For cells of `cell_side` pixels square, and images of so many `tokens`, which start at 1 or more.
    pub fn new(cell_side: usize, tokens: RangeInclusive<usize>) -> Self {
        Reader { cell_side, tokens, recent: Mutex::new(SizedLru::new(RECENT_BYTES)) }
    }

    /// The size that [`Self::read`] would give, from the file's header alone.
    pub fn measure(&self, file: &[u8]) -> Result<Grid> {
        Ok(self.grid_for(&EncodedImage::new(file)?))
    }

    /// The image in a file, or the first frame of an animation.
    pub fn read(&self, file: &[u8]) -> Result<Arc<Image>> {
        self.read_cancellable(file, CacheKey::new(0, file), &|| false)
    }

    /// The image, if it has been read lately. This never waits for a decoder.
    pub fn cached(&self, key: CacheKey) -> Option<Arc<Image>> {
        self.recent().get(key)
    }

    /// Like [`Self::read`], but asks `is_cancelled` as it goes. A call can take hundreds of megabytes, so the caller
    /// must limit how many run at once.
    pub fn read_cancellable(
        &self,
        file: &[u8],
        key: CacheKey,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Arc<Image>> {
        if let Some(image) = self.cached(key) {
            return Ok(image);
        }
        let check = || if is_cancelled() { Err(Error::Cancelled) } else { Ok(()) };
        let opened = EncodedImage::new(file)?;
        let grid = self.grid_for(&opened);
        let size = opened.size();
        let wanted = [grid.columns, grid.rows].map(|cells| cells * self.cell_side);
        let rgb = opened.into_rgb(&check)?;
        let image = Image::new(grid, resize::bicubic(rgb, size, wanted, &check)?);
        Ok(self.recent().insert(key, image.rgb().len(), image))
    }

    fn recent(&self) -> MutexGuard<'_, SizedLru<Image, CacheKey>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn grid_for(&self, opened: &EncodedImage) -> Grid {
        sizing::grid_for(opened.size(), self.cell_side, &self.tokens)
    }
}
