//! Gated DeltaNet: linear attention with a short convolution and a recurrent state.

use anyhow::Result;
use tch::Tensor;

use super::{Activation, Linear, NormSpec, Qkv, QkvHook, RmsNorm};
use crate::rounding::Rounding;
use crate::tensors::sum_last;
use crate::weights::{Scope, Weight};

/// How many rows one triangular solve handles.
const BLOCK_ROWS: i64 = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DeltaSpec {
    pub key_heads: i64,
    pub key_dim: i64,
    pub value_heads: i64,
    pub value_dim: i64,
    pub conv_width: i64,
    pub activation: Activation,
    /// Added to the sum of squares when queries and keys are normalised.
    pub l2_eps: f64,
}

#[derive(Clone)]
pub struct DeltaNet {
    pub spec: DeltaSpec,
    qkv: Linear,
    z: Linear,
    a: Linear,
    b: Linear,
    conv: Weight,
    pub a_log: Weight,
    dt_bias: Weight,
    pub norm: RmsNorm,
    out: Linear,
    pub qkv_hooks: Vec<QkvHook>,
}

#[derive(Default)]
pub struct DeltaState {
    /// The last inputs of the convolution.
    pub conv: Option<Tensor>,
    /// Heads x key channels x value channels.
    pub recurrent: Option<Tensor>,
}

impl DeltaNet {
    pub fn load(scope: &Scope, width: i64, spec: DeltaSpec, eps: f64) -> Result<Self> {
        let values = spec.value_heads * spec.value_dim;
        let channels = 2 * spec.key_heads * spec.key_dim + values;
        let project = |name, outputs| Linear::load(&scope.at(name), width, outputs, false);
        let conv = scope.get("conv1d.weight", &[channels, 1, spec.conv_width])?;
        Ok(Self {
            spec,
            qkv: project("in_proj_qkv", channels)?,
            z: project("in_proj_z", values)?,
            a: project("in_proj_a", spec.value_heads)?,
            b: project("in_proj_b", spec.value_heads)?,
            conv: conv.derive(|conv| conv.squeeze_dim(1).tr().contiguous()),
            a_log: scope.get("A_log", &[spec.value_heads])?,
            dt_bias: scope.get("dt_bias", &[spec.value_heads])?,
            norm: RmsNorm::load(&scope.at("norm"), spec.value_dim, NormSpec { eps, offset: 0.0 })?,
            out: Linear::load(&scope.at("out_proj"), values, width, false)?,
            qkv_hooks: Vec::new(),
        })
    }

    pub fn forward(&self, x: &Tensor, state: &mut DeltaState, rounding: Rounding) -> Tensor {
        let convolved = self.convolve(&self.qkv.forward(x, rounding), &mut state.conv, rounding);
        let qkv = self.split(&convolved).through(&self.qkv_hooks, rounding);
        let beta = rounding.value(self.b.forward(x, rounding).sigmoid());
        let step = (self.a.forward(x, rounding) + self.dt_bias.values(rounding)).softplus();
        let log_decay = -self.a_log.values(rounding).exp() * step;
        let mixed = rounding.value(self.recur(&qkv, &beta, &log_decay, &mut state.recurrent));
        let gate = self.z.forward(x, rounding).silu().view_as(&mixed);
        self.out.forward(&rounding.value(self.norm.forward(&mixed, rounding) * gate).flatten(1, 2), rounding)
    }

    /// Causal and per channel: a weighted sum of each row and the few before it.
    fn convolve(&self, x: &Tensor, history: &mut Option<Tensor>, rounding: Rounding) -> Tensor {
        let (rows, past) = (x.size()[0], self.spec.conv_width - 1);
        let padded = match history {
            Some(history) => Tensor::cat(&[history, x], 0),
            None => x.constant_pad_nd([0, 0, past, 0]),
        };
        *history = Some(padded.narrow(0, rows, past).copy());
        let taps = self.conv.values(rounding);
        let first = padded.narrow(0, 0, rows) * taps.get(0);
        let sum = (1..=past).fold(first, |mut sum, tap| sum.addcmul_(&padded.narrow(0, tap, rows), &taps.get(tap)));
        rounding.value(self.spec.activation.apply(rounding.value(sum)))
    }

    fn split(&self, convolved: &Tensor) -> Qkv {
        let DeltaSpec { key_heads, key_dim, value_heads, value_dim, l2_eps, .. } = self.spec;
        let keys = key_heads * key_dim;
        let unit = |start| {
            let heads = convolved.narrow(1, start, keys).unflatten(1, [key_heads, key_dim]);
            (sum_last(&heads.square(), true) + l2_eps).rsqrt() * heads
        };
        let v = convolved.narrow(1, 2 * keys, value_heads * value_dim).unflatten(1, [value_heads, value_dim]);
        Qkv { q: unit(0) / (key_dim as f64).sqrt(), k: unit(keys), v }
    }

    fn recur(&self, qkv: &Qkv, beta: &Tensor, log_decay: &Tensor, state: &mut Option<Tensor>) -> Tensor {
        let DeltaSpec { value_heads, key_dim, value_dim, .. } = self.spec;
        // This copies only where there are fewer key heads.
        let per_value_head =
            |side: &Tensor| side.unsqueeze(2).expand([-1, -1, value_heads / side.size()[1], -1], false).flatten(1, 2);
        let sides =
            [&per_value_head(&qkv.q), &per_value_head(&qkv.k), &qkv.v, &beta.unsqueeze(2), &log_decay.unsqueeze(2)]
                .map(|side| side.transpose(0, 1).split(BLOCK_ROWS, 1));
        let state = state
            .get_or_insert_with(|| beta.new_zeros([value_heads, key_dim, value_dim], (beta.kind(), beta.device())));
        let blocks = (0..sides[0].len()).map(|block| delta_rule(sides.each_ref().map(|side| &side[block]), state));
        Tensor::cat(&blocks.map(|block| block.transpose(0, 1)).collect::<Vec<_>>(), 0)
    }
}

/// One block of rows, each input being heads x rows x channels.
///
/// Row by row the rule is `S = exp(g) S; u = beta (v - Sᵀk); S += k uᵀ; out = Sᵀq`. Each correction `u` depends on the
/// earlier ones linearly, so a block's corrections are the solution of one unit triangular system.
fn delta_rule([q, k, v, beta, log_decay]: [&Tensor; 5], state: &mut Tensor) -> Tensor {
    let since_start = log_decay.cumsum(1, None);
    // The upper triangle is cleared before `exp` too, where it would overflow.
    let between = (&since_start - since_start.transpose(1, 2)).tril(0).exp().tril(0);
    let (decay, keys) = (since_start.exp(), k.transpose(1, 2));

    let interactions = k.matmul(&keys).g_mul_(&(&between * beta));
    let surprises = (v - k.matmul(state).g_mul_(&decay)).g_mul_(beta);
    let corrections = interactions.linalg_solve_triangular(&surprises, false, true, true);

    // Zero times NaN is NaN, so a row that blows up is kept out of the product, or it would spoil the rows before it.
    let nan_from_there_on = (sum_last(&corrections, true) * 0.0).cumsum(1, None);
    let scores = q.matmul(&keys).g_mul_(&between).tril_(0);
    let mut out = q.matmul(state).g_mul_(&(&decay + nan_from_there_on));
    _ = out.baddbmm_(&scores, &corrections.nan_to_num(0.0, 0.0, 0.0));
    let until_end = between.narrow(1, -1, 1);
    *state = (&*state * decay.narrow(1, -1, 1)).baddbmm_(&(keys * until_end), &corrections);
    out
}
