use anyhow::Result;
use tch::Tensor;

use crate::rounding::Rounding;
use crate::weights::{Scope, Weight};

#[derive(Clone)]
pub struct Linear {
    /// Outputs x inputs.
    pub weight: Weight,
    pub bias: Option<Weight>,
    /// The largest output that the arithmetic can hold, if that is a limit. Larger ones become infinite.
    pub ceiling: Option<f64>,
}

impl Linear {
    pub fn new(weight: Weight, bias: Option<Weight>) -> Self {
        Self { weight, bias, ceiling: None }
    }

    pub fn load(scope: &Scope, inputs: i64, outputs: i64, bias: bool) -> Result<Self> {
        let weight = scope.get("weight", &[outputs, inputs])?;
        Ok(Self::new(weight, bias.then(|| scope.get("bias", &[outputs])).transpose()?))
    }

    /// The same edit to the weight and the bias, which suits any edit along the outputs.
    pub fn derive(&self, edit: impl Fn(Tensor) -> Tensor + Clone + 'static) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.derive(edit.clone()));
        Self { weight: self.weight.derive(edit), bias, ceiling: self.ceiling }
    }

    /// Splits a fused layer into equal parts.
    pub fn split<const PARTS: usize>(&self) -> [Self; PARTS] {
        std::array::from_fn(|part| self.derive(move |fused| fused.chunk(PARTS as i64, 0).swap_remove(part)))
    }

    pub fn is_square(&self) -> bool {
        matches!(self.weight.shape()[..], [outputs, inputs] if outputs == inputs)
    }

    pub fn forward(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let mut y = self.weight.multiply(&rounding.linear_input(x, self.weight.kernel()), rounding);
        if let Some(bias) = &self.bias {
            y += bias.values(rounding);
        }
        if let Some(ceiling) = self.ceiling {
            y = y.where_self(&y.abs().le(ceiling), &(&y * f64::INFINITY));
        }
        rounding.value(y)
    }
}
