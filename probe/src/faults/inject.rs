//! A set of faults, and the model that they make of a healthy one.

use std::collections::BTreeSet;
use std::fmt;

use layerbisect_dump::words::ranges;

use super::{Edit, Fault, NormPlace, Setting, Values};
use crate::layers::{DecoderLayer, Mixer};
use crate::models::{Model, Vision};

#[derive(Clone)]
pub struct Injection {
    pub fault: &'static Fault,
    pub setting: Setting,
    /// `None` is everywhere. A position fault that names layers acts inside them, and leaves the `positions` tap right.
    pub layers: Option<BTreeSet<usize>>,
}

impl Injection {
    pub(super) fn covers(&self, layer: usize) -> bool {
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

    pub fn those(&self, keep: impl Fn(&Injection) -> bool) -> Self {
        Self(self.0.iter().filter(|injection| keep(injection)).cloned().collect())
    }

    pub(super) fn edits(&self) -> impl Iterator<Item = (Edit, &Injection)> {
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

    pub fn edits_cache_key(&self) -> bool {
        self.edits().any(|(edit, _)| matches!(edit, Edit::CacheKey(_)))
    }

    /// A fault in restoring a prefix pretends that its number of rows came from a cache. With a real one, it needn't.
    pub fn use_real_prefix_cache(&mut self) {
        for injection in self.0.iter_mut().filter(|injection| matches!(injection.fault.edit, Edit::Restore(_))) {
            injection.setting.number = 0.0;
        }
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
