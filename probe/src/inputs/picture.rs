//! Decodes a picture to the bytes that Pillow gives transformers: upright RGB, with any alpha dropped.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::io::Cursor;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use image::codecs::pnm::PnmDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};

use super::jpeg;
use crate::checkpoint;
use crate::geometry::Size;

/// Pillow's own limit.
pub const MAX_PIXELS: i64 = 178_956_970;
const MAX_FILE_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub struct Picture {
    /// The file as the user gave it, if there was one.
    file: Option<Rc<[u8]>>,
    pub extension: &'static str,
    /// As stored, before `orientation`.
    pub stored: Rc<RgbImage>,
    pub orientation: Orientation,
}

impl Picture {
    pub fn open(path: &Path) -> Result<Self> {
        Self::decode(checkpoint::map(path)?).with_context(|| format!("cannot use the picture {}", path.display()))
    }

    pub fn decode(file: &[u8]) -> Result<Self> {
        ensure!(file.len() <= MAX_FILE_BYTES, "it is larger than the limit of {} GB", MAX_FILE_BYTES >> 30);
        let format =
            image::guess_format(file).ok().filter(|format| *format == ImageFormat::Jpeg || format.reading_enabled());
        let format = format.context("it is not a PNG, JPEG, WebP, GIF, PPM, BMP or TIFF file; convert it to one")?;
        let (stored, orientation) =
            if format == ImageFormat::Jpeg { jpeg::decode(file)? } else { decode_other(file, format)? };
        let extension = if format == ImageFormat::Pnm { "ppm" } else { format.extensions_str()[0] };
        Ok(Self { file: Some(file.into()), extension, stored: Rc::new(stored), orientation })
    }

    pub fn solid(colour: [u8; 3], size: Size) -> Self {
        Self::from_pixels(RgbImage::from_pixel(size.width as u32, size.height as u32, Rgb(colour)))
    }

    /// Another picture of the same size.
    pub fn negative(&self) -> Self {
        let mut pixels = RgbImage::clone(&self.stored);
        image::imageops::invert(&mut pixels);
        Self { orientation: self.orientation, ..Self::from_pixels(pixels) }
    }

    pub fn from_pixels(pixels: RgbImage) -> Self {
        Self { file: None, extension: "png", stored: Rc::new(pixels), orientation: Orientation::NoTransforms }
    }

    /// What a dump keeps: the user's own file, so that its EXIF survives, or else a PNG.
    pub fn file(&self) -> Result<Rc<[u8]>> {
        self.file.clone().map(Ok).unwrap_or_else(|| {
            let mut file = Vec::new();
            self.stored.write_to(&mut Cursor::new(&mut file), ImageFormat::Png)?;
            Ok(file.into())
        })
    }

    /// The upright size.
    pub fn size(&self) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let stored = Size::new(self.stored.height().into(), self.stored.width().into());
        let on_its_side = matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        if on_its_side { stored.transposed() } else { stored }
    }

    pub(super) fn upright(&self) -> Cow<'_, RgbImage> {
        if self.orientation == Orientation::NoTransforms {
            return Cow::Borrowed(&self.stored);
        }
        let mut upright = DynamicImage::ImageRgb8(RgbImage::clone(&self.stored));
        upright.apply_orientation(self.orientation);
        Cow::Owned(upright.into_rgb8())
    }
}

impl Hash for Picture {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.stored.dimensions(), self.stored.as_raw(), self.orientation).hash(state);
    }
}

pub(super) fn check_size(height: u32, width: u32) -> Result<()> {
    let pixels = u64::from(height) * u64::from(width);
    ensure!((1..=MAX_PIXELS as u64).contains(&pixels), "it is {height}x{width}, and the limit is {MAX_PIXELS} pixels");
    Ok(())
}

fn decode_other(file: &[u8], format: ImageFormat) -> Result<(RgbImage, Orientation)> {
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.no_limits();
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    check_size(height, width)?;
    let orientation = decoder.orientation()?;
    let image = DynamicImage::from_decoder(decoder)?;
    let largest = if format == ImageFormat::Pnm { PnmDecoder::new(file)?.header().maximal_sample() } else { 255 };
    Ok((if matches!(largest, 1 | 255) { to_bytes(image) } else { rescale(image, largest.into()) }, orientation))
}

/// For a PPM whose samples end at `largest`. The decoder has stretched them to its own range, with other rounding than
/// Pillow's, so that is undone first.
fn rescale(image: DynamicImage, largest: f64) -> RgbImage {
    let range = if matches!(image, DynamicImage::ImageLuma16(_)) { 65_535.0 } else { 255.0 };
    narrow(image, |value| {
        let sample = (f64::from(value) * largest / 65_535.0).round();
        (sample / largest * range).round_ties_even().min(255.0) as u8
    })
}

/// Pillow clips 16-bit grey to 255, and keeps the high byte of 16-bit colour.
fn to_bytes(image: DynamicImage) -> RgbImage {
    match image {
        DynamicImage::ImageLuma16(_) => narrow(image, |value| value.min(255) as u8),
        DynamicImage::ImageLumaA16(_) | DynamicImage::ImageRgb16(_) | DynamicImage::ImageRgba16(_) => {
            narrow(image, |value| (value >> 8) as u8)
        }
        _ => image.into_rgb8(),
    }
}

fn narrow(image: DynamicImage, to_byte: impl Fn(u16) -> u8) -> RgbImage {
    let wide = image.into_rgb16();
    RgbImage::from_fn(wide.width(), wide.height(), |x, y| Rgb(wide.get_pixel(x, y).0.map(&to_byte)))
}
