//! Resizes bytes as Pillow does, to the bit. libtorch's kernels keep fewer bits of each weight, and differ by a level or two.

use std::f64::consts::PI;

use image::RgbImage;
use rayon::prelude::*;

use crate::geometry::Size;

/// Weights are integers with this many bits after the point.
const FRACTION_BITS: u32 = 22;

#[derive(Clone, Copy)]
pub struct Kernel {
    radius: f64,
    /// The weight at a distance inside the radius.
    weight: fn(f64) -> f64,
}

pub const BILINEAR: Kernel = Kernel { radius: 1.0, weight: |x| 1.0 - x };
pub const BICUBIC: Kernel = Kernel {
    radius: 2.0,
    weight: |x| if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 },
};
pub const LANCZOS: Kernel = Kernel { radius: 3.0, weight: |x| sinc(x) * sinc(x / 3.0) };

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) }
}

/// The run of input pixels that one output pixel is made of.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

/// Each pass rounds to bytes, so their order shows in the result.
pub fn resize(image: &RgbImage, size: Size, kernel: Kernel) -> RgbImage {
    let (height, width) = (size.height as u32, size.width as u32);
    if u64::from(image.height()) > 100 * u64::from(image.width()) && height < image.height() {
        return across(&down(image, height, kernel), width, kernel);
    }
    down(&across(image, width, kernel), height, kernel)
}

fn across(image: &RgbImage, width: u32, kernel: Kernel) -> RgbImage {
    let (windows, mut resized) = (windows(image.width(), width, kernel), RgbImage::new(width, image.height()));
    let lines = resized.par_chunks_mut(3 * width as usize).zip(image.par_chunks(3 * image.width() as usize));
    lines.for_each(|(line, source)| {
        for (pixel, window) in line.chunks_mut(3).zip(&windows) {
            window.blend(pixel, &source[3 * window.first..], 3);
        }
    });
    resized
}

fn down(image: &RgbImage, height: u32, kernel: Kernel) -> RgbImage {
    let (mut resized, stride) = (RgbImage::new(image.width(), height), 3 * image.width() as usize);
    let lines = resized.par_chunks_mut(stride).zip(windows(image.height(), height, kernel));
    lines.for_each(|(line, window)| window.blend(line, &image.as_raw()[window.first * stride..], stride));
    resized
}

fn windows(from: u32, to: u32, kernel: Kernel) -> Vec<Window> {
    // Pillow holds the source's length in an f32.
    let step = f64::from(from as f32) / f64::from(to);
    let (reach, shrink) = (kernel.radius * step.max(1.0), step.max(1.0).recip());
    let window = |output: u32| {
        let centre = (f64::from(output) + 0.5) * step;
        let inputs = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(from as usize);
        let distances = inputs.clone().map(|input| ((input as f64 - centre + 0.5) * shrink).abs());
        let weights = distances.map(|x| if x < kernel.radius { (kernel.weight)(x) } else { 0.0 });
        let total: f64 = weights.clone().sum();
        let fixed = |weight: f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
        Window { first: inputs.start, weights: weights.map(fixed).collect() }
    };
    (0..to).map(window).collect()
}

impl Window {
    /// Each byte of `target` becomes the weighted sum of the bytes that start at its index and lie `stride` apart.
    fn blend(&self, target: &mut [u8], source: &[u8], stride: usize) {
        for (index, byte) in target.iter_mut().enumerate() {
            let terms = self.weights.iter().zip(source[index..].iter().step_by(stride));
            let sum: i32 = terms.map(|(weight, &input)| weight * i32::from(input)).sum();
            *byte = ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).clamp(0, 255) as u8;
        }
    }
}
