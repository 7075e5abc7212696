//! JPEG through libjpeg-turbo's code, which is what Pillow runs.

use anyhow::{Context, Result, anyhow, ensure};
use image::RgbImage;
use image::metadata::Orientation;
use mozjpeg::{ColorSpace, Decompress, Marker};

use super::picture::check_size;

const START_OF_SCAN: [u8; 2] = [0xff, 0xda];
const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

pub fn decode(file: &[u8]) -> Result<(RgbImage, Orientation)> {
    // libjpeg reports an error by unwinding.
    std::panic::catch_unwind(|| decode_or_unwind(file)).unwrap_or_else(|error| {
        Err(anyhow!("it is damaged: {}", error.downcast_ref::<String>().map_or("not valid JPEG", String::as_str)))
    })
}

fn decode_or_unwind(file: &[u8]) -> Result<(RgbImage, Orientation)> {
    let header = Decompress::with_markers(&[Marker::APP(1)]).from_mem(file)?;
    let (width, height) = (header.width() as u32, header.height() as u32);
    check_size(height, width)?;
    ensure!(is_whole(file), "it is cut short");
    let exif = header.markers().find_map(|marker| marker.data.strip_prefix(b"Exif\0\0"));
    let orientation = exif.and_then(Orientation::from_exif_chunk).unwrap_or(Orientation::NoTransforms);
    let bytes = if matches!(header.color_space(), ColorSpace::JCS_CMYK | ColorSpace::JCS_YCCK) {
        header
            .to_colorspace(ColorSpace::JCS_CMYK)?
            .read_scanlines::<[u8; 4]>()?
            .into_iter()
            .flat_map(from_inks)
            .collect()
    } else {
        header.rgb()?.read_scanlines::<u8>()?
    };
    Ok((RgbImage::from_raw(width, height, bytes).context("it is cut short")?, orientation))
}

/// libjpeg fills a truncated picture with grey and only warns. Some scan must be followed by the end marker; one
/// inside the header belongs to a thumbnail.
fn is_whole(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    while let [0xff, marker, high, low, ..] = *rest {
        if [0xff, marker] == START_OF_SCAN {
            break;
        }
        let length = if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == END_OF_IMAGE)
}

/// The inks are stored inverted, as Adobe's programs write them.
fn from_inks([cyan, magenta, yellow, black]: [u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|ink| black - ((u32::from(255 - ink) * u32::from(black) + 127) / 255) as u8)
}
