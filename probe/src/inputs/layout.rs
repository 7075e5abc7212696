//! How a picture is cut into crops, as plain geometry.

use std::ops::Range;

use crate::geometry::Size;

/// All sizes but the grid's are in pixels.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    /// Sizes that the picture is resized to, one after another, before the crops are made from the result.
    pub via: Vec<Size>,
    /// The whole picture as one crop.
    pub overview: Size,
    pub slicing: Option<Slicing>,
    pub overview_last: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slicing {
    pub grid: Size,
    pub cell: Size,
}

/// One crop of one picture, and its place in the prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct Crop {
    pub picture: usize,
    /// The slice's row and column, or `None` for the overview.
    pub cell: Option<(i64, i64)>,
    /// The grid of the picture's slices, which is 1x1 if it has none.
    pub slices: Size,
    pub patches: Size,
    /// For a temporal resampler, the time of each frame that the crop is cut from, in tenths of a second.
    pub times: Vec<i64>,
    /// The grid of image rows that the tower makes of it.
    pub outputs: Size,
    /// The first prompt row.
    pub start: usize,
}

impl Layout {
    pub fn whole(overview: Size) -> Self {
        Self { via: Vec::new(), overview, slicing: None, overview_last: false }
    }

    /// Each crop's cell and size, in the order that the tower gets them.
    pub fn crops(&self) -> Vec<(Option<(i64, i64)>, Size)> {
        let slices =
            self.slicing.iter().flat_map(|slicing| slicing.grid.cells(1).map(|cell| (Some(cell), slicing.cell)));
        let mut crops: Vec<_> = slices.collect();
        crops.insert(if self.overview_last { crops.len() } else { 0 }, (None, self.overview));
        crops
    }
}

impl Crop {
    /// The grids of patches that a tower works on: one for each crop, or for each of its frames if they have times.
    pub fn grids(crops: &[Crop]) -> Vec<Size> {
        crops.iter().flat_map(|crop| std::iter::repeat_n(crop.patches, crop.times.len().max(1))).collect()
    }

    pub fn rows(&self) -> Range<usize> {
        self.start..self.start + self.outputs.area() as usize
    }

    /// The part of the picture that it shows: left, top, right and bottom, from 0 to 1.
    pub fn region(&self) -> [f64; 4] {
        let Some((row, column)) = self.cell else { return [0.0, 0.0, 1.0, 1.0] };
        let (x, y) = (|x: i64| x as f64 / self.slices.width as f64, |y: i64| y as f64 / self.slices.height as f64);
        [x(column), y(row), x(column + 1), y(row + 1)]
    }
}
