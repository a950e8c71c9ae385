//! From the pictures that a request names to those in its prompt.

mod urls;

use varve_engine::{PictureReader, PlacedPicture, picture_reader, place_pictures};
use varve_text::{Attachment, Conversation, Prompt, Role};

use crate::Config;
use crate::error::{ApiError, ApiResult};
use crate::served::Served;
use urls::Fetcher;

const NO_TOWER: &str = "this model reads no pictures; start the server with --vision, or with --mmproj FILE";
const LEFT_OUT: &str = "[image left out: this model reads only text]";

/// What a model with a vision tower needs for its pictures.
pub struct Sight {
    reader: PictureReader,
    placeholder: u32,
}

impl Sight {
    pub fn of(model: &varve_engine::Model) -> Option<Self> {
        let tower = model.program.tower.as_ref()?;
        Some(Sight { reader: picture_reader(tower), placeholder: tower.placeholder })
    }
}

/// For a model without a tower: refuses a user's picture, and tells the model of those in results.
pub fn leave_out(conversation: &mut Conversation) -> ApiResult<()> {
    for message in &mut conversation.messages {
        if let Some(picture) = message.pictures.first().filter(|_| message.role != Role::Tool) {
            return Err(ApiError::invalid(&picture.origin, NO_TOWER));
        }
        let mut cuts = vec![0];
        cuts.extend(message.pictures.drain(..).map(|picture| picture.at).chain([message.text.len()]));
        message.text =
            cuts.windows(2).map(|cut| &message.text[cut[0]..cut[1]]).collect::<Vec<_>>().join(LEFT_OUT);
    }
    Ok(())
}

/// The files of a prompt's pictures. Only their headers have been read.
#[derive(Default)]
pub struct Files {
    /// Each with where it stood in the request.
    files: Vec<(String, Vec<u8>)>,
    /// What the prompt will grow by.
    pub further_tokens: usize,
}

impl Files {
    pub fn fetch(prompt: &Prompt, served: &Served, config: &Config) -> ApiResult<Self> {
        let (mut all, mut fetcher) = (Files::default(), Fetcher::new(&config.picture_hosts));
        let Some(sight) = &served.sight else { return Ok(all) };
        for Attachment { url, origin, .. } in &prompt.pictures {
            let file = fetcher.fetch(url).map_err(|problem| ApiError::invalid(origin, problem))?;
            let grid = sight.reader.measure(&file).map_err(|problem| ApiError::invalid(origin, problem))?;
            all.further_tokens += grid.tokens() - 1;
            all.files.push((origin.clone(), file));
        }
        Ok(all)
    }

    /// Decodes the pictures, and makes room for them in the prompt.
    pub fn place(self, prompt: &mut Prompt, served: &Served) -> ApiResult<Vec<PlacedPicture>> {
        let Some(Sight { reader, placeholder }) = &served.sight else { return Ok(Vec::new()) };
        let read = |(origin, file): (String, Vec<u8>)| {
            reader.read(&file).map_err(|problem| ApiError::invalid(&origin, problem))
        };
        let pictures = self.files.into_iter().map(read).collect::<ApiResult<Vec<_>>>()?;
        let placed = place_pictures(&mut prompt.tokens, *placeholder, &pictures).map_err(|_| {
            ApiError::bad_request("the chat template does not write a placeholder for each picture")
        })?;
        for span in placed.iter().map(PlacedPicture::span) {
            let later = prompt.borders.iter_mut().filter(|border| **border > span.start);
            later.for_each(|border| *border += span.len() - 1);
        }
        Ok(placed)
    }
}
