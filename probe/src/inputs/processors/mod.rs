//! Each family's way to cut a picture or a video and to write it into the prompt.

mod slicer;
mod slices;
mod tiles;
mod whole;

use anyhow::Result;
pub use slices::{Frames, Slices};
pub use tiles::Tiles;
pub use whole::{Pairs, Whole};

use super::{Layout, Video};
use crate::geometry::Size;

pub trait Processor {
    fn layout(&self, picture: Size, slices: bool) -> Result<Layout>;

    /// The size of a slice of the picture in this grid, if it depends on the grid.
    fn cell(&self, _picture: Size, _grid: Size) -> Option<Size> {
        None
    }

    /// The edge, in pixels, of which every crop's edges are multiples.
    fn unit(&self) -> i64;

    /// The token that stands for each image row.
    fn pad(&self) -> &str;

    /// What replaces the mark of the prompt's picture number `index`.
    fn expand(&self, index: usize, layout: &Layout) -> String;

    /// The text that stands for a picture until it is expanded.
    fn mark(&self) -> &str {
        self.pad()
    }

    /// What a template writes for a picture: the mark, and any markers around it.
    fn placeholder(&self) -> String {
        self.mark().to_owned()
    }

    /// The grid of image rows that a crop of this many pixels becomes.
    fn outputs(&self, crop: Size) -> Size {
        crop.map(|edge| edge / self.unit())
    }

    /// One pad for each image row of a crop.
    fn pads(&self, crop: Size) -> String {
        self.pad().repeat(self.outputs(crop).area() as usize)
    }
}

pub trait VideoProcessor {
    /// How every frame is cut.
    fn layout(&self, video: &Video, slices: bool) -> Result<Layout>;

    /// Their texts, joined, replace the video's placeholder.
    fn groups(&self, video: &Video, layout: &Layout) -> Vec<FrameGroup>;

    /// The text that stands for a video until it is expanded.
    fn mark(&self) -> &str;

    /// What a template writes for a video: the mark, and any markers around it.
    fn placeholder(&self) -> String {
        self.mark().to_owned()
    }

    /// Up to how many frames may be grouped, so that a long video keeps more of them.
    fn largest_group(&self) -> u64 {
        1
    }
}

/// Frames that become one set of image rows.
pub struct FrameGroup {
    pub frames: Vec<usize>,
    /// For a temporal resampler, each frame's time in tenths of a second.
    pub times: Vec<i64>,
    pub text: String,
}
