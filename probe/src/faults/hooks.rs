//! Applies a set of faults at each of a run's hooks.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use super::{Edit, Faults, Injection};
use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Packing, Picture, Position, Processor};
use crate::layers::LayerCache;
use crate::models::Model;
use crate::run::Hooks;

impl Hooks for Faults {
    fn picture(&self, mut picture: Picture) -> Picture {
        for (edit, _) in self.edits() {
            if let Edit::Picture(edit) = edit {
                edit(&mut picture);
            }
        }
        picture
    }

    fn layout(&self, mut layout: Layout, picture: Size, processor: &dyn Processor) -> Layout {
        for (edit, injection) in self.edits() {
            if let Edit::Layout(edit) = edit {
                edit(&mut layout, picture, processor, injection.setting);
            }
        }
        layout
    }

    fn ids(&self, mut ids: Vec<i64>, model: &Model) -> Result<Vec<i64>> {
        for (edit, Injection { fault, setting, .. }) in self.edits() {
            if let Edit::Ids(edit) = edit {
                edit(&mut ids, model, *setting)
                    .with_context(|| format!("--fault {} finds nothing to change in this prompt", fault.id))?;
            }
        }
        Ok(ids)
    }

    fn pixels(&self, pixels: Tensor, packing: Packing, grids: &[Size]) -> Tensor {
        self.edits().fold(pixels, |pixels, (edit, injection)| {
            let Edit::Patches(edit) = edit else { return pixels };
            let (patch, counts) = (packing.patch(), grids.iter().map(|grid| grid.area()).collect::<Vec<_>>());
            let crops = packing.patches(&pixels).unflatten(1, [3, -1, patch, patch]).split_with_sizes(counts, 0);
            let edited = crops.into_iter().zip(grids).map(|(crop, &grid)| edit(crop, grid, packing, injection.setting));
            let edited = Tensor::cat(&edited.map(|crop| crop.flatten(0, -1)).collect::<Vec<_>>(), 0);
            // Cutting a tensor of indices into patches tells where each value of a patch goes back to.
            let indices = Tensor::arange(pixels.numel() as i64, (Kind::Int64, pixels.device())).view_as(&pixels);
            edited.index_copy(0, &packing.patches(&indices).flatten(0, -1), &edited).view_as(&pixels)
        })
    }

    fn positions(&self, positions: &[Position], layer: Option<usize>, prompt: usize, crops: &[Crop]) -> Vec<Position> {
        let mut positions = positions.to_vec();
        for (edit, injection) in self.edits() {
            let acts =
                layer.map_or(injection.layers.is_none(), |layer| injection.layers.is_some() && injection.covers(layer));
            if let (Edit::Positions(edit), true) = (edit, acts) {
                edit(&mut positions, prompt, crops, injection.setting);
            }
        }
        positions
    }

    fn image_rows(&self, pooled: &Tensor) -> Tensor {
        self.edits().fold(pooled.shallow_clone(), |rows, (edit, injection)| match edit {
            Edit::ImageRows(_, edit) => edit(rows, injection.setting),
            _ => rows,
        })
    }

    fn deepstack(&self, layer: usize, added: Tensor) -> Tensor {
        self.edits().fold(added, |added, (edit, injection)| match edit {
            Edit::Deepstack(edit) if injection.covers(layer) => edit(added, injection.setting),
            _ => added,
        })
    }

    fn starts_chunk(&self, row: usize, rows: usize) -> bool {
        self.0.iter().any(|injection| edit_of_cache(injection, row, rows).is_some())
    }

    fn before_chunk(&self, row: usize, rows: usize, layer: usize, cache: &mut LayerCache) {
        for injection in self.0.iter().filter(|injection| injection.covers(layer)) {
            if let Some(edit) = edit_of_cache(injection, row, rows) {
                edit(cache);
            }
        }
    }

    fn restored(&self, layer: usize, mut cache: LayerCache) -> LayerCache {
        for (edit, injection) in self.edits() {
            if let (Edit::Restore(edit), true) = (edit, injection.covers(layer)) {
                edit(&mut cache);
            }
        }
        cache
    }

    fn cache_key(&self, mut pictures: u64) -> u64 {
        for (edit, _) in self.edits() {
            if let Edit::CacheKey(edit) = edit {
                edit(&mut pictures);
            }
        }
        pictures
    }
}

/// What the fault does to a layer's cache before `row` of a prompt of `rows`, if anything.
fn edit_of_cache(injection: &Injection, row: usize, rows: usize) -> Option<fn(&mut LayerCache)> {
    let number = injection.setting.number as usize;
    match injection.fault.edit {
        Edit::Cache(_, edit) if row.is_multiple_of(number) => Some(edit),
        // A cache never holds the last row, which has to run again to give the first token.
        Edit::Restore(edit) if row == number.min(rows - 1) => Some(edit),
        _ => None,
    }
}
