//! Mistakes that ports have shipped, injected from outside: the layers and models know nothing of them.

mod catalogue;
mod hooks;
mod inject;
mod listing;
mod needs;
mod parse;

use tch::Tensor;

pub use catalogue::{all, named};
pub use inject::{Faults, Injection};
pub use listing::{as_markdown, as_text};
use needs::Need;
pub use parse::FaultFlag;

use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Packing, Picture, PixelSpec, Position, Processor};
use crate::layers::{DecoderLayer, EncoderBlock, LayerCache, Mixer, NormSpec};
use crate::models::{Model, TextModel, Tower};

/// One entry of the catalogue.
pub struct Fault {
    pub id: &'static str,
    /// Completes "The port ...".
    pub wrong: &'static str,
    /// What to change.
    pub fix: &'static str,
    pub needs: Need,
    pub values: Values,
    /// Ways in which ports get the same thing wrong, the default first. Empty if there is only one.
    pub forms: &'static [&'static str],
    pub edit: Edit,
}

/// What value a fault takes, which also says how `--explain` fits it.
#[derive(Clone, Copy)]
pub enum Values {
    None,
    /// One of these, the default first.
    Names(&'static [&'static str]),
    /// A positive number, searched on a logarithmic scale.
    Scale(Scale),
    /// A number of rows, with its default.
    Rows(usize),
    /// A chunk size. The default is the run's own.
    Chunk,
    /// A whole number of either sign, with its default.
    Offset(i64),
}

#[derive(Clone, Copy)]
pub struct Scale {
    pub meaning: &'static str,
    /// The value at which the fault does nothing to this model, if there is one.
    pub healthy: fn(&Model) -> Option<f64>,
    /// Values that ports really use. The default is the first that isn't the healthy one.
    pub usual: &'static [f64],
    pub range: [f64; 2],
}

/// The value and form that one injection of a fault has.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub struct Setting {
    pub number: f64,
    pub name: &'static str,
    pub form: &'static str,
}

/// Where a fault acts. An edit that returns `None` has found nothing to change there.
#[derive(Clone, Copy)]
pub enum Edit {
    Picture(fn(&mut Picture)),
    /// Gets the picture's size, and the processor that laid it out.
    Layout(fn(&mut Layout, Size, &dyn Processor, Setting)),
    Ids(fn(&mut Vec<i64>, &Model, Setting) -> Option<()>),
    PixelSpec(fn(&mut PixelSpec, Setting)),
    /// Gets one crop's patches, as patches x channels x frames x y x x, and their grid.
    Patches(fn(Tensor, Size, Packing, Setting) -> Tensor),
    /// The tower's first step, which embeds the patches.
    TowerInput(fn(&mut Tower, Setting)),
    TowerBlock(fn(&mut EncoderBlock, Setting)),
    Projector(fn(&mut Tower, Setting)),
    /// The projector, and the rows that the text model takes from it after the `pooled` tap.
    ImageRows(fn(&mut Tower, Setting), fn(Tensor, Setting) -> Tensor),
    /// Gets the positions of the prompt and of the decode steps, and how many are the prompt's.
    Positions(fn(&mut [Position], usize, &[Crop], Setting)),
    /// Gets what is added after one layer, with a row for each prompt row.
    Deepstack(fn(Tensor, Setting) -> Tensor),
    Norm(fn(&mut NormSpec, NormPlace, Setting)),
    Layer(fn(&mut DecoderLayer, Setting) -> Option<()>),
    /// Runs at the start of each chunk, in the layers whose mixer passes the test.
    Cache(fn(&Mixer) -> bool, fn(&mut LayerCache)),
    /// Gets what a linear attention layer takes back from a prefix cache.
    Restore(fn(&mut LayerCache)),
    /// Gets the digest of the pictures, as a prefix cache's key holds it.
    CacheKey(fn(&mut u64)),
    Head(fn(&mut TextModel)),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NormPlace {
    /// Before a block or the head.
    Residual,
    QueriesAndKeys,
    DeltaOutput,
}

impl Fault {
    pub fn applies_to(&self, model: &Model) -> bool {
        (self.needs.holds)(model)
    }

    /// The layers that `@LAYERS` can name: the tower's for a fault in its blocks, and the text model's otherwise.
    pub fn layers_in(&self, model: &Model) -> Vec<usize> {
        let tower = model.vision.as_ref().map(|vision| &vision.tower);
        let those = |has: &dyn Fn(&DecoderLayer) -> bool| {
            model.text.layers.iter().filter(|layer| has(layer)).map(|layer| layer.index).collect()
        };
        match self.edit {
            Edit::TowerBlock(_) => (0..tower.map_or(0, |tower| tower.blocks.len())).collect(),
            Edit::Deepstack(_) => (0..tower.map_or(0, |tower| tower.deepstack.len())).collect(),
            Edit::Positions(_) => those(&|layer| matches!(layer.mixer, Mixer::Attention(_))),
            Edit::Norm(_) => those(&|_| true),
            Edit::Layer(edit) => those(&|layer| edit(&mut layer.clone(), self.default_setting(model, 0)).is_some()),
            Edit::Cache(has_cache, _) => those(&|layer| has_cache(&layer.mixer)),
            Edit::Restore(_) => those(&|layer| matches!(layer.mixer, Mixer::Delta(_))),
            _ => Vec::new(),
        }
    }

    /// Such a fault may change the crops' grids, which every later step depends on.
    pub fn shapes_pictures(&self) -> bool {
        matches!(self.edit, Edit::Picture(_) | Edit::Layout(_))
    }

    /// For a fault in the norms, the final norm counts as the layer after the last.
    pub fn final_norm(&self, model: &Model) -> Option<usize> {
        matches!(self.edit, Edit::Norm(_)).then_some(model.text.layers.len())
    }

    /// `chunk` is the run's chunk size, or 0.
    pub fn default_setting(&self, model: &Model, chunk: usize) -> Setting {
        let setting = Setting { form: self.forms.first().copied().unwrap_or_default(), ..Setting::default() };
        let number = match self.values {
            Values::None => return setting,
            Values::Names(names) => return Setting { name: names[0], ..setting },
            Values::Scale(scale) => scale.usual[usize::from(Some(scale.usual[0]) == (scale.healthy)(model))],
            Values::Rows(rows) => rows as f64,
            Values::Chunk => Some(chunk).filter(|&chunk| chunk > 0).unwrap_or(DEFAULT_CHUNK) as f64,
            Values::Offset(offset) => offset as f64,
        };
        Setting { number, ..setting }
    }
}

/// For a chunk fault in a run that has no `--chunk`.
const DEFAULT_CHUNK: usize = 64;
