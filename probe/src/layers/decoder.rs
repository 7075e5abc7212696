//! One text layer: a block that mixes the rows, then an MLP, each behind a norm and added to the residual.

use anyhow::Result;
use layerbisect_dump::{Part, Site};
use tch::Tensor;

use super::delta_net::DeltaState;
use super::kv_cache::KvCache;
use super::{Attention, DeltaNet, Mlp, Reach, RmsNorm, Taps};
use crate::rounding::Rounding;

#[derive(Clone)]
pub enum Mixer {
    Attention(Attention),
    Delta(DeltaNet),
}

#[derive(Clone)]
pub struct DecoderLayer {
    pub index: usize,
    pub mixer_norm: RmsNorm,
    pub mixer: Mixer,
    pub mlp_norm: RmsNorm,
    pub mlp: Mlp,
}

/// What a layer remembers of earlier rows. Its mixer uses one of the two.
#[derive(Default)]
pub struct LayerCache {
    pub kv: KvCache,
    pub delta: DeltaState,
}

impl LayerCache {
    /// A copy that later rows leave as it is.
    pub fn snapshot(&self) -> Self {
        let [conv, recurrent] = [&self.delta.conv, &self.delta.recurrent].map(|state| state.as_ref().map(Tensor::copy));
        Self { kv: self.kv.snapshot(), delta: DeltaState { conv, recurrent } }
    }
}

impl DecoderLayer {
    pub fn forward(
        &self,
        x: &Tensor,
        positions: &Tensor,
        cache: &mut LayerCache,
        rounding: Rounding,
        taps: &mut dyn Taps,
    ) -> Result<Tensor> {
        let mut tap = |part, rows| taps.tap(Site::Layer(self.index, part), rows);
        let normed = self.mixer_norm.forward(x, rounding);
        let mixed = match &self.mixer {
            Mixer::Attention(layer) => layer.forward(&normed, Some(positions), Reach::Causal(&mut cache.kv), rounding),
            Mixer::Delta(layer) => layer.forward(&normed, &mut cache.delta, rounding),
        };
        let x = rounding.value(x + tap(Part::Attn, mixed)?);
        let fed = self.mlp.forward(&self.mlp_norm.forward(&x, rounding), rounding);
        let x = rounding.value(x + tap(Part::Mlp, fed)?);
        tap(Part::Out, x)
    }

    pub fn attention(&mut self) -> Option<&mut Attention> {
        match &mut self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Delta(_) => None,
        }
    }

    pub fn delta_net(&mut self) -> Option<&mut DeltaNet> {
        match &mut self.mixer {
            Mixer::Attention(_) => None,
            Mixer::Delta(delta_net) => Some(delta_net),
        }
    }
}
