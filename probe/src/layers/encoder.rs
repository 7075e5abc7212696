//! One tower layer.

use anyhow::Result;
use tch::Tensor;

use super::{Activation, Attention, AttentionSpec, LayerNorm, Linear, Mlp, Reach, Rope, Segments};
use crate::rounding::Rounding;
use crate::weights::Scope;

#[derive(Debug, Clone, Copy)]
pub struct EncoderSpec {
    pub width: i64,
    pub heads: i64,
    pub mlp_width: i64,
    pub eps: f64,
    pub activation: Activation,
}

impl EncoderSpec {
    fn attention(&self) -> AttentionSpec {
        AttentionSpec::new(self.heads, self.heads, self.width / self.heads)
    }

    pub fn load_norm(&self, scope: &Scope) -> Result<LayerNorm> {
        LayerNorm::load(scope, self.width, self.eps)
    }

    pub fn load_attention(&self, scope: &Scope) -> Result<Attention> {
        Attention::load(scope, self.width, self.attention(), true, ("out_proj", true))
    }

    fn load_mlp(&self, scope: &Scope, names: [&str; 2]) -> Result<Mlp> {
        Mlp::load_plain(scope, names, [self.width, self.mlp_width, self.width], self.activation)
    }
}

#[derive(Clone)]
pub struct EncoderBlock {
    attention_norm: LayerNorm,
    pub attention: Attention,
    mlp_norm: LayerNorm,
    pub mlp: Mlp,
}

impl EncoderBlock {
    /// SigLIP's layout, which Idefics and MiniCPM-V share.
    pub fn load(scope: &Scope, spec: &EncoderSpec) -> Result<Self> {
        Ok(Self {
            attention_norm: spec.load_norm(&scope.at("layer_norm1"))?,
            attention: spec.load_attention(&scope.at("self_attn"))?,
            mlp_norm: spec.load_norm(&scope.at("layer_norm2"))?,
            mlp: spec.load_mlp(&scope.at("mlp"), ["fc1", "fc2"])?,
        })
    }

    /// Qwen's layout, with one matrix for queries, keys and values, and a rope.
    pub fn load_fused(scope: &Scope, spec: &EncoderSpec, rope: Rope) -> Result<Self> {
        let qkv = Linear::load(&scope.at("attn.qkv"), spec.width, 3 * spec.width, true)?;
        let out = Linear::load(&scope.at("attn.proj"), spec.width, spec.width, true)?;
        Ok(Self {
            attention_norm: spec.load_norm(&scope.at("norm1"))?,
            attention: Attention { rope: Some(rope), ..Attention::new(spec.attention(), qkv.split(), out) },
            mlp_norm: spec.load_norm(&scope.at("norm2"))?,
            mlp: spec.load_mlp(&scope.at("mlp"), ["linear_fc1", "linear_fc2"])?,
        })
    }

    pub fn forward(&self, x: &Tensor, positions: &Tensor, crops: Segments, rounding: Rounding) -> Tensor {
        let normed = self.attention_norm.forward(x, rounding);
        let x = rounding.value(self.attention.forward(&normed, Some(positions), Reach::Segments(crops), rounding) + x);
        rounding.value(self.mlp.forward(&self.mlp_norm.forward(&x, rounding), rounding) + x)
    }
}
