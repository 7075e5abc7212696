//! Each family's way to cut a picture and to write it into the prompt.

mod slices;
mod tiles;
mod whole;

use anyhow::Result;
pub use slices::Slices;
pub use tiles::Tiles;
pub use whole::Whole;

use super::Layout;
use crate::geometry::Size;

pub trait Processor {
    fn layout(&self, picture: Size, slices: bool) -> Result<Layout>;

    /// The edge, in pixels, of the square that makes one image row.
    fn unit(&self) -> i64;

    /// The token that a template writes for a picture, and that stands for each image row.
    fn pad(&self) -> &str;

    /// What replaces the pad of the prompt's picture number `index`.
    fn expand(&self, index: usize, layout: &Layout) -> String;

    /// What a template writes for a picture, markers included.
    fn placeholder(&self) -> String {
        self.pad().to_owned()
    }

    /// One pad for each image row of a crop.
    fn pads(&self, crop: Size) -> String {
        self.pad().repeat(crop.map(|edge| edge / self.unit()).area() as usize)
    }
}
