//! Softmax attention, for text models and towers alike.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::kv_cache::KvCache;
use super::{Linear, NormSpec, Qkv, QkvHook, RmsNorm, Rope};
use crate::rounding::Rounding;
use crate::tensors::table;
use crate::weights::Scope;

/// A mask is made for this many rows at a time, or its size would grow with the square of the prompt.
const MASK_ROWS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttentionSpec {
    pub heads: i64,
    pub kv_heads: i64,
    pub head_dim: i64,
    pub scale: f64,
    /// Within each head, the query projection holds the query and then a gate on the result.
    pub gated: bool,
    /// How many rows a row sees, itself included.
    pub window: Option<i64>,
}

impl AttentionSpec {
    pub fn new(heads: i64, kv_heads: i64, head_dim: i64) -> Self {
        Self { heads, kv_heads, head_dim, scale: (head_dim as f64).powf(-0.5), gated: false, window: None }
    }
}

/// Which rows a row attends to.
pub enum Reach<'a> {
    /// Those up to itself, after the ones in the cache.
    Causal(&'a mut KvCache),
    /// Those of its own run of rows.
    Segments(Segments),
}

/// Runs of rows that attend only among themselves.
pub struct Segments {
    pub lengths: Vec<i64>,
    /// A mask: for each row, whether it can be attended to.
    pub visible: Option<Vec<bool>>,
}

#[derive(Clone)]
pub struct Attention {
    pub spec: AttentionSpec,
    pub q: Linear,
    pub k: Linear,
    pub v: Linear,
    pub out: Linear,
    pub qk_norm: Option<[RmsNorm; 2]>,
    pub rope: Option<Rope>,
    pub qkv_hooks: Vec<QkvHook>,
    /// Rewrites the segments, which are a tower's mask.
    pub mask_hook: Option<fn(Segments) -> Segments>,
}

impl Attention {
    pub fn new(spec: AttentionSpec, [q, k, v]: [Linear; 3], out: Linear) -> Self {
        Self { spec, q, k, v, out, qk_norm: None, rope: None, qkv_hooks: Vec::new(), mask_hook: None }
    }

    /// The usual `q_proj`, `k_proj` and `v_proj`, and an output projection of the given name.
    pub fn load(scope: &Scope, width: i64, spec: AttentionSpec, bias: bool, out: (&str, bool)) -> Result<Self> {
        let project = |name, heads: i64| Linear::load(&scope.at(name), width, heads * spec.head_dim, bias);
        let q = project("q_proj", if spec.gated { 2 * spec.heads } else { spec.heads })?;
        let qkv = [q, project("k_proj", spec.kv_heads)?, project("v_proj", spec.kv_heads)?];
        Ok(Self::new(spec, qkv, Linear::load(&scope.at(out.0), spec.heads * spec.head_dim, width, out.1)?))
    }

    pub fn load_qk_norm(&mut self, scope: &Scope, norm: NormSpec) -> Result<()> {
        let load = |name| RmsNorm::load(&scope.at(name), self.spec.head_dim, norm);
        self.qk_norm = Some([load("q_norm")?, load("k_norm")?]);
        Ok(())
    }

    /// `positions` is rows x 3; only a rope needs it.
    pub fn forward(&self, x: &Tensor, positions: Option<&Tensor>, reach: Reach, rounding: Rounding) -> Tensor {
        let (mut qkv, gate) = self.project(x, rounding);
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            (qkv.q, qkv.k) = (q_norm.forward(&qkv.q, rounding), k_norm.forward(&qkv.k, rounding));
        }
        if let Some((rope, positions)) = self.rope.as_ref().zip(positions) {
            let rotation = rope.at(positions, rounding);
            (qkv.q, qkv.k) = (rotation.apply(&qkv.q, rounding), rotation.apply(&qkv.k, rounding));
        }
        let qkv = qkv.through(&self.qkv_hooks, rounding);
        let mut mixed = rounding.value(match reach {
            Reach::Causal(cache) => self.attend_causally(&qkv, cache),
            Reach::Segments(segments) => self.attend_in_segments(&qkv, segments),
        });
        if let Some(gate) = gate {
            mixed = rounding.value(mixed * rounding.value(gate.sigmoid()));
        }
        self.out.forward(&mixed.flatten(1, 2), rounding)
    }

    /// Every query attends to every key, and the three come from different rows.
    pub fn across(&self, [q, k, v]: [&Tensor; 3], rounding: Rounding) -> Tensor {
        let by_head = |(linear, x): (&Linear, _)| {
            linear.forward(x, rounding).unflatten(1, [-1, self.spec.head_dim]).transpose(0, 1).unsqueeze(0)
        };
        let mixed = self.attend([(&self.q, q), (&self.k, k), (&self.v, v)].map(by_head), None, false);
        self.out.forward(&rounding.value(mixed).squeeze_dim(0).flatten(1, 2), rounding)
    }

    /// The kernel that libtorch picks for this many rows on this device.
    pub fn kernel(&self, rows: i64, is_masked: bool, device: Device) -> &'static str {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = self.spec;
        let [q, k] = [heads, kv_heads].map(|heads| Tensor::empty([1, heads, rows, head_dim], (Kind::Float, device)));
        let mask = is_masked.then(|| table(&vec![true; rows as usize], &q).view([1, 1, 1, rows]));
        match Tensor::f_internal_fused_sdp_choice(&q, &k, &k, mask, 0.0, false, None, heads != kv_heads) {
            Ok(0) => "math",
            Ok(1) => "flash",
            Ok(2) => "memory-efficient",
            Ok(3) => "cuDNN",
            _ => "the device's own",
        }
    }

    fn project(&self, x: &Tensor, rounding: Rounding) -> (Qkv, Option<Tensor>) {
        let AttentionSpec { heads, kv_heads, head_dim, gated, .. } = self.spec;
        let by_head = |linear: &Linear, heads: i64| linear.forward(x, rounding).unflatten(1, [heads, -1]);
        let q = by_head(&self.q, heads);
        let gate = gated.then(|| q.narrow(2, head_dim, head_dim));
        (Qkv { q: q.narrow(2, 0, head_dim), k: by_head(&self.k, kv_heads), v: by_head(&self.v, kv_heads) }, gate)
    }

    fn attend_causally(&self, qkv: &Qkv, cache: &mut KvCache) -> Tensor {
        let q = qkv.q.transpose(0, 1).unsqueeze(0);
        let [k, v] = cache.append(&qkv.k.transpose(0, 1), &qkv.v.transpose(0, 1)).map(|side| side.unsqueeze(0));
        let (rows, seen) = (q.size()[2], k.size()[2]);
        let window = self.spec.window.filter(|&window| window < seen);
        // The kernel's own causal mask starts at the top left, so it suits only a first call.
        if window.is_none() && (rows == 1 || rows == seen) {
            return self.attend([q, k, v], None, rows > 1).squeeze_dim(0);
        }
        let blocks = (0..rows).step_by(MASK_ROWS).map(|first| {
            let (count, earlier) = ((rows - first).min(MASK_ROWS as i64), seen - rows + first);
            let causal = Tensor::ones([count, earlier + count], (Kind::Bool, q.device())).tril(earlier);
            let mask = window.map_or(causal.shallow_clone(), |window| causal.triu(earlier + 1 - window));
            let [k, v] = [&k, &v].map(|side| side.narrow(2, 0, earlier + count));
            self.attend([q.narrow(2, first, count), k, v], Some(&mask), false).squeeze_dim(0)
        });
        Tensor::cat(&blocks.collect::<Vec<_>>(), 0)
    }

    /// Neighbouring segments of one length run as a batch, so no mask is needed to keep them apart.
    fn attend_in_segments(&self, qkv: &Qkv, segments: Segments) -> Tensor {
        let Segments { lengths, visible } = self.mask_hook.unwrap_or(std::convert::identity)(segments);
        let visible = visible.map(|visible| table(&visible, &qkv.q).view([-1, 1, 1]));
        let mut start = 0;
        let batches = lengths.chunk_by(i64::eq).map(|batch| {
            let (count, length) = (batch.len() as i64, batch[0]);
            let cut =
                |side: &Tensor| side.narrow(0, start, count * length).unflatten(0, [count, length]).transpose(1, 2);
            let mask = visible.as_ref().map(|visible| cut(visible).transpose(2, 3).contiguous());
            let mixed = self.attend([&qkv.q, &qkv.k, &qkv.v].map(cut), mask.as_ref(), false);
            start += count * length;
            mixed.flatten(0, 1)
        });
        Tensor::cat(&batches.collect::<Vec<_>>(), 0)
    }

    /// From batch x heads x rows x channels to batch x rows x heads x channels.
    fn attend(&self, [q, k, v]: [Tensor; 3], mask: Option<&Tensor>, causal: bool) -> Tensor {
        let grouped = q.size()[1] != k.size()[1];
        Tensor::scaled_dot_product_attention(&q, &k, &v, mask, 0.0, causal, self.spec.scale, grouped).transpose(1, 2)
    }
}
