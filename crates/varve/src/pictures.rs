//! The pictures that a verb takes from files.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use varve_engine::{Model, Options, Picture, PlacedPicture};

use crate::loading::ModelArg;

#[derive(clap::Args)]
pub struct PictureArgs {
    /// A PNG, JPEG, WebP or GIF picture; may be given several times, and implies --vision
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
}

impl PictureArgs {
    /// Gives the model its vision tower, if it needs one, and reads the pictures for that.
    pub fn read(&self, name: &ModelArg, model: &mut Model, options: &mut Options) -> Result<Pictures> {
        options.vision |= !self.image.is_empty();
        name.load_tower(model, options)?;
        let Some(tower) = &model.program.tower else { return Ok(Pictures::default()) };
        let reader = varve_engine::picture_reader(tower);
        let read = |path: &PathBuf| {
            let picture =
                fs::read(path).map_err(anyhow::Error::from).and_then(|file| Ok(reader.read(&file)?));
            picture.with_context(|| format!("--image {}", path.display()))
        };
        Ok(Pictures {
            all: self.image.iter().map(read).collect::<Result<_>>()?,
            placeholder: tower.placeholder,
        })
    }
}

#[derive(Default)]
pub struct Pictures {
    all: Vec<Arc<Picture>>,
    placeholder: u32,
}

impl Pictures {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Gives them to the first placeholders in `tokens`, which grow to a token for each cell.
    pub fn place(&self, tokens: &mut Vec<u32>) -> Result<Vec<PlacedPicture>> {
        Ok(varve_engine::place_pictures(tokens, self.placeholder, &self.all)?)
    }
}
