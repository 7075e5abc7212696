//! MiniCPM-V: an overview, then a grid of slices that each have about the area of the scale's square.

use anyhow::Result;

use super::Processor;
use crate::checkpoint::Config;
use crate::geometry::{Size, nearest_multiple};
use crate::inputs::{Layout, Slicing, Tokenizer};

pub struct Slices {
    scale: i64,
    max_slices: i64,
    unit: i64,
    pad: String,
    image_markers: [String; 2],
    slice_markers: [String; 2],
    id_markers: Option<[String; 2]>,
}

impl Slices {
    pub fn read(settings: &Config, tokenizer: &Tokenizer, unit: i64) -> Result<Self> {
        let markers = |name: &str| {
            [("start", ""), ("end", "/")]
                .map(|(side, slash)| tokenizer.special_or(&format!("{name}_{side}_token"), &format!("<{slash}{name}>")))
        };
        let (scale, max_slices) = (settings.size("scale_resolution", 448)?, settings.size("max_slice_nums", 9)?);
        settings.check("scale_resolution", scale <= 4096, "the limit is 4096")?;
        Ok(Self {
            scale,
            max_slices: if settings.or("slice_mode", true)? { max_slices } else { 1 },
            unit,
            pad: tokenizer.special_or("image_token", "<|image_pad|>"),
            image_markers: markers("image"),
            slice_markers: markers("slice"),
            id_markers: settings.or("use_image_id", true)?.then(|| markers("image_id")),
        })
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

impl Processor for Slices {
    fn layout(&self, picture: Size, slices: bool) -> Result<Layout> {
        let share = |edge: i64, cells: i64| nearest_multiple(edge as f64, cells).max(cells) / cells;
        let slicing = self.grid(picture).filter(|_| slices).map(|grid| {
            let cell = Size::new(share(picture.height, grid.height), share(picture.width, grid.width));
            Slicing { grid, cell: self.fit(cell) }
        });
        Ok(Layout { slicing, ..Layout::whole(self.fit(picture)) })
    }

    fn unit(&self) -> i64 {
        self.unit
    }

    fn pad(&self) -> &str {
        &self.pad
    }

    fn expand(&self, index: usize, layout: &Layout) -> String {
        let between = |[open, close]: &[String; 2], text: String| format!("{open}{text}{close}");
        let tag = self.id_markers.as_ref().map(|markers| between(markers, index.to_string()));
        let slices = layout.slicing.map(|Slicing { grid, cell }| {
            let line = between(&self.slice_markers, self.pads(cell)).repeat(grid.width as usize);
            vec![line; grid.height as usize].join("\n")
        });
        tag.unwrap_or_default()
            + &between(&self.image_markers, self.pads(layout.overview))
            + &slices.unwrap_or_default()
    }
}
