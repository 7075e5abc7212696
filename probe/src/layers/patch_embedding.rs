use anyhow::Result;
use tch::Tensor;

use crate::rounding::Rounding;
use crate::weights::{Scope, Weight};

/// A convolution whose stride is its kernel.
///
/// A matrix product would do the same sums in another order. On flat parts of a picture they nearly cancel, and a
/// trained tower then grows that rounding to the size of our whole tolerance.
#[derive(Clone)]
pub struct PatchEmbedding {
    /// Outputs x (channels * frames) x patch x patch.
    weight: Weight,
    bias: Weight,
}

impl PatchEmbedding {
    /// `kernel` is channels x patch x patch, or channels x frames x patch x patch.
    pub fn load(scope: &Scope, kernel: &[i64], outputs: i64) -> Result<Self> {
        let weight = scope.get("weight", &[&[outputs], kernel].concat())?.derive(|weight| weight.flatten(1, -3));
        Ok(Self { weight, bias: scope.get("bias", &[outputs])? })
    }

    /// From one row of pixels for each patch.
    pub fn forward(&self, patches: &Tensor, rounding: Rounding) -> Tensor {
        let (weight, bias) = (self.weight.values(rounding), self.bias.values(rounding));
        let kernel = &weight.size()[1..];
        let strip = patches.unflatten(1, kernel).permute([1, 2, 0, 3]).flatten(2, 3).unsqueeze(0);
        // Plain `conv2d` would let a GPU round its inputs to TF32.
        let (stride, use_cudnn, allow_tf32) = (&kernel[1..], true, false);
        let embedded = strip.internal_convolution(
            &weight,
            Some(&bias),
            stride,
            [0, 0],
            [1, 1],
            false,
            [0, 0],
            1,
            false,
            true,
            use_cudnn,
            allow_tf32,
        );
        rounding.value(embedded.flatten(0, 2).tr().contiguous())
    }
}
