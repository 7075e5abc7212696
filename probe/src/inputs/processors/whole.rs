//! Qwen: the whole picture as one crop, near its own size.

use anyhow::{Result, ensure};

use super::Processor;
use crate::checkpoint::Config;
use crate::geometry::{Size, nearest_multiple};
use crate::inputs::{Layout, MAX_PIXELS, Tokenizer};

const MAX_RATIO: f64 = 200.0;

pub struct Whole {
    min_area: i64,
    max_area: i64,
    unit: i64,
    pad: String,
    markers: [String; 2],
}

impl Whole {
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64) -> Result<Self> {
        // Despite their names, these two "edges" are areas.
        let area = |key, edge, default| settings.or(key, settings.section("size").or(edge, default)?);
        let min_area = area("min_pixels", "shortest_edge", 56 * 56)?;
        let max_area = area("max_pixels", "longest_edge", 28 * 28 * 1280)?;
        settings.check("size", (1..=max_area.min(MAX_PIXELS)).contains(&min_area), "its two areas are not a range")?;
        Ok(Self {
            min_area,
            max_area,
            unit,
            pad: tokenizer.special_or("image_token", "<|image_pad|>"),
            markers: ["start", "end"]
                .map(|side| tokenizer.special_or(&format!("vision_{side}_token"), &format!("<|vision_{side}|>"))),
        })
    }
}

impl Processor for Whole {
    fn layout(&self, picture: Size, _: bool) -> Result<Layout> {
        ensure!(
            picture.ratio().max(picture.transposed().ratio()) <= MAX_RATIO,
            "a picture is {}x{}, and this model takes none with one edge over {MAX_RATIO} times the other",
            picture.height,
            picture.width
        );
        let (area, unit) = (picture.area() as f64, self.unit as f64);
        let rounded = picture.map(|edge| nearest_multiple(edge as f64, self.unit));
        Ok(Layout::whole(if rounded.area() > self.max_area {
            let excess = (area / self.max_area as f64).sqrt();
            picture.map(|edge| ((edge as f64 / excess / unit).floor() as i64).max(1) * self.unit)
        } else if rounded.area() < self.min_area {
            let shortfall = (self.min_area as f64 / area).sqrt();
            picture.map(|edge| (edge as f64 * shortfall / unit).ceil() as i64 * self.unit)
        } else {
            rounded
        }))
    }

    fn unit(&self) -> i64 {
        self.unit
    }

    fn pad(&self) -> &str {
        &self.pad
    }

    fn expand(&self, _: usize, layout: &Layout) -> String {
        self.pads(layout.overview)
    }

    fn placeholder(&self) -> String {
        self.markers.join(&self.pad)
    }
}
