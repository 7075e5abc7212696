//! What a model must have for a fault to be possible in it.

use crate::inputs::PositionScheme;
use crate::layers::{Attention, DeltaSpec, KeyCode, Mixer};
use crate::models::Model;

#[derive(Clone, Copy)]
pub struct Need {
    /// Completes "models with ...".
    pub what: &'static str,
    pub holds: fn(&Model) -> bool,
}

pub const ANY: Need = Need { what: "any design", holds: |_| true };
pub const TOWER: Need = Need { what: "a tower", holds: |model| model.vision.is_some() };
pub const SLICES: Need = Need {
    what: "slices or tiles",
    holds: |model| model.vision.as_ref().is_some_and(|vision| vision.positions != PositionScheme::Grid),
};
pub const SQUARE_PROJECTOR: Need = Need {
    what: "a square matrix in the projector",
    holds: |model| {
        model.vision.as_ref().is_some_and(|vision| vision.tower.clone().projections().any(|linear| linear.is_square()))
    },
};
pub const RESAMPLER: Need = Need { what: "a resampler", holds: |model| has_key_code(model, KeyCode::Place) };
pub const TEMPORAL_RESAMPLER: Need =
    Need { what: "a temporal resampler", holds: |model| has_key_code(model, KeyCode::Time) };
pub const DEEPSTACK: Need = Need {
    what: "deepstack",
    holds: |model| model.vision.as_ref().is_some_and(|vision| !vision.tower.deepstack.is_empty()),
};
pub const PLANES: Need = Need {
    what: "three position planes",
    holds: |model| model.vision.as_ref().is_some_and(|vision| vision.positions != PositionScheme::Count),
};
pub const PARTIAL_ROPE: Need = Need {
    what: "a rope on part of each head",
    holds: |model| {
        let pairs = |attention: &Attention| attention.rope.as_ref().map(|rope| rope.spec().planes.len() as i64);
        attentions(model).any(|attention| pairs(attention).is_some_and(|pairs| 2 * pairs < attention.spec.head_dim))
    },
};
pub const QK_NORM: Need =
    Need { what: "a q/k norm", holds: |model| attentions(model).any(|attention| attention.qk_norm.is_some()) };
pub const GATED_ATTENTION: Need =
    Need { what: "gated attention", holds: |model| attentions(model).any(|attention| attention.spec.gated) };
pub const GROUPED_HEADS: Need = Need {
    what: "several key heads, each shared",
    holds: |model| attentions(model).any(|attention| (2..attention.spec.heads).contains(&attention.spec.kv_heads)),
};
pub const OFFSET_NORMS: Need =
    Need { what: "norms that scale by 1+w", holds: |model| model.text.layers[0].mlp_norm.spec.offset != 0.0 };
pub const DELTA_NET: Need = Need { what: "linear attention", holds: |model| delta_nets(model).next().is_some() };
pub const GROUPED_DELTA_HEADS: Need = Need {
    what: "linear attention with more value heads than key heads",
    holds: |model| delta_nets(model).any(|spec| (2..spec.value_heads).contains(&spec.key_heads)),
};
pub const OWN_HEAD: Need =
    Need { what: "an untied head", holds: |model| !model.text.head.linear.weight.is(&model.text.embedding) };

fn has_key_code(model: &Model, code: KeyCode) -> bool {
    model.vision.iter().flat_map(|vision| &vision.tower.resampler).any(|resampler| resampler.codes.contains(&code))
}

pub fn attentions(model: &Model) -> impl Iterator<Item = &Attention> {
    model.text.layers.iter().filter_map(|layer| match &layer.mixer {
        Mixer::Attention(attention) => Some(attention),
        Mixer::Delta(_) => None,
    })
}

fn delta_nets(model: &Model) -> impl Iterator<Item = DeltaSpec> {
    model.text.layers.iter().filter_map(|layer| match &layer.mixer {
        Mixer::Attention(_) => None,
        Mixer::Delta(delta_net) => Some(delta_net.spec),
    })
}
