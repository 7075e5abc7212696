//! Resizes and normalises crops with the kernels and the order of operations of the model's own processor.

use anyhow::Result;
use image::RgbImage;
use tch::{Kind, Tensor};

use super::{Layout, Picture, llama_cpp, pillow};
use crate::checkpoint::Config;
use crate::geometry::Size;
use crate::tensors::{table, to_host};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Statistics {
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

pub const HALF_STATISTICS: Statistics = Statistics { mean: [0.5; 3], std: [0.5; 3] };
pub const CLIP_STATISTICS: Statistics =
    Statistics { mean: [0.481_454_66, 0.457_827_5, 0.408_210_73], std: [0.268_629_54, 0.261_302_6, 0.275_777_1] };

/// Each rounds differently, both as it resizes and as it normalises.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Library {
    Torchvision,
    Pillow,
    /// It has filters of its own, and makes every crop straight from the picture.
    LlamaCpp,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PixelSpec {
    pub library: Library,
    pub filter: Filter,
    /// Pillow's convention. Without it, as in OpenCV, a filter keeps its width when it shrinks a picture.
    pub antialias: bool,
    /// Whether the picture keeps its proportions, between black bars. No processor here does that.
    pub letterbox: bool,
    pub statistics: Statistics,
    /// The byte value that stands for 1.
    pub full_scale: f32,
}

impl PixelSpec {
    pub fn read(settings: &Config, filter: Filter, statistics: Statistics) -> Result<Self> {
        settings.check("do_resize", settings.or("do_resize", true)?, "only true is supported")?;
        let filter = match settings.get::<i64>("resample")? {
            None => filter,
            Some(0) => Filter::Nearest,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(_) => return Err(settings.invalid("resample", "supported are 0 to 3")),
        };
        let per_channel = |key, default| settings.or(key, default).or_else(|_| settings.need(key).map(|one| [one; 3]));
        let statistics = match settings.or("do_normalize", true)? {
            true => Statistics {
                mean: per_channel("image_mean", statistics.mean)?,
                std: per_channel("image_std", statistics.std)?,
            },
            false => Statistics { mean: [0.0; 3], std: [1.0; 3] },
        };
        let scale =
            if settings.or("do_rescale", true)? { settings.or("rescale_factor", 1.0 / 255.0)? } else { 1.0_f64 };
        Self {
            library: Library::Torchvision,
            filter,
            antialias: true,
            letterbox: false,
            statistics,
            full_scale: scale.recip() as f32,
        }
        .checked(settings, "image_std")
    }

    /// OpenBMB's own processor.
    pub fn read_for_pillow(settings: &Config) -> Result<Self> {
        let Statistics { mean, std } = HALF_STATISTICS;
        let statistics = Statistics { mean: settings.or("norm_mean", mean)?, std: settings.or("norm_std", std)? };
        Self {
            library: Library::Pillow,
            filter: Filter::Bicubic,
            antialias: true,
            letterbox: false,
            statistics,
            full_scale: 255.0,
        }
        .checked(settings, "norm_std")
    }

    fn checked(self, settings: &Config, std_key: &str) -> Result<Self> {
        settings.check("rescale_factor", self.full_scale.is_normal(), "the pixels would not be finite")?;
        settings.check(std_key, self.statistics.std.iter().all(|std| std.is_normal()), "it must not be 0")?;
        Ok(self)
    }

    /// The picture's crops in the layout's order, each as 3 x height x width.
    pub fn crops(&self, picture: &Picture, layout: &Layout) -> Vec<Tensor> {
        let original = to_tensor(&picture.upright());
        let via = layout.via.iter().filter(|_| self.library != Library::LlamaCpp);
        let source = via.fold(original.shallow_clone(), |bytes, &size| self.resize(&bytes, size));
        let whole = |size, is_canvas: bool| {
            let resize = |bytes: &Tensor, size| match self.library {
                Library::LlamaCpp if is_canvas => llama_cpp::bicubic(bytes, size),
                Library::LlamaCpp => llama_cpp::bilinear(bytes, size),
                _ => self.resize(bytes, size),
            };
            // Beside slices, the overview is squeezed even then.
            match self.letterbox && (is_canvas || layout.slicing.is_none()) {
                true => centred(&resize(&original, fitted(&original, size)), size),
                false => resize(&source, size),
            }
        };
        let canvas = layout.slicing.map(|slicing| whole(slicing.cell.times(slicing.grid), true));
        let cut = |(cell, size): (Option<(i64, i64)>, Size)| match cell.zip(canvas.as_ref()) {
            Some(((row, column), canvas)) => {
                canvas.narrow(1, row * size.height, size.height).narrow(2, column * size.width, size.width)
            }
            None => whole(size, false),
        };
        layout.crops().into_iter().map(|crop| self.normalise(&cut(crop))).collect()
    }

    /// How far one grey level moves a pixel.
    pub fn grey_level(&self) -> f64 {
        f64::from(self.full_scale * self.statistics.std.into_iter().fold(f32::MAX, f32::min)).recip()
    }

    fn resize(&self, bytes: &Tensor, size: Size) -> Tensor {
        let kernel = match (self.library, self.antialias, self.filter) {
            (Library::Pillow, true, Filter::Bilinear) => pillow::BILINEAR,
            (Library::Pillow, true, Filter::Bicubic) => pillow::BICUBIC,
            (Library::Pillow, true, Filter::Lanczos) => pillow::LANCZOS,
            _ => return self.resize_in_libtorch(bytes, size),
        };
        to_tensor(&pillow::resize(&to_image(bytes), size, kernel))
    }

    fn resize_in_libtorch(&self, bytes: &Tensor, size: Size) -> Tensor {
        let (batch, size) = (bytes.unsqueeze(0), [size.height, size.width]);
        let resized = match (self.filter, self.antialias) {
            _ if bytes.size()[1..] == size => batch,
            (Filter::Nearest, true) => batch.internal_upsample_nearest_exact2d(size, None, None),
            (Filter::Nearest, false) => batch.upsample_nearest2d(size, None, None),
            (Filter::Bilinear, true) => batch.internal_upsample_bilinear2d_aa(size, false, None, None),
            (Filter::Bilinear, false) => batch.upsample_bilinear2d(size, false, None, None),
            (Filter::Bicubic, true) => batch.internal_upsample_bicubic2d_aa(size, false, None, None),
            (Filter::Bicubic, false) => batch.upsample_bicubic2d(size, false, None, None),
            (Filter::Lanczos, _) => batch.internal_upsample_lanczos2d_aa(size, false, None, None),
        };
        resized.squeeze_dim(0)
    }

    fn normalise(&self, bytes: &Tensor) -> Tensor {
        let (values, scale) = match self.library {
            Library::Torchvision => (bytes.to_kind(Kind::Float), self.full_scale),
            Library::Pillow | Library::LlamaCpp => (bytes.to_kind(Kind::Float) / f64::from(self.full_scale), 1.0),
        };
        let scaled = |channels: [f32; 3]| table(&channels.map(|value| value * scale), bytes).view([3, 1, 1]);
        (values - scaled(self.statistics.mean)) / scaled(self.statistics.std)
    }
}

/// The largest size within `frame` that has the proportions of `bytes`.
fn fitted(bytes: &Tensor, frame: Size) -> Size {
    let (height, width) = (bytes.size()[1] as f32, bytes.size()[2] as f32);
    let scale = (frame.height as f32 / height).min(frame.width as f32 / width);
    let edge = |length: f32, most: i64| ((length * scale).ceil() as i64).min(most);
    Size::new(edge(height, frame.height), edge(width, frame.width))
}

fn centred(bytes: &Tensor, frame: Size) -> Tensor {
    let (down, across) = (frame.height - bytes.size()[1], frame.width - bytes.size()[2]);
    bytes.constant_pad_nd([across / 2, across - across / 2, down / 2, down - down / 2])
}

/// 3 x height x width.
fn to_tensor(image: &RgbImage) -> Tensor {
    Tensor::from_slice(image.as_raw()).view([image.height().into(), image.width().into(), 3]).permute([2, 0, 1])
}

fn to_image(bytes: &Tensor) -> RgbImage {
    let (height, width) = (bytes.size()[1] as u32, bytes.size()[2] as u32);
    RgbImage::from_raw(width, height, to_host(&bytes.permute([1, 2, 0]))).expect("three bytes for each pixel")
}
