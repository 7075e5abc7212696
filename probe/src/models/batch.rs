//! How a tower lays its crops out for attention: one after another, or each padded to the longest.

use clap::ValueEnum;
use tch::Tensor;

use crate::geometry::Size;
use crate::layers::Segments;
use crate::tensors::table;

/// When a tower that pads its crops hides the padding from attention.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum TowerMask {
    Auto,
    Always,
    Never,
}

/// Made from the crops' sizes alone, so choosing the mask never waits for a device.
pub struct Batch {
    /// Each crop's own rows, and its rows with the padding.
    crops: Vec<(i64, i64)>,
    pub is_masked: bool,
}

impl Batch {
    /// `padding` is `None` for a tower that never pads.
    pub fn new(grids: &[Size], padding: Option<TowerMask>) -> Self {
        let longest = grids.iter().map(|grid| grid.area()).max().filter(|_| padding.is_some());
        let crops = grids.iter().map(|grid| (grid.area(), longest.unwrap_or(grid.area()))).collect();
        let mut batch = Self { crops, is_masked: padding == Some(TowerMask::Always) };
        batch.is_masked |= padding == Some(TowerMask::Auto) && batch.is_padded();
        batch
    }

    pub fn is_padded(&self) -> bool {
        self.crops.iter().any(|(own, padded)| own < padded)
    }

    pub fn segments(&self) -> Segments {
        let visible = self.is_masked.then(|| self.rows().map(|(_, is_own)| is_own).collect());
        Segments { lengths: self.crops.iter().map(|&(_, padded)| padded).collect(), visible }
    }

    /// Fills each crop up with copies of its row of `padding`. They are alike, and so stay alike through a layer.
    pub fn pad(&self, x: &Tensor, padding: &Tensor) -> Tensor {
        let (first_padding, mut own_rows) = (x.size()[0], 0..);
        let source = |(crop, is_own)| if is_own { own_rows.next() } else { Some(first_padding + crop) };
        let order: Vec<i64> = self.rows().filter_map(source).collect();
        Tensor::cat(&[x, padding], 0).index_select(0, &table(&order, x))
    }

    /// The crops' own rows, and a row of padding for each crop.
    pub fn unpad(&self, padded: &Tensor) -> (Tensor, Tensor) {
        let own: Vec<i64> = (0..).zip(self.rows()).filter(|(_, (_, is_own))| *is_own).map(|(row, _)| row).collect();
        let last_rows = padded.unflatten(0, [self.crops.len() as i64, -1]).select(1, -1);
        (padded.index_select(0, &table(&own, padded)), last_rows)
    }

    /// Each row's crop, and whether the row is that crop's own.
    fn rows(&self) -> impl Iterator<Item = (i64, bool)> {
        (0..).zip(&self.crops).flat_map(|(crop, &(own, padded))| (0..padded).map(move |row| (crop, row < own)))
    }
}
