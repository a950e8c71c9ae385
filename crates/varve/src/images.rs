//! The images that a verb takes from files.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use varve_engine::{Image, Model, Options, PlacedImage};

use crate::model_arg::ModelArg;

#[derive(clap::Args)]
pub struct ImageArgs {
    /// A PNG, JPEG, WebP or GIF image; may be given several times, and implies --vision
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
}

impl ImageArgs {
    /// Gives the model its vision encoder, if it needs one, and reads the images for that.
    pub fn read(&self, name: &ModelArg, model: &mut Model, options: &mut Options) -> Result<Images> {
        options.model.vision |= !self.image.is_empty();
        name.load_vision_encoder(model, options)?;
        let Some(vision_encoder) = &model.program.vision_encoder else { return Ok(Images::default()) };
        let reader = varve_engine::image_reader(vision_encoder);
        let read = |path: &PathBuf| {
            let image = fs::read(path).map_err(anyhow::Error::from).and_then(|file| Ok(reader.read(&file)?));
            image.with_context(|| format!("--image {}", path.display()))
        };
        Ok(Images {
            all: self.image.iter().map(read).collect::<Result<_>>()?,
            placeholder: vision_encoder.placeholder,
        })
    }
}

#[derive(Default)]
pub struct Images {
    all: Vec<Arc<Image>>,
    placeholder: u32,
}

impl Images {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Gives them to the first placeholders in `tokens`, which grow to a token for each cell.
    pub fn place(&self, tokens: &mut Vec<u32>) -> Result<Vec<PlacedImage>> {
        Ok(varve_engine::place_images(tokens, self.placeholder, &self.all)?)
    }
}
