//! The places at which a run can be changed from outside.

use anyhow::Result;
use tch::Tensor;

use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Packing, Picture, Position, Processor};
use crate::layers::LayerCache;
use crate::models::Model;

/// A run passes each of these things through its hooks, and goes on with what they give back.
pub trait Hooks {
    fn picture(&self, picture: Picture) -> Picture;

    /// `layout` is what `processor` made of a picture of this size.
    fn layout(&self, layout: Layout, picture: Size, processor: &dyn Processor) -> Layout;

    fn ids(&self, ids: Vec<i64>, model: &Model) -> Result<Vec<i64>>;

    fn pixels(&self, pixels: Tensor, packing: Packing, grids: &[Size]) -> Tensor;

    /// The positions that `layer` uses, or with `None` those of the `positions` tap, which the layers start from.
    /// The first `prompt` of them are the prompt's.
    fn positions(&self, positions: &[Position], layer: Option<usize>, prompt: usize, crops: &[Crop]) -> Vec<Position>;

    /// The rows that the text model takes from `pooled`.
    fn image_rows(&self, pooled: &Tensor) -> Tensor;

    /// What is added after `layer`, with a row for each prompt row.
    fn deepstack(&self, layer: usize, added: Tensor) -> Tensor;

    /// Whether a chunk starts at `row` of a prompt of `rows`, besides where the run's own chunk size starts one.
    fn starts_chunk(&self, row: usize, rows: usize) -> bool;

    /// Called for each layer before the chunk that starts at `row` of a prompt of `rows`.
    fn before_chunk(&self, row: usize, rows: usize, layer: usize, cache: &mut LayerCache);

    /// What `layer` goes on with after a hit in a prefix cache.
    fn restored(&self, layer: usize, cache: LayerCache) -> LayerCache;

    /// The digest of the pictures, as a prefix cache's key holds it.
    fn cache_key(&self, pictures: u64) -> u64;
}
