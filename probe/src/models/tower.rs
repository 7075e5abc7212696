//! The vision tower and projector of every family, as steps that can each run alone.

use anyhow::Result;
use layerbisect_dump::Site;
use tch::Tensor;

use super::batch::{Batch, TowerMask};
use crate::geometry::Size;
use crate::inputs::{Crop, Packing};
use crate::layers::{
    EncoderBlock, LayerNorm, Linear, Merger, PatchEmbedding, PositionTable, Resampler, Taps, WindowMerger,
};
use crate::rounding::Rounding;
use crate::tensors::table;

#[derive(Clone)]
pub struct Tower {
    pub width: i64,
    pub packing: Packing,
    pub patch_embedding: PatchEmbedding,
    pub position_table: PositionTable,
    pub blocks: Vec<EncoderBlock>,
    /// Set in a tower that pads its crops to one length.
    pub padding: Option<TowerMask>,
    /// Runs after the block with this index.
    pub window_merger: Option<(usize, WindowMerger)>,
    pub final_norm: Option<LayerNorm>,
    pub projector: Vec<Merger>,
    pub resampler: Option<Resampler>,
    /// Each takes the output of the block with this index.
    pub deepstack: Vec<(usize, Merger)>,
}

/// What the text model gets from the tower, each with one row for each image row.
pub struct Features {
    pub pooled: Tensor,
    pub deepstack: Vec<Tensor>,
}

/// In all steps, `grids` holds each crop's grid of patches as it enters the tower.
impl Tower {
    pub fn forward(
        &self,
        pixels: &Tensor,
        crops: &[Crop],
        rounding: Rounding,
        taps: &mut dyn Taps,
    ) -> Result<Features> {
        let grids = &Crop::grids(crops);
        let mut x = taps.tap(Site::VisionEmbed, self.embed(pixels, grids, rounding))?;
        let (mut deepstack, mut padding) = (Vec::new(), None);
        for block in 0..self.blocks.len() {
            x = taps.tap(Site::VisionLayer(block), self.block_beside(&mut padding, block, &x, grids, rounding))?;
            if let Some(set) = self.deepstack.iter().position(|(source, _)| *source == block) {
                deepstack.push(taps.tap(Site::Deepstack(set), self.deepstack_rows(set, &x, grids, rounding))?);
            }
        }
        Ok(Features { pooled: taps.tap(Site::Pooled, self.project(&x, crops, rounding))?, deepstack })
    }

    pub fn embed(&self, pixels: &Tensor, grids: &[Size], rounding: Rounding) -> Tensor {
        let rounding = rounding.in_tower();
        let patches = self.patch_embedding.forward(&rounding.value(self.packing.patches(pixels)), rounding);
        let positions = grids.iter().map(|&grid| self.position_table.rows(grid, self.packing.block(), rounding));
        rounding.value(patches + Tensor::cat(&positions.collect::<Vec<_>>(), 0))
    }

    /// From the previous block's output to this block's. No tap holds any padding, so that is as it enters the tower.
    pub fn block(&self, index: usize, x: &Tensor, grids: &[Size], rounding: Rounding) -> Tensor {
        self.block_beside(&mut None, index, x, grids, rounding)
    }

    /// `padding` goes through the block too. It has one row for each crop.
    fn block_beside(
        &self,
        padding: &mut Option<Tensor>,
        index: usize,
        x: &Tensor,
        grids: &[Size],
        rounding: Rounding,
    ) -> Tensor {
        let rounding = rounding.in_tower();
        let (x, grids) = self.enter(index, x, grids, rounding);
        let cells = grids.iter().flat_map(|grid| grid.cells(self.packing.block()));
        let positions: Vec<i64> = cells.flat_map(|(row, column)| [0, row, column]).collect();
        let (positions, batch) = (table(&positions, &x).view([-1, 3]), Batch::new(&grids, self.padding));
        let run = |x: &Tensor| self.blocks[index].forward(x, &positions, batch.segments(), rounding);
        if !batch.is_padded() {
            return run(&x);
        }
        let entering = padding.take().unwrap_or_else(|| self.embed_blank_patches(grids.len(), &x, rounding));
        let (x, leaving) = batch.unpad(&run(&batch.pad(&x, &entering)));
        *padding = Some(leaving);
        x
    }

    /// Patches of zeros, at the position table's first row.
    fn embed_blank_patches(&self, count: usize, beside: &Tensor, rounding: Rounding) -> Tensor {
        let zeros = vec![0_f32; count * 3 * self.packing.patch().pow(2) as usize];
        self.embed(&table(&zeros, beside), &vec![Size::square(1); count], rounding)
    }

    /// From the last block's output to the image rows.
    pub fn project(&self, x: &Tensor, crops: &[Crop], rounding: Rounding) -> Tensor {
        let (mut x, mut grids) = self.enter(self.blocks.len(), x, &Crop::grids(crops), rounding.in_tower());
        let rounding = rounding.in_half();
        if let Some(norm) = &self.final_norm {
            x = norm.forward(&x, rounding);
        }
        for merger in &self.projector {
            x = merger.forward(&x, &grids, rounding);
            grids = shrink(&grids, merger.side);
        }
        let Some(resampler) = &self.resampler else { return x };
        let counts: Vec<i64> = crops.iter().map(|crop| crop.patches.area() * crop.times.len().max(1) as i64).collect();
        let resample = |(rows, crop): (Tensor, &Crop)| resampler.forward(&rows, crop.patches, &crop.times, rounding);
        Tensor::cat(&x.split_with_sizes(counts, 0).into_iter().zip(crops).map(resample).collect::<Vec<_>>(), 0)
    }

    /// The linear layers at the two ends of each merger, or the resampler's last.
    pub fn projections(&mut self) -> impl Iterator<Item = &mut Linear> {
        let mergers = self.projector.iter_mut().flat_map(Merger::linears);
        mergers.chain(self.resampler.iter_mut().map(|resampler| &mut resampler.output))
    }

    pub fn deepstack_rows(&self, set: usize, x: &Tensor, grids: &[Size], rounding: Rounding) -> Tensor {
        self.deepstack[set].1.forward(x, grids, rounding.in_half())
    }

    /// How many rows the first `blocks` blocks leave.
    pub fn rows_after(&self, blocks: usize, grids: &[Size]) -> i64 {
        let merged = self.window_merger.as_ref().filter(|(after, _)| blocks > after + 1);
        shrink(grids, merged.map_or(1, |(_, window)| window.merger.side)).into_iter().map(Size::area).sum()
    }

    /// How many patches along each edge make one image row.
    pub fn reduction(&self) -> i64 {
        let mergers = self.projector.iter().chain(self.window_merger.iter().map(|(_, window)| &window.merger));
        mergers.map(|merger| merger.side).product()
    }

    /// The rows and grids that step `index` works on: the window merger runs here if it is due.
    fn enter(&self, index: usize, x: &Tensor, grids: &[Size], rounding: Rounding) -> (Tensor, Vec<Size>) {
        match &self.window_merger {
            Some((after, window)) if index > *after => {
                let x = if index == after + 1 { window.forward(x, grids, rounding) } else { x.shallow_clone() };
                (x, shrink(grids, window.merger.side))
            }
            _ => (x.shallow_clone(), grids.to_vec()),
        }
    }
}

fn shrink(grids: &[Size], side: i64) -> Vec<Size> {
    grids.iter().map(|grid| grid.map(|edge| edge / side)).collect()
}
