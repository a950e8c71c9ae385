//! From a file's bytes to upright RGB pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use crate::{Error, MAX_ASPECT, MAX_PIXELS, Result};

const START_OF_SCAN: u8 = 0xDA;
const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Error::Damaged(error.to_string())
    }
}

/// A file whose header has been read and accepted. No memory is taken for its pixels yet.
pub struct EncodedImage<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
}

impl<'a> EncodedImage<'a> {
    /// The content decides the format: clients often state the wrong media type.
    pub fn new(file: &'a [u8]) -> Result<Self> {
        let format =
            image::guess_format(file).ok().filter(ImageFormat::reading_enabled).ok_or(Error::Format)?;
        let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
        match decoder.dimensions() {
            (0, _) | (_, 0) => return Err(Error::Damaged("it has no pixels".to_owned())),
            (width, height) if u64::from(width) * u64::from(height) > MAX_PIXELS => {
                return Err(Error::TooLarge(width, height));
            }
            (width, height) if width.max(height) > MAX_ASPECT * width.min(height) => {
                return Err(Error::TooNarrow(width, height));
            }
            _ => {}
        }
        if format == ImageFormat::Jpeg && is_cut_short(file) {
            return Err(Error::Damaged("the file is cut short".to_owned()));
        }
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok(EncodedImage { decoder: Box::new(decoder), orientation })
    }

    /// Width and height, once it is upright.
    pub fn size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.decoder.dimensions();
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height as usize, width as usize],
            _ => [width as usize, height as usize],
        }
    }

    /// Decodes the pixels, and composites any transparency on white. `check` is called between the passes, and cancels
    /// the work by returning an error.
    pub fn into_rgb(self, check: &dyn Fn() -> Result<()>) -> Result<Vec<u8>> {
        let mut image = DynamicImage::from_decoder(self.decoder)?;
        check()?;
        image.apply_orientation(self.orientation);
        check()?;
        if !image.color().has_alpha() {
            return Ok(image.into_rgb8().into_raw());
        }
        let on_white = |&[red, green, blue, alpha]: &[u8; 4]| {
            [red, green, blue]
                .map(|value| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8)
        };
        Ok(image.into_rgba8().as_chunks().0.iter().flat_map(on_white).collect())
    }
}

/// Whether a JPEG lacks its end marker. The decoder would silently fill in the missing part. The segments before the
/// first scan are skipped, since they may hold a whole thumbnail with an end marker of its own.
fn is_cut_short(jpeg: &[u8]) -> bool {
    let mut rest = &jpeg[2..];
    while let &[0xFF, marker, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        let length = if marker == 0xFF { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == END_OF_IMAGE)
}
