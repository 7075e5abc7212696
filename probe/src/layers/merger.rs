//! Layers that turn each square window of patches into one row.

use tch::Tensor;

use super::{Attention, LayerNorm, Linear, Mlp, Reach, Segments};
use crate::geometry::Size;
use crate::rounding::Rounding;
use crate::tensors::table;

#[derive(Clone)]
pub enum Projection {
    Linear(Linear),
    Mlp(Mlp),
}

/// Concatenates each window and projects it.
#[derive(Clone)]
pub struct Merger {
    pub side: i64,
    /// Whether the rows already come window by window.
    pub in_window_order: bool,
    pub patch_norm: Option<LayerNorm>,
    pub window_norm: Option<LayerNorm>,
    pub projection: Projection,
}

impl Merger {
    pub fn new(side: i64, projection: Projection) -> Self {
        Self { side, in_window_order: false, patch_norm: None, window_norm: None, projection }
    }

    pub fn forward(&self, x: &Tensor, grids: &[Size], rounding: Rounding) -> Tensor {
        let normed = |norm: &Option<LayerNorm>, x: Tensor| match norm {
            Some(norm) => norm.forward(&x, rounding),
            None => x,
        };
        let x = if self.in_window_order { x.shallow_clone() } else { by_window(x, grids, self.side) };
        let windows = normed(&self.patch_norm, x).unflatten(0, [-1, self.side * self.side]).flatten(1, 2);
        let windows = normed(&self.window_norm, windows);
        match &self.projection {
            Projection::Linear(linear) => linear.forward(&windows, rounding),
            Projection::Mlp(mlp) => mlp.forward(&windows, rounding),
        }
    }

    /// The first linear layer and the last, if that is another.
    pub fn linears(&mut self) -> Vec<&mut Linear> {
        match &mut self.projection {
            Projection::Linear(linear) => vec![linear],
            Projection::Mlp(mlp) => vec![&mut mlp.up, &mut mlp.down],
        }
    }
}

/// MiniCPM-V's merger inside the tower: attention within each window, then a merger beside the window's mean.
#[derive(Clone)]
pub struct WindowMerger {
    pub norm: LayerNorm,
    pub attention: Attention,
    /// Gets its rows in window order.
    pub merger: Merger,
}

impl WindowMerger {
    pub fn forward(&self, x: &Tensor, grids: &[Size], rounding: Rounding) -> Tensor {
        let area = self.merger.side * self.merger.side;
        let x = by_window(x, grids, self.merger.side);
        let windows = Segments { lengths: vec![area; (x.size()[0] / area) as usize], visible: None };
        let mixed = self.attention.forward(&self.norm.forward(&x, rounding), None, Reach::Segments(windows), rounding);
        let x = rounding.value(x + mixed);
        let mean = rounding.value(x.unflatten(0, [-1, area]).mean_dim(1, false, None));
        rounding.value(self.merger.forward(&x, grids, rounding) + mean)
    }
}

/// Reorders each crop's rows from reading order to window by window.
fn by_window(x: &Tensor, grids: &[Size], side: i64) -> Tensor {
    let mut order = Vec::new();
    for grid in grids {
        let start = order.len() as i64;
        order.extend(grid.cells(side).map(|(row, column)| start + row * grid.width + column));
    }
    x.index_select(0, &table(&order, x))
}
