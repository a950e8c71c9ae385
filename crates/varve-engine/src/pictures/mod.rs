//! Pictures in prompts. Each cell of one takes a placeholder token, whose embedding the tower's replaces.

mod encoder;
mod file;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use varve_device::{Picture, Tower};

use crate::error::require;
use crate::{CacheSalt, Result};
pub use encoder::Encoder;
pub use file::{choose_tower, picture_reader, picture_tokens};

/// Sets the words that stand for a picture apart from all tokens.
const PICTURE_BIT: u32 = 1 << 31;

/// A picture in a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedPicture {
    /// The first of its tokens, which are all the tower's placeholder.
    pub start: usize,
    /// What they show.
    pub picture: Arc<Picture>,
}

impl PlacedPicture {
    /// The places of its tokens.
    pub fn span(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.picture.grid().tokens())
    }
}

/// Gives the pictures to the placeholders in `tokens`, in order. A lone placeholder, as a chat template writes it,
/// is repeated for each of its picture's cells.
pub fn place_pictures(
    tokens: &mut Vec<u32>,
    placeholder: u32,
    pictures: &[Arc<Picture>],
) -> Result<Vec<PlacedPicture>> {
    let (mut placed, mut grown) = (Vec::new(), Vec::new());
    for run in tokens.chunk_by(|a, b| a == b) {
        let Some(picture) = pictures.get(placed.len()).filter(|_| run[0] == placeholder) else {
            grown.extend(run);
            continue;
        };
        let (number, cells) = (placed.len() + 1, picture.grid().tokens());
        require(run.len() == 1 || run.len() == cells, || {
            format!(
                "picture {number} takes {cells} tokens, but has {} placeholders; give it as many, or one",
                run.len()
            )
        })?;
        placed.push(PlacedPicture { start: grown.len(), picture: Arc::clone(picture) });
        grown.resize(grown.len() + cells, placeholder);
    }
    require(placed.len() == pictures.len(), || {
        format!("the prompt has no placeholder (token {placeholder}) for picture {}", placed.len() + 1)
    })?;
    *tokens = grown;
    Ok(placed)
}

/// Whether the prefix cache's [`Pictures::identity`] of some tokens covers a part of an image.
pub fn has_picture(identity: &[u32]) -> bool {
    identity.iter().any(|word| word & PICTURE_BIT != 0)
}

/// The pictures of one sequence.
#[derive(Default)]
pub struct Pictures {
    /// In order, each with how far rope positions lag behind token counts before it.
    placed: Vec<(PlacedPicture, usize)>,
    tower_fingerprint: u64,
    /// How many have gone through the tower for this sequence.
    pub encoded: usize,
    /// Embeddings are shared only under one salt, since a quick answer would tell who else has sent a picture.
    pub cache_salt: CacheSalt,
}

impl Pictures {
    pub fn new(pictures: Vec<PlacedPicture>, prompt: &[u32], tower: Option<&Tower>) -> Result<Self> {
        let Some(tower) = tower else {
            require(pictures.is_empty(), || {
                "the model has no vision tower; --vision gives it one".to_owned()
            })?;
            return Ok(Pictures::default());
        };
        let (mut placed, mut end, mut lag) = (Vec::new(), 0, 0);
        for (number, one) in (1..).zip(pictures) {
            require(tower.takes(&one.picture), || {
                format!("picture {number} was not sized for this vision tower")
            })?;
            let tokens = prompt.get(one.span()).filter(|_| one.start >= end);
            require(
                tokens.is_some_and(|tokens| tokens.iter().all(|&token| token == tower.placeholder)),
                || format!("picture {number} does not lie on placeholders of its own"),
            )?;
            let (grid, lag_before) = (one.picture.grid(), lag);
            (end, lag) = (one.span().end, lag + grid.tokens() - grid.rows.max(grid.columns));
            placed.push((one, lag_before));
        }
        Ok(Pictures { placed, tower_fingerprint: tower.fingerprint, ..Pictures::default() })
    }

    /// A token's rope position. A picture's cells share a time and spread over rows and columns, and the text
    /// after it goes on from the longer of those.
    pub fn position(&self, index: usize) -> [u32; 3] {
        let begun = self.placed.partition_point(|(one, _)| one.start <= index);
        let Some((one, lag)) = self.placed[..begun].last() else { return [index as u32; 3] };
        let (first, offset, grid) = (one.start - lag, index - one.start, one.picture.grid());
        let position = match offset.checked_sub(grid.tokens()) {
            Some(past) => [first + grid.rows.max(grid.columns) + past; 3],
            None => [first, first + offset / grid.columns, first + offset % grid.columns],
        };
        position.map(|part| part as u32)
    }

    /// What the conversation cache knows the start of the sequence by: its `tokens`, but with each picture's hash
    /// spelled over its placeholders.
    pub fn identity<'a>(&self, tokens: &'a [u32]) -> Cow<'a, [u32]> {
        let mut words = Cow::Borrowed(tokens);
        let salt = [self.tower_fingerprint as u32, (self.tower_fingerprint >> 32) as u32];
        for (one, _) in self.placed.iter().take_while(|(one, _)| one.start < tokens.len()) {
            let id = one.picture.id();
            let hash = id.as_chunks().0.iter().cycle().zip(salt.iter().cycle());
            for (word, (&bytes, salt)) in
                words.to_mut()[one.start..].iter_mut().zip(hash).take(one.span().len())
            {
                *word = u32::from_le_bytes(bytes) ^ salt | PICTURE_BIT;
            }
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use varve_device::Grid;

    use super::*;

    fn picture(rows: usize, columns: usize) -> Arc<Picture> {
        Arc::new(Picture::new(Grid { rows, columns }, Vec::new()))
    }

    #[test]
    fn a_picture_takes_one_placeholder_or_one_for_each_cell() {
        let place = |mut tokens: Vec<u32>| {
            let placed = place_pictures(&mut tokens, 9, &[picture(1, 3), picture(2, 1)]);
            placed.map(|placed| (placed.iter().map(PlacedPicture::span).collect::<Vec<_>>(), tokens))
        };
        let expected = (vec![2..5, 6..8], vec![1, 1, 9, 9, 9, 2, 9, 9, 3]);
        assert_eq!(place(vec![1, 1, 9, 2, 9, 9, 3]).unwrap(), expected);
        assert!(place(vec![9, 9, 2, 9]).unwrap_err().to_string().contains("picture 1 takes 3 tokens"));
        assert!(place(vec![9, 2]).unwrap_err().to_string().contains("for picture 2"));
    }
}
