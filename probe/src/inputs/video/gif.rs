//! Plays a GIF as Pillow does: on an opaque canvas, where a cleared or transparent pixel shows its palette colour.

use anyhow::{Context, Result};
use gif::{DecodeOptions, Decoder, DisposalMethod, Frame, MemoryLimit};
use image::{Rgb, RgbImage};

use super::Source;
use crate::inputs::picture::check_size;
use crate::inputs::{MAX_PIXELS, Picture};

/// How long viewers show a frame that states no delay.
const DEFAULT_MILLISECONDS: u64 = 100;

pub struct Gif {
    decoder: Decoder<&'static [u8]>,
    fps: f64,
    /// The millisecond at which each frame gives way.
    ends: Vec<u64>,
    drawn: usize,
    canvas: RgbImage,
    /// What the next frame is drawn on, unless that is the canvas.
    next_canvas: Option<RgbImage>,
    /// A frame that names no method keeps the last one.
    disposal: DisposalMethod,
}

impl Gif {
    pub fn open(file: &'static [u8], fps: f64) -> Result<Self> {
        let mut options = DecodeOptions::new();
        options.set_memory_limit(MemoryLimit::Bytes((MAX_PIXELS as u64).try_into()?));
        let decoder = options.clone().read_info(file)?;
        let (width, height) = (decoder.width().into(), decoder.height().into());
        check_size(height, width)?;

        options.skip_frame_decoding(true);
        let (mut headers, mut ends) = (options.read_info(file)?, Vec::new());
        while let Some(frame) = headers.read_next_frame()? {
            let shown = if frame.delay == 0 { DEFAULT_MILLISECONDS } else { 10 * u64::from(frame.delay) };
            ends.push(ends.last().unwrap_or(&0) + shown);
        }
        let canvas = RgbImage::new(width, height);
        Ok(Self { decoder, fps, ends, drawn: 0, canvas, next_canvas: None, disposal: DisposalMethod::Keep })
    }

    fn draw_next(&mut self) -> Result<()> {
        let frame = self.decoder.read_next_frame()?.context("it is cut short")?.clone();
        let palette = frame.palette.as_deref().or(self.decoder.global_palette()).unwrap_or_default();
        let colour = |index: u8| Rgb(palette.as_chunks().0.get(usize::from(index)).copied().unwrap_or_default());
        if self.drawn == 0 {
            self.canvas.pixels_mut().for_each(|pixel| *pixel = colour(frame.transparent.unwrap_or(0)));
        }
        if let Some(canvas) = self.next_canvas.take() {
            self.canvas = canvas;
        }
        if frame.dispose != DisposalMethod::Any {
            self.disposal = frame.dispose;
        }
        self.next_canvas = match self.disposal {
            DisposalMethod::Background => {
                let mut cleared = self.canvas.clone();
                let background = colour(frame.transparent.unwrap_or(self.decoder.bg_color().unwrap_or(0) as u8));
                paint(&mut cleared, &frame, |_| Some(background));
                Some(cleared)
            }
            DisposalMethod::Previous if self.drawn > 0 || frame.transparent.is_some() => Some(self.canvas.clone()),
            _ => None,
        };
        paint(&mut self.canvas, &frame, |index| (Some(index) != frame.transparent).then(|| colour(index)));
        self.drawn += 1;
        Ok(())
    }
}

fn paint(canvas: &mut RgbImage, frame: &Frame, colour: impl Fn(u8) -> Option<Rgb<u8>>) {
    for (y, line) in (u32::from(frame.top)..).zip(frame.buffer.chunks(usize::from(frame.width).max(1))) {
        for (x, &index) in (u32::from(frame.left)..).zip(line) {
            if let Some((pixel, colour)) = canvas.get_pixel_mut_checked(x, y).zip(colour(index)) {
                *pixel = colour;
            }
        }
    }
}

impl Source for Gif {
    fn count(&self) -> u64 {
        self.ends.last().map_or(0, |&end| (end as f64 * self.fps / 1000.0).ceil() as u64)
    }

    fn frame(&mut self, sample: u64) -> Result<Picture> {
        let time = sample as f64 * 1000.0 / self.fps;
        let on_show = self.ends.partition_point(|&end| end as f64 <= time).min(self.ends.len() - 1);
        while self.drawn <= on_show {
            self.draw_next()?;
        }
        Ok(Picture::from_pixels(self.canvas.clone()))
    }
}
