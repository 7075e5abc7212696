use anyhow::Result;
use tch::Tensor;

use crate::rounding::Rounding;
use crate::weights::{Scope, Weight};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NormSpec {
    pub eps: f64,
    /// The norm scales by `offset + weight`.
    pub offset: f64,
}

#[derive(Clone)]
pub struct RmsNorm {
    pub spec: NormSpec,
    weight: Weight,
}

impl RmsNorm {
    pub fn load(scope: &Scope, width: i64, spec: NormSpec) -> Result<Self> {
        Ok(Self { spec, weight: scope.get("weight", &[width])? })
    }

    pub fn forward(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let inverse_rms = (x.square().mean_dim(-1, true, None) + self.spec.eps).rsqrt();
        let weight = self.weight.values(rounding);
        let scale = if self.spec.offset == 0.0 { weight } else { weight + self.spec.offset };
        rounding.value((x * inverse_rms).g_mul_(&scale))
    }
}

#[derive(Clone)]
pub struct LayerNorm {
    eps: f64,
    weight: Weight,
    bias: Weight,
}

impl LayerNorm {
    pub fn load(scope: &Scope, width: i64, eps: f64) -> Result<Self> {
        Ok(Self { eps, weight: scope.get("weight", &[width])?, bias: scope.get("bias", &[width])? })
    }

    pub fn forward(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let (weight, bias) = (self.weight.values(rounding), self.bias.values(rounding));
        rounding.value(x.layer_norm(weight.size(), Some(&weight), Some(&bias), self.eps, false))
    }
}
