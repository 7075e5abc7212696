//! The rows that the text layers are fed.

use std::ops::Range;

use tch::Tensor;

use super::{Hooks, Prompt};
use crate::inputs::Position;
use crate::models::Model;
use crate::rounding::Rounding;
use crate::tensors::{row_count, table, take_rows};

/// Everything that the layers need for a run of rows. A chunk, a decode step and a whole prompt are each one of these.
pub struct Prefill {
    pub hidden: Tensor,
    /// For each layer, rows x 3.
    pub positions: Vec<Tensor>,
    /// What is added after each of the first layers; zero on text rows, so that it slices like the rest.
    pub deepstack: Vec<Tensor>,
}

impl Prefill {
    pub fn rows(&self, rows: &Range<usize>) -> Self {
        let cut = |tensors: &[Tensor]| tensors.iter().map(|tensor| take_rows(tensor, rows)).collect();
        Self { hidden: take_rows(&self.hidden, rows), positions: cut(&self.positions), deepstack: cut(&self.deepstack) }
    }
}

/// What is known of the prompt's rows and the decode steps' before any layer runs.
pub struct Sequence<'a> {
    model: &'a Model,
    hooks: &'a dyn Hooks,
    image_rows: Vec<i64>,
    positions_by_layer: Vec<Vec<Position>>,
}

impl<'a> Sequence<'a> {
    /// `positions` are those of the `positions` taps.
    pub fn new(model: &'a Model, hooks: &'a dyn Hooks, prompt: &Prompt, positions: &[Position]) -> Self {
        let inside = |layer| hooks.positions(positions, Some(layer), prompt.ids.len(), &prompt.crops);
        let positions_by_layer = (0..model.text.layers.len()).map(inside).collect();
        Self { model, hooks, image_rows: model.image_rows(&prompt.ids), positions_by_layer }
    }

    /// The tokens' embeddings. If they start with the prompt, `pooled` replaces its image rows.
    pub fn embed(&self, ids: &[i64], pooled: Option<&Tensor>, rounding: Rounding) -> Tensor {
        let rows = self.model.text.embedding.rows(ids, rounding);
        pooled.map_or(rows.shallow_clone(), |pooled| self.put_image_rows(&rows, &self.hooks.image_rows(pooled)))
    }

    /// `hidden` as the rows from `first` on. Deepstack sets go only with rows that start with the prompt.
    pub fn prefill(&self, hidden: Tensor, first: usize, deepstack: &[Tensor]) -> Prefill {
        let rows = first..first + row_count(&hidden);
        let on_device =
            |positions: &Vec<Position>| table(positions[rows.clone()].as_flattened(), &hidden).view([-1, 3]);
        let spread = |(layer, set)| self.hooks.deepstack(layer, self.put_image_rows(&hidden.zeros_like(), set));
        Prefill {
            positions: self.positions_by_layer.iter().map(on_device).collect(),
            deepstack: deepstack.iter().enumerate().map(spread).collect(),
            hidden,
        }
    }

    fn put_image_rows(&self, rows: &Tensor, image_rows: &Tensor) -> Tensor {
        rows.index_copy(0, &table(&self.image_rows, rows), image_rows)
    }
}
