//! Applies a set of faults at each point of a run.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result};
use layerbisect_dump::words::ranges;
use tch::{Kind, Tensor};

use super::{Edit, Fault, NormPlace, Setting, Values};
use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Packing, Picture, Position};
use crate::layers::{DecoderLayer, LayerCache, Mixer};
use crate::models::{Model, Vision};

#[derive(Clone)]
pub struct Injection {
    pub fault: &'static Fault,
    pub setting: Setting,
    /// `None` is everywhere. A position fault that names layers acts inside them, and leaves the `positions` tap right.
    pub layers: Option<BTreeSet<usize>>,
}

impl Injection {
    /// For a fault in the norms, the final norm counts as the layer after the last.
    pub fn final_norm(&self, model: &Model) -> Option<usize> {
        matches!(self.fault.edit, Edit::Norm(_)).then_some(model.text.layers.len())
    }

    fn covers(&self, layer: usize) -> bool {
        self.layers.as_ref().is_none_or(|layers| layers.contains(&layer))
    }
}

#[derive(Clone, Default)]
pub struct Faults(pub Vec<Injection>);

/// As `--fault` takes it.
impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fault, setting, layers } = self;
        f.write_str(fault.id)?;
        if fault.forms.first().is_some_and(|&default| default != setting.form) {
            write!(f, ":{}", setting.form)?;
        }
        match fault.values {
            Values::None => {}
            Values::Names(_) => write!(f, "={}", setting.name)?,
            _ => write!(f, "={}", setting.number)?,
        }
        let layers = layers.as_ref().map(|layers| ranges(&Vec::from_iter(layers.iter().copied())));
        layers.map_or(Ok(()), |layers| write!(f, "@{layers}"))
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|injection| write!(f, "{injection};"))
    }
}

impl Faults {
    pub fn with(&self, injection: Injection) -> Self {
        self.and(&Self(vec![injection]))
    }

    pub fn and(&self, more: &Self) -> Self {
        Self([&self.0[..], &more.0].concat())
    }

    pub fn without(&self, index: usize) -> Self {
        Self([&self.0[..index], &self.0[index + 1..]].concat())
    }

    pub fn other_than(&self, injection: &Injection) -> Self {
        self.those(|other| other.to_string() != injection.to_string())
    }

    pub fn those(&self, keep: impl Fn(&Injection) -> bool) -> Self {
        Self(self.0.iter().filter(|injection| keep(injection)).cloned().collect())
    }

    fn edits(&self) -> impl Iterator<Item = (Edit, &Injection)> {
        self.0.iter().map(|injection| (injection.fault.edit, injection))
    }

    /// A copy of the model with its specs, weights and hooks edited.
    pub fn model(&self, healthy: &Model) -> Model {
        let mut model = healthy.clone();
        // Norms go first, since another fault may move one into a hook.
        let (norms, others): (Vec<_>, Vec<_>) = self.edits().partition(|(edit, _)| matches!(edit, Edit::Norm(_)));
        for (edit, injection) in norms.into_iter().chain(others) {
            for layer in model.text.layers.iter_mut().filter(|layer| injection.covers(layer.index)) {
                edit_layer(layer, edit, injection.setting);
            }
            match (edit, &mut model.text.head.norm) {
                (Edit::Head(edit), _) => edit(&mut model.text),
                (Edit::Norm(edit), Some(norm)) if injection.covers(healthy.text.layers.len()) => {
                    edit(&mut norm.spec, NormPlace::Residual, injection.setting)
                }
                _ => model.vision.iter_mut().for_each(|vision| edit_vision(vision, edit, injection)),
            }
        }
        model
    }

    pub fn picture(&self, mut picture: Picture) -> Picture {
        for (edit, _) in self.edits() {
            if let Edit::Picture(edit) = edit {
                edit(&mut picture);
            }
        }
        picture
    }

    pub fn layout(&self, mut layout: Layout, unit: i64) -> Layout {
        for (edit, _) in self.edits() {
            if let Edit::Layout(edit) = edit {
                edit(&mut layout, unit);
            }
        }
        layout
    }

    pub fn ids(&self, mut ids: Vec<i64>, model: &Model) -> Result<Vec<i64>> {
        for (edit, Injection { fault, setting, .. }) in self.edits() {
            if let Edit::Ids(edit) = edit {
                edit(&mut ids, model, *setting)
                    .with_context(|| format!("--fault {} finds nothing to change in this prompt", fault.id))?;
            }
        }
        Ok(ids)
    }

    pub fn pixels(&self, pixels: Tensor, packing: Packing, grids: &[Size]) -> Tensor {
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

    /// The positions that `layer` uses, or with `None` those of the `positions` tap, which the layers start from.
    pub fn positions(
        &self,
        positions: &[Position],
        layer: Option<usize>,
        prompt: usize,
        crops: &[Crop],
    ) -> Vec<Position> {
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

    pub fn image_rows(&self, pooled: &Tensor) -> Tensor {
        self.edits().fold(pooled.shallow_clone(), |rows, (edit, injection)| match edit {
            Edit::ImageRows(_, edit) => edit(rows, injection.setting),
            _ => rows,
        })
    }

    pub fn deepstack(&self, layer: usize, added: Tensor) -> Tensor {
        self.edits().fold(added, |added, (edit, injection)| match edit {
            Edit::Deepstack(edit) if injection.covers(layer) => edit(added, injection.setting),
            _ => added,
        })
    }

    /// The chunk sizes that cache faults impose.
    pub fn chunk_sizes(&self) -> impl Iterator<Item = usize> {
        self.edits().filter(|(edit, _)| matches!(edit, Edit::Cache(..))).map(|(_, cache)| cache.setting.number as usize)
    }

    /// Called for each layer before the chunk that starts at `row`.
    pub fn start_chunk(&self, row: usize, layer: usize, cache: &mut LayerCache) {
        for (edit, injection) in self.edits() {
            if let Edit::Cache(_, edit) = edit
                && injection.covers(layer)
                && row.is_multiple_of(injection.setting.number as usize)
            {
                edit(cache);
            }
        }
    }

    /// How many rows a fault in restoring a prefix wants to come from a cache.
    pub fn restored_rows(&self) -> Option<usize> {
        self.edits().find(|(edit, _)| matches!(edit, Edit::Restore(_))).map(|(_, fault)| fault.setting.number as usize)
    }

    /// What `layer` goes on with after a hit in a prefix cache.
    pub fn restored(&self, layer: usize, mut cache: LayerCache) -> LayerCache {
        for (edit, injection) in self.edits() {
            if let (Edit::Restore(edit), true) = (edit, injection.covers(layer)) {
                edit(&mut cache);
            }
        }
        cache
    }

    pub fn edits_cache_key(&self) -> bool {
        self.edits().any(|(edit, _)| matches!(edit, Edit::CacheKey(_)))
    }

    pub fn cache_key(&self, mut pictures: u64) -> u64 {
        for (edit, _) in self.edits() {
            if let Edit::CacheKey(edit) = edit {
                edit(&mut pictures);
            }
        }
        pictures
    }
}

fn edit_layer(layer: &mut DecoderLayer, edit: Edit, setting: Setting) {
    match edit {
        Edit::Layer(edit) => _ = edit(layer, setting),
        Edit::Norm(edit) => {
            edit(&mut layer.mixer_norm.spec, NormPlace::Residual, setting);
            edit(&mut layer.mlp_norm.spec, NormPlace::Residual, setting);
            match &mut layer.mixer {
                Mixer::Delta(delta_net) => edit(&mut delta_net.norm.spec, NormPlace::DeltaOutput, setting),
                Mixer::Attention(attention) => {
                    let norms = attention.qk_norm.iter_mut().flatten();
                    norms.for_each(|norm| edit(&mut norm.spec, NormPlace::QueriesAndKeys, setting));
                }
            }
        }
        _ => {}
    }
}

fn edit_vision(vision: &mut Vision, edit: Edit, injection: &Injection) {
    match edit {
        Edit::PixelSpec(edit) => {
            edit(&mut vision.pixels, injection.setting);
            vision.video.iter_mut().for_each(|video| edit(&mut video.pixels, injection.setting));
        }
        Edit::TowerInput(edit) | Edit::Projector(edit) | Edit::ImageRows(edit, _) => {
            edit(&mut vision.tower, injection.setting)
        }
        Edit::TowerBlock(edit) => {
            let blocks = vision.tower.blocks.iter_mut().enumerate().filter(|(index, _)| injection.covers(*index));
            blocks.for_each(|(_, block)| edit(block, injection.setting));
        }
        _ => {}
    }
}
