//! A tower's learned square table of positions, fitted to a crop's grid of patches.

use tch::{Device, Kind, Tensor};

use crate::geometry::Size;
use crate::rounding::Rounding;
use crate::tensors::{table, to_host};
use crate::weights::Weight;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Resample {
    /// The entry in whose bucket patch i of n falls. The two ways to compute i/n in f32 can pick different buckets.
    Buckets {
        by_steps: bool,
    },
    Bilinear {
        align_corners: bool,
    },
    /// The table's top left corner, as it is.
    Corner,
    /// The table's first rows, in reading order, whatever the grid.
    FirstRows,
}

#[derive(Clone)]
pub struct PositionTable {
    pub weight: Weight,
    pub side: i64,
    pub resample: Resample,
    /// Otherwise a crop's patches count as one line.
    pub sees_grid: bool,
}

/// An entry along one axis of the table, and its share in a patch's position.
type Share = (i64, f32);

impl PositionTable {
    /// A row for each patch, in the order of [`Size::cells`] with the given `block` side.
    pub fn rows(&self, grid: Size, block: i64, rounding: Rounding) -> Tensor {
        let grid = if self.sees_grid { grid } else { Size::new(1, grid.area()) };
        let (down, across) = (self.axis(grid.height), self.axis(grid.width));
        let stride = if self.resample == Resample::FirstRows { grid.width } else { self.side };
        let (mut entries, mut shares) = (Vec::new(), Vec::new());
        for (row, column) in grid.cells(block) {
            for (y, y_share) in &down[row as usize] {
                for (x, x_share) in &across[column as usize] {
                    entries.push((y * stride + x) % (self.side * self.side));
                    shares.push(y_share * x_share);
                }
            }
        }
        let rows = self.weight.rows(&entries, rounding);
        let weighted = table(&shares, &rows).unsqueeze(1) * rows;
        rounding.value(weighted.unflatten(0, [grid.area(), -1]).sum_dim_intlist(1, false, None))
    }

    fn axis(&self, patches: i64) -> Vec<Vec<Share>> {
        let (count, side, last) = (patches as f32, self.side as f32, self.side - 1);
        let edges = self.bucket_edges();
        let shares = |patch: i64| match self.resample {
            Resample::Buckets { by_steps } => {
                let place = if by_steps { patch as f32 * count.recip() } else { patch as f32 / count };
                vec![(edges.partition_point(|&edge| edge <= place) as i64, 1.0)]
            }
            Resample::Bilinear { align_corners } => {
                let place = match align_corners {
                    true => patch as f32 * (side - 1.0) / (count - 1.0).max(1.0),
                    false => (patch as f32 + 0.5) * side / count - 0.5,
                };
                let (before, past) = (place.floor() as i64, place - place.floor());
                vec![(before.clamp(0, last), 1.0 - past), ((before + 1).clamp(0, last), past)]
            }
            Resample::Corner => vec![(patch.min(last), 1.0)],
            Resample::FirstRows => vec![(patch, 1.0)],
        };
        (0..patches).map(shares).collect()
    }

    /// From libtorch, since a patch often lies on an edge and the edge's last bit then decides.
    fn bucket_edges(&self) -> Vec<f32> {
        let step = 1.0 / self.side as f64;
        to_host(&Tensor::arange_start_step(step, 1.0, step, (Kind::Float, Device::Cpu)))
    }
}
