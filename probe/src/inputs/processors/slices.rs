//! MiniCPM-V: the text that stands for an overview and its slices, in every generation.

use anyhow::{Result, ensure};

use super::slicer::Slicer;
use super::{FrameGroup, Processor, VideoProcessor};
use crate::checkpoint::Config;
use crate::geometry::Size;
use crate::inputs::{Layout, Slicing, Tokenizer, Video};

/// The most frames that the temporal resampler takes at once.
const LARGEST_GROUP: u64 = 6;

type Markers = [String; 2];

#[derive(Clone)]
pub struct Slices {
    slicer: Slicer,
    mark: String,
    pad: String,
    image_markers: Markers,
    slice_markers: Markers,
    id_markers: Option<Markers>,
    /// A resampler makes this many rows of any crop.
    queries: Option<i64>,
    /// In 2.5 each slice is marked like an overview, and one pair of slice markers is around the grid.
    marks_whole_grid: bool,
}

/// A video as a run of pictures without id tags.
pub struct Frames {
    pictures: Slices,
    /// What comes before the first frame, and between frames.
    opening: String,
    separator: &'static str,
    has_times: bool,
    /// Whether the settings ask for extra pictures made of the frames between the samples.
    stacks_frames: bool,
}

impl Slices {
    /// 4.6 and 4.7, whose tokenizer names the markers.
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64) -> Result<Self> {
        let markers = |name: &str| {
            [("start", ""), ("end", "/")]
                .map(|(side, slash)| tokenizer.special_or(&format!("{name}_{side}_token"), &format!("<{slash}{name}>")))
        };
        let pad = tokenizer.special_or("image_token", "<|image_pad|>");
        Ok(Self {
            slicer: Slicer::read(settings, unit)?,
            mark: pad.clone(),
            pad,
            image_markers: markers("image"),
            slice_markers: markers("slice"),
            id_markers: settings.or("use_image_id", true)?.then(|| markers("image_id")),
            queries: None,
            marks_whole_grid: false,
        })
    }

    /// The resampler generations, whose settings name the markers.
    pub fn read_for_resampler(settings: &Config, patch: i64, queries: i64, marks_whole_grid: bool) -> Result<Self> {
        let markers = |key: &str, name: &str| -> Result<Markers> {
            let open = settings.or(&format!("{key}_start"), format!("<{name}>"))?;
            Ok([open, settings.or(&format!("{key}_end"), format!("</{name}>"))?])
        };
        let (pads, problem) = (settings.or("image_feature_size", 64)?, format!("the resampler has {queries} queries"));
        settings.check("image_feature_size", queries == pads, problem)?;
        let has_ids = settings.or("use_image_id", false)? && !marks_whole_grid;
        Ok(Self {
            slicer: Slicer::read(settings, patch)?,
            mark: "(<image>./</image>)".into(),
            pad: settings.or("unk", "<unk>".into())?,
            image_markers: markers("im", "image")?,
            slice_markers: markers("slice", "slice")?,
            id_markers: has_ids.then(|| markers("im_id", "image_id")).transpose()?,
            queries: Some(queries),
            marks_whole_grid,
        })
    }

    /// Empty if the checkpoint uses none.
    pub fn id_tag(&self, index: usize) -> String {
        self.id_markers.as_ref().map_or_else(String::new, |markers| between(markers, &index.to_string()))
    }

    /// The markers that come just before a crop's pads.
    pub fn openers(&self) -> [&str; 2] {
        [&self.image_markers[0], &self.slice_markers[0]]
    }
}

fn between([open, close]: &Markers, text: &str) -> String {
    format!("{open}{text}{close}")
}

impl Processor for Slices {
    fn layout(&self, picture: Size, slices: bool) -> Result<Layout> {
        Ok(self.slicer.layout(picture, slices))
    }

    fn cell(&self, picture: Size, grid: Size) -> Option<Size> {
        Some(self.slicer.cell(picture, grid))
    }

    fn unit(&self) -> i64 {
        self.slicer.unit
    }

    fn pad(&self) -> &str {
        &self.pad
    }

    fn mark(&self) -> &str {
        &self.mark
    }

    fn outputs(&self, crop: Size) -> Size {
        self.queries.map_or(crop.map(|edge| edge / self.unit()), |queries| Size::new(1, queries))
    }

    fn expand(&self, index: usize, layout: &Layout) -> String {
        let slices = layout.slicing.map(|Slicing { grid, cell }| {
            let lines = |markers| {
                vec![between(markers, &self.pads(cell)).repeat(grid.width as usize); grid.height as usize].join("\n")
            };
            match self.marks_whole_grid {
                true => between(&self.slice_markers, &lines(&self.image_markers)),
                false => lines(&self.slice_markers),
            }
        });
        self.id_tag(index) + &between(&self.image_markers, &self.pads(layout.overview)) + &slices.unwrap_or_default()
    }
}

impl Frames {
    /// 4.6 and 4.7, which have a pad and settings of their own for video.
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64, opening: String) -> Result<Self> {
        let pad = tokenizer.special_or("video_token", "<|video_pad|>");
        let pictures = Slices { mark: pad.clone(), pad, id_markers: None, ..Slices::read(settings, tokenizer, unit)? };
        Ok(Self {
            pictures,
            opening,
            separator: "",
            has_times: false,
            stacks_frames: settings.or("stack_frames", 1)? > 1,
        })
    }

    /// The resampler generations, which never slice a frame.
    pub fn overviews(pictures: &Slices, has_times: bool) -> Self {
        let mut pictures = Slices { mark: "(<video>./</video>)".into(), id_markers: None, ..pictures.clone() };
        pictures.slicer.max_slices = 1;
        Self { pictures, opening: String::new(), separator: "\n", has_times, stacks_frames: false }
    }
}

impl VideoProcessor for Frames {
    fn layout(&self, video: &Video, slices: bool) -> Result<Layout> {
        ensure!(!self.stacks_frames, "--video: the checkpoint's `stack_frames` is above 1, and only 1 is supported");
        self.pictures.layout(video.frames[0].size(), slices)
    }

    fn groups(&self, video: &Video, layout: &Layout) -> Vec<FrameGroup> {
        let tenths = |&frame: &usize| (video.samples[frame] as f64 * 10.0 / video.fps).round_ties_even() as i64;
        let group = |frames: &[usize]| FrameGroup {
            frames: frames.to_vec(),
            times: frames.iter().filter(|_| self.has_times).map(tenths).collect(),
            text: if frames[0] == 0 { &self.opening } else { self.separator }.to_owned()
                + &self.pictures.expand(0, layout),
        };
        Vec::from_iter(0..video.frames.len()).chunks(if self.has_times { video.group } else { 1 }).map(group).collect()
    }

    fn mark(&self) -> &str {
        self.pictures.mark()
    }

    fn largest_group(&self) -> u64 {
        if self.has_times { LARGEST_GROUP } else { 1 }
    }
}
