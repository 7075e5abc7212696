use anyhow::Result;
use serde::Deserialize;
use tch::Tensor;

use super::Linear;
use crate::rounding::Rounding;
use crate::weights::Scope;

/// By the names that transformers' configs use.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(alias = "swish")]
    Silu,
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_new", alias = "gelu_fast")]
    GeluTanh,
    QuickGelu,
    Relu,
}

impl Activation {
    /// Works in place: this is the widest tensor in a layer.
    pub fn apply(self, mut x: Tensor) -> Tensor {
        match self {
            Self::Silu => x.silu_(),
            Self::Gelu => x.gelu_("none"),
            Self::GeluTanh => x.gelu_("tanh"),
            Self::QuickGelu => (&x * 1.702).sigmoid() * x,
            Self::Relu => x.relu_(),
        }
    }
}

/// `down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`.
#[derive(Clone)]
pub struct Mlp {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

impl Mlp {
    pub fn load_gated(scope: &Scope, width: i64, inner: i64, bias: bool, activation: Activation) -> Result<Self> {
        Ok(Self {
            gate: Some(Linear::load(&scope.at("gate_proj"), width, inner, bias)?),
            up: Linear::load(&scope.at("up_proj"), width, inner, bias)?,
            down: Linear::load(&scope.at("down_proj"), inner, width, bias)?,
            activation,
        })
    }

    /// Two layers with biases, whose widths are those of the input, the middle and the output.
    pub fn load_plain(scope: &Scope, names: [&str; 2], widths: [i64; 3], activation: Activation) -> Result<Self> {
        Ok(Self {
            gate: None,
            up: Linear::load(&scope.at(names[0]), widths[0], widths[1], true)?,
            down: Linear::load(&scope.at(names[1]), widths[1], widths[2], true)?,
            activation,
        })
    }

    pub fn forward(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let activate = |x| rounding.value(self.activation.apply(x));
        let up = self.up.forward(x, rounding);
        let inner = match &self.gate {
            Some(gate) => rounding.value(activate(gate.forward(x, rounding)).g_mul_(&up)),
            None => activate(up),
        };
        self.down.forward(&inner, rounding)
    }
}
