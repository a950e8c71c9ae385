//! Fetches and decodes a request's images, and expands their placeholders in the prompt.

mod urls;

use std::sync::Arc;

use varve_engine::{Image, PlacedImage, image_reader, place_images};
use varve_image::{CacheKey, Reader};
use varve_text::{Attachment, Conversation, Prompt, Role};

use crate::caller::Caller;
use crate::error::{ApiError, ApiResult};
use crate::workers::{RequestLimit, Workers};
use urls::Fetcher;

const MAX_DOWNLOADS: usize = 32;
const MAX_INSPECTIONS: usize = 2;
/// The largest image takes most of a gigabyte to decode.
const MAX_DECODERS: usize = 1;
const NO_VISION_ENCODER: &str =
    "this model reads no images; start the server with --vision, or with --mmproj FILE";
const LEFT_OUT: &str = "[image left out: this model reads only text]";

/// The image preprocessor of a model with a vision encoder, and the threads that run it.
pub struct ImageLoader {
    reader: Arc<Reader>,
    placeholder: u32,
    pub request_limit: RequestLimit,
    downloaders: Workers,
    /// These undo base64, read headers and hash files, so an image that is cached waits for no download or decoder.
    inspectors: Workers,
    decoders: Workers,
}

impl ImageLoader {
    pub fn of(model: &varve_engine::Model) -> Option<Self> {
        let vision_encoder = model.program.vision_encoder.as_ref()?;
        Some(ImageLoader {
            reader: Arc::new(image_reader(vision_encoder)),
            placeholder: vision_encoder.placeholder,
            request_limit: RequestLimit::new("images"),
            downloaders: Workers::new("varve-download", MAX_DOWNLOADS),
            inspectors: Workers::new("varve-inspect", MAX_INSPECTIONS),
            decoders: Workers::new("varve-decode", MAX_DECODERS),
        })
    }
}

/// For a model without a vision encoder: refuses an image from the user, and replaces one in a tool's result by a note.
pub fn leave_out(conversation: &mut Conversation) -> ApiResult<()> {
    for message in &mut conversation.messages {
        if let Some(image) = message.images.first().filter(|_| message.role != Role::Tool) {
            return Err(ApiError::invalid(&image.origin, NO_VISION_ENCODER));
        }
        let mut cuts = vec![0];
        cuts.extend(message.images.drain(..).map(|image| image.at).chain([message.text.len()]));
        message.text =
            cuts.windows(2).map(|cut| &message.text[cut[0]..cut[1]]).collect::<Vec<_>>().join(LEFT_OUT);
    }
    Ok(())
}

/// The files of a prompt's images. Only their headers have been read.
pub struct ImageFiles<'a> {
    image_loader: &'a ImageLoader,
    files: Vec<ImageFile>,
    /// How many tokens the prompt gains when each placeholder is expanded.
    pub extra_tokens: usize,
}

struct ImageFile {
    /// Where it stood in the request.
    origin: String,
    bytes: Vec<u8>,
    key: CacheKey,
    tokens: usize,
}

impl<'a> ImageFiles<'a> {
    /// Downloads only from `hosts`, of which `*` is any.
    pub async fn fetch(
        prompt: &Prompt,
        image_loader: &'a ImageLoader,
        hosts: &[String],
        caller: Caller,
    ) -> ApiResult<Self> {
        let mut fetcher = Fetcher::new(hosts, &image_loader.downloaders);
        let mut files = Vec::new();
        for Attachment { url, origin, .. } in &prompt.images {
            let source = fetcher.fetch(url, origin).await?;
            let origin = origin.clone();
            let reader = Arc::clone(&image_loader.reader);
            let inspect = move |_| {
                let bytes = source.into_bytes().map_err(|problem| ApiError::invalid(&origin, problem))?;
                let grid = reader.measure(&bytes).map_err(|problem| ApiError::invalid(&origin, problem))?;
                Ok(ImageFile {
                    origin,
                    key: CacheKey::new(caller.key_index, &bytes),
                    bytes,
                    tokens: grid.tokens(),
                })
            };
            files.push(image_loader.inspectors.run(inspect).await?);
        }
        Ok(ImageFiles { image_loader, extra_tokens: files.iter().map(|file| file.tokens - 1).sum(), files })
    }

    /// Each image queues for the decoder separately, so a request with many images does not hold up one with few.
    async fn decode(image_loader: &ImageLoader, file: ImageFile) -> ApiResult<Arc<Image>> {
        if let Some(image) = image_loader.reader.cached(file.key) {
            return Ok(image);
        }
        let reader = Arc::clone(&image_loader.reader);
        let decoding = image_loader.decoders.run(move |cancellation| {
            let image = reader.read_cancellable(&file.bytes, file.key, &|| cancellation.is_cancelled());
            image.map_err(|problem| ApiError::invalid(&file.origin, problem))
        });
        decoding.await
    }

    /// Decodes the images, and expands each placeholder in the prompt to its image's number of tokens.
    pub async fn place(self, prompt: &mut Prompt) -> ApiResult<Vec<PlacedImage>> {
        let mut images = Vec::new();
        for file in self.files {
            images.push(Self::decode(self.image_loader, file).await?);
        }
        let placed =
            place_images(&mut prompt.tokens, self.image_loader.placeholder, &images).map_err(|_| {
                ApiError::bad_request("the chat template does not write a placeholder for each image")
            })?;
        for span in placed.iter().map(PlacedImage::span) {
            let later = prompt.turn_starts.iter_mut().filter(|border| **border > span.start);
            later.for_each(|border| *border += span.len() - 1);
        }
        Ok(placed)
    }
}
