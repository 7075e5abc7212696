//! MiniCPM-V's geometry: an overview, then a grid of slices that each have about the area of the scale's square.

use anyhow::Result;

use crate::checkpoint::Config;
use crate::geometry::{Size, nearest_multiple};
use crate::inputs::{Layout, Slicing};

/// Published checkpoints have 448 and 9.
const MAX_SCALE: i64 = 4096;
const MAX_SLICES: i64 = 256;

#[derive(Clone)]
pub struct Slicer {
    scale: i64,
    pub max_slices: i64,
    pub unit: i64,
}

impl Slicer {
    pub fn read(settings: &Config, unit: i64) -> Result<Self> {
        let (scale, max_slices) = (settings.size("scale_resolution", 448)?, settings.size("max_slice_nums", 9)?);
        settings.check("scale_resolution", scale <= MAX_SCALE, format!("the limit is {MAX_SCALE}"))?;
        settings.check("max_slice_nums", max_slices <= MAX_SLICES, format!("the limit is {MAX_SLICES}"))?;
        Ok(Self { scale, max_slices: if settings.or("slice_mode", true)? { max_slices } else { 1 }, unit })
    }

    pub fn layout(&self, picture: Size, slices: bool) -> Layout {
        let slicing =
            self.grid(picture).filter(|_| slices).map(|grid| Slicing { grid, cell: self.cell(picture, grid) });
        Layout { slicing, ..Layout::whole(self.fit(picture)) }
    }

    /// The size of each slice, which has the shape of its share of the picture.
    pub fn cell(&self, picture: Size, grid: Size) -> Size {
        let share = |edge: i64, cells: i64| nearest_multiple(edge as f64, cells).max(cells) / cells;
        self.fit(Size::new(share(picture.height, grid.height), share(picture.width, grid.width)))
    }

    /// Of the grids with about as many cells as the picture has scale squares, the one shaped most like it.
    fn grid(&self, picture: Size) -> Option<Size> {
        let squares = ((picture.area() as f64 / self.scale.pow(2) as f64).ceil() as i64).min(self.max_slices);
        let totals = ((squares - 1).max(2)..=(squares + 1).min(self.max_slices)).filter(|_| squares > 1);
        let grids = totals.flat_map(|total| {
            (1..=total).filter(move |rows| total % rows == 0).map(move |rows| Size::new(rows, total / rows))
        });
        let misfit = |grid: &Size| (picture.ratio().ln() - grid.ratio().ln()).abs();
        grids.min_by(|a, b| misfit(a).total_cmp(&misfit(b)).then(b.height.cmp(&a.height)))
    }

    /// The size with this shape and the scale's area, in whole units.
    fn fit(&self, size: Size) -> Size {
        let height = (self.scale as f64 / size.ratio().sqrt()) as i64;
        let fitted = Size::new(height, (height as f64 * size.ratio()) as i64);
        fitted.map(|edge| nearest_multiple(edge as f64, self.unit).max(self.unit))
    }
}
