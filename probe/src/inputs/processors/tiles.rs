//! Idefics3 and SmolVLM: square tiles, then the whole picture squeezed into one more.

use anyhow::Result;

use super::Processor;
use crate::checkpoint::Config;
use crate::geometry::Size;
use crate::inputs::{Layout, Slicing};

const FENCE: &str = "<fake_token_around_image>";
const MAX_EDGE: i64 = 4096;

pub struct Tiles {
    longest_edge: i64,
    tile: i64,
    split: bool,
    unit: i64,
}

impl Tiles {
    pub fn read(settings: &Config, unit: i64) -> Result<Self> {
        let tile = settings.section("max_image_size").size("longest_edge", 364)?;
        let problem = format!("a tile must be a multiple of {unit} pixels, and at most {MAX_EDGE}");
        settings.check("max_image_size", tile % unit == 0 && tile <= MAX_EDGE, problem)?;
        let longest_edge = settings.section("size").size("longest_edge", 4 * 364)?;
        Ok(Self { longest_edge, tile, split: settings.or("do_image_splitting", true)?, unit })
    }
}

impl Processor for Tiles {
    fn layout(&self, picture: Size, slices: bool) -> Result<Layout> {
        let mut fitted = with_long_edge(picture, |_| self.longest_edge, |short| (short + short % 2).max(1));
        if self.longest_edge > MAX_EDGE {
            fitted = with_long_edge(fitted, |_| MAX_EDGE, |short| short.max(1));
        }
        let cell = Size::square(self.tile);
        let mut layout = Layout { via: vec![fitted], overview_last: true, ..Layout::whole(cell) };
        if slices && self.split {
            let whole_tiles = |edge: i64| (edge.max(1) + self.tile - 1) / self.tile * self.tile;
            let canvas = with_long_edge(fitted, whole_tiles, whole_tiles);
            layout.via.push(canvas);
            layout.slicing = (canvas != cell).then_some(Slicing { grid: canvas.map(|edge| edge / self.tile), cell });
        }
        Ok(layout)
    }

    fn unit(&self) -> i64 {
        self.unit
    }

    fn pad(&self) -> &str {
        "<image>"
    }

    fn expand(&self, _: usize, layout: &Layout) -> String {
        let mut text = String::new();
        if let Some(Slicing { grid, cell }) = layout.slicing {
            for (row, column) in grid.cells(1) {
                let line_end = if column + 1 == grid.width { "\n" } else { "" };
                text += &format!("{FENCE}<row_{}_col_{}>{}{line_end}", row + 1, column + 1, self.pads(cell));
            }
            text.push('\n');
        }
        text + &format!("{FENCE}<global-img>{}{FENCE}", self.pads(layout.overview))
    }
}

/// Sets the long edge, scales the short one with it, truncating, and then adjusts that.
fn with_long_edge(size: Size, long: impl Fn(i64) -> i64, short: impl Fn(i64) -> i64) -> Size {
    if size.width >= size.height {
        let width = long(size.width);
        Size::new(short((width as f64 / size.ratio()) as i64), width)
    } else {
        let height = long(size.height);
        Size::new(height, short((height as f64 * size.ratio()) as i64))
    }
}
