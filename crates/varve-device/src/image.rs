//! An image as a vision encoder takes it.

use std::fmt;

use sha2::{Digest, Sha256};

/// The size of an image in cells. A cell is 2 × 2 patches of the vision encoder, and becomes one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Cells from top to bottom.
    pub rows: usize,
    /// Cells from left to right.
    pub columns: usize,
}

impl Grid {
    /// Cells in all.
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }
}

/// RGB pixels that fill a whole number of cells.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    id: [u8; 32],
    grid: Grid,
    rgb: Vec<u8>,
}

impl Image {
    /// `rgb` has three bytes for each pixel, row after row.
    pub fn new(grid: Grid, rgb: Vec<u8>) -> Self {
        let id =
            Sha256::new().chain_update((grid.columns as u64).to_le_bytes()).chain_update(&rgb).finalize();
        Image { id: id.into(), grid, rgb }
    }

    /// A SHA-256 of its width and pixels.
    pub fn id(&self) -> [u8; 32] {
        self.id
    }

    /// Its size.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// Its pixels.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Image({:?}, {:02x?})", self.grid, &self.id[..4])
    }
}
