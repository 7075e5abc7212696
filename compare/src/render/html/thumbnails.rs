//! Small upright copies of the pictures. The files may be huge, in a form that no browser shows, or carry a location.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageReader, Limits};
use rayon::prelude::*;

/// The pixels of all the pictures on one page. Even noise then takes less than 1 MB.
const PIXELS: usize = 900_000;
const LONGEST_EDGE: usize = 640;
/// A later picture's errors are drawn on a blank.
const MOST_PICTURES: usize = 48;
const QUALITY: u8 = 75;

/// A data URL for each picture that can be read. The page's size is shared by `reports` in all.
pub(super) fn of(pictures: &[PathBuf], reports: usize) -> Vec<Option<String>> {
    let pictures = &pictures[..pictures.len().min(MOST_PICTURES)];
    let edge = (PIXELS / reports / pictures.len().max(1)).isqrt().min(LONGEST_EDGE);
    pictures.par_iter().map(|path| thumbnail(path, edge as u32)).collect()
}

fn thumbnail(path: &Path, edge: u32) -> Option<String> {
    // A link in somebody else's dump must not put one of the user's own pictures on the page.
    path.symlink_metadata().ok().filter(|file| file.is_file())?;
    let mut decoder = ImageReader::open(path).ok()?.with_guessed_format().ok()?.into_decoder().ok()?;
    Limits::default().reserve(decoder.total_bytes()).ok()?;
    let orientation = decoder.orientation().ok()?;
    let mut picture = DynamicImage::from_decoder(decoder).ok()?;
    if picture.width().max(picture.height()) > edge {
        picture = picture.thumbnail(edge, edge);
    }
    picture.apply_orientation(orientation);
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, QUALITY).encode_image(&picture.into_rgb8()).ok()?;
    Some(format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(jpeg)))
}
