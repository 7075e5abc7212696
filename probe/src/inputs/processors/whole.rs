//! Qwen: the whole picture as one crop, near its own size. A video's frames go in pairs, each after its time.

use anyhow::{Result, ensure};

use super::{FrameGroup, Processor, VideoProcessor};
use crate::checkpoint::Config;
use crate::geometry::{Size, nearest_multiple};
use crate::inputs::{Layout, MAX_PIXELS, Tokenizer, Video};

const MAX_RATIO: f64 = 200.0;

pub struct Whole {
    min_area: i64,
    max_area: i64,
    unit: i64,
    pad: String,
    markers: [String; 2],
}

pub struct Pairs {
    /// Its areas are those of all frames together.
    whole: Whole,
    /// How many frames one patch spans.
    span: usize,
    max_frame_area: Option<i64>,
}

impl Whole {
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64) -> Result<Self> {
        // Despite their names, these two "edges" are areas.
        let area = |key, edge, default| settings.or(key, settings.section("size").or(edge, default)?);
        let areas =
            [area("min_pixels", "shortest_edge", 56 * 56)?, area("max_pixels", "longest_edge", 28 * 28 * 1280)?];
        Self::new(settings, tokenizer, "image", areas, unit)
    }

    fn new(settings: &Config, tokenizer: &Tokenizer, kind: &str, areas: [i64; 2], unit: i64) -> Result<Self> {
        let [min_area, max_area] = areas;
        settings.check("size", (1..=max_area.min(MAX_PIXELS)).contains(&min_area), "its two areas are not a range")?;
        let token = |role: &str, name: &str| tokenizer.special_or(&format!("{role}_token"), &format!("<|{name}|>"));
        let markers = ["vision_start", "vision_end"].map(|name| token(name, name));
        Ok(Self { min_area, max_area, unit, pad: token(kind, &format!("{kind}_pad")), markers })
    }

    /// The nearest size in whole units at which `frames` such pictures have an area within the bounds.
    fn fit(&self, picture: Size, frames: i64, max_area: i64) -> Result<Layout> {
        ensure!(
            picture.ratio().max(picture.transposed().ratio()) <= MAX_RATIO,
            "a picture is {}x{}, and this model takes none with one edge over {MAX_RATIO} times the other",
            picture.height,
            picture.width
        );
        let (area, unit) = ((frames * picture.area()) as f64, self.unit as f64);
        let rounded = picture.map(|edge| nearest_multiple(edge as f64, self.unit));
        Ok(Layout::whole(if frames * rounded.area() > max_area {
            let excess = (area / max_area as f64).sqrt();
            picture.map(|edge| ((edge as f64 / excess / unit).floor() as i64).max(1) * self.unit)
        } else if frames * rounded.area() < self.min_area {
            let shortfall = (self.min_area as f64 / area).sqrt();
            picture.map(|edge| (edge as f64 * shortfall / unit).ceil() as i64 * self.unit)
        } else {
            rounded
        }))
    }
}

impl Processor for Whole {
    fn layout(&self, picture: Size, _: bool) -> Result<Layout> {
        self.fit(picture, 1, self.max_area)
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

impl Pairs {
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64, span: i64) -> Result<Self> {
        let size = settings.section("size");
        let areas = [size.or("shortest_edge", 128 * 32 * 32)?, size.or("longest_edge", 768 * 32 * 32)?];
        let frame_area = settings.size("max_video_tokens", 768)?.saturating_mul(unit * unit);
        Ok(Self {
            whole: Whole::new(settings, tokenizer, "video", areas, unit)?,
            span: span as usize,
            max_frame_area: settings.or("cap_pixels_per_frame", false)?.then_some(frame_area),
        })
    }
}

impl VideoProcessor for Pairs {
    fn layout(&self, video: &Video, _: bool) -> Result<Layout> {
        let Whole { min_area, max_area, unit, .. } = self.whole;
        let (frame, count) = (video.frames[0].size(), video.frames.len().max(self.span));
        let growth = (unit as f64 / frame.height.min(frame.width) as f64).max(1.0);
        let max_area = self.max_frame_area.map_or(max_area, |cap| {
            cap.min(max_area / count as i64).max((min_area as f64 * 1.05) as i64) * count as i64
        });
        self.whole.fit(
            frame.map(|edge| (edge as f64 * growth) as i64),
            count.next_multiple_of(self.span) as i64,
            max_area,
        )
    }

    fn groups(&self, video: &Video, layout: &Layout) -> Vec<FrameGroup> {
        let (count, pads) = (video.frames.len(), self.whole.markers.join(&self.whole.pads(layout.overview)));
        let group = |first: usize| {
            let frames: Vec<usize> = (first..first + self.span).map(|frame| frame.min(count - 1)).collect();
            let seconds = (video.seconds(first) + video.seconds(frames[self.span - 1])) / 2.0;
            FrameGroup { frames, times: Vec::new(), text: format!("<{seconds:.1} seconds>{pads}") }
        };
        (0..count).step_by(self.span).map(group).collect()
    }

    fn mark(&self) -> &str {
        self.whole.mark()
    }

    fn placeholder(&self) -> String {
        self.whole.placeholder()
    }
}
