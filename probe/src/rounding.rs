//! Low precision, emulated in f32: CPUs multiply f32 ten times faster than they do bf16.

use std::cell::RefCell;

use layerbisect_dump::Precision;
use tch::kind::INT64_CPU;
use tch::{Kind, Tensor};

/// The weights that share one scale in llama.cpp's Q8_0 and Q4_0.
const BLOCK: i64 = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rounding {
    precision: Precision,
    /// Set for a draw of noise: a factor between 1 and 2 that moves the grid to which values are rounded.
    stretch: Option<f64>,
}

impl Rounding {
    pub const EXACT: Self = Self::to(Precision::F32);

    pub const fn to(precision: Precision) -> Self {
        Self { precision, stretch: None }
    }

    /// Errors of the size that `precision` makes, but other ones for each `draw`, as another engine's would be.
    pub fn noise(precision: Precision, draw: usize) -> Self {
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        Self { precision, stretch: Some(1.0 + (GOLDEN_RATIO * (draw + 1) as f64).fract()) }
    }

    /// Engines leave the tower unquantised.
    pub fn in_tower(self) -> Self {
        Self { precision: self.precision.min(Precision::Bf16), ..self }
    }

    pub fn is_repeatable(self) -> bool {
        self.stretch.is_none()
    }

    pub fn keeps_bf16_weights(self) -> bool {
        matches!(self.precision, Precision::F32 | Precision::Bf16)
    }

    /// The result of one operation.
    pub fn value(self, x: Tensor) -> Tensor {
        match self.stretch {
            Some(stretch) if self.half_kind().is_some() => self.small_weight(x / stretch) * stretch,
            _ => self.small_weight(x),
        }
    }

    /// A weight that quantisation leaves alone.
    pub fn small_weight(self, weight: Tensor) -> Tensor {
        self.half_kind().map_or(weight.shallow_clone(), |kind| weight.to_kind(kind).to_kind(Kind::Float))
    }

    /// A linear layer's matrix, or rows of the embedding table.
    pub fn matrix(self, weight: Tensor) -> Tensor {
        match (self.precision, self.stretch) {
            (Precision::Q8, None) => by_blocks(&weight, |blocks| eight_bits(blocks, 127.0)),
            (Precision::Q4, None) => by_blocks(&weight, four_bits),
            (Precision::Q8, Some(_)) => by_blocks(&weight, |blocks| with_noise(blocks, 127.0)),
            (Precision::Q4, Some(_)) => by_blocks(&weight, |blocks| with_noise(blocks, 8.0)),
            _ => self.small_weight(weight),
        }
    }

    /// What a linear layer multiplies. Quantised kernels round it to 8 bits first.
    pub fn linear_input(self, x: &Tensor) -> Tensor {
        match (self.precision.is_quantised(), self.stretch) {
            (false, _) => x.shallow_clone(),
            (true, None) => by_blocks(x, |blocks| eight_bits(blocks, 127.0)),
            (true, Some(stretch)) => by_blocks(x, |blocks| eight_bits(blocks, 112.0 + 10.0 * stretch)),
        }
    }

    fn half_kind(self) -> Option<Kind> {
        match self.precision {
            Precision::F16 => Some(Kind::Half),
            Precision::Bf16 => Some(Kind::BFloat16),
            _ => None,
        }
    }
}

/// Applies `round` to the last axis in blocks. A short last block is padded with zeros, which change no scale.
fn by_blocks(x: &Tensor, round: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let width = *x.size().last().expect("a matrix");
    let padded = if width % BLOCK == 0 { x.shallow_clone() } else { x.constant_pad_nd([0, BLOCK - width % BLOCK]) };
    round(&padded.reshape([-1, BLOCK])).reshape(padded.size()).narrow(-1, 0, width)
}

fn eight_bits(blocks: &Tensor, levels: f64) -> Tensor {
    let step = blocks.abs().amax(-1, true) / levels;
    (blocks / step.clamp_min(f64::from(f32::MIN_POSITIVE))).round() * as_f16(&step)
}

/// The block's largest value, whatever its sign, maps to -8.
fn four_bits(blocks: &Tensor) -> Tensor {
    let step = blocks.gather(-1, &blocks.abs().argmax(-1, true), false) / -8.0;
    let levels = (blocks / step.masked_fill(&step.eq(0.0), 1.0) + 0.5).floor().clamp_max(7.0);
    levels * as_f16(&step)
}

fn with_noise(blocks: &Tensor, levels: f64) -> Tensor {
    let step = blocks.abs().amax(-1, true) / levels;
    blocks.addcmul(&uniform_like(blocks), &step)
}

/// Values between -1/2 and 1/2, cut from a pool at a random place: drawing them anew takes longer than the layer does.
fn uniform_like(x: &Tensor) -> Tensor {
    const PLACES: i64 = 1 << 16;
    thread_local!(static POOL: RefCell<Tensor> = RefCell::new(Tensor::from_slice::<f32>(&[])));
    let count = x.numel() as i64;
    let place = Tensor::randint(PLACES, [], INT64_CPU).int64_value(&[]);
    POOL.with_borrow_mut(|pool| {
        let missing = count + PLACES - pool.size()[0];
        if missing > 0 {
            *pool = Tensor::cat(&[pool.to_device(x.device()), Tensor::rand(missing, (x.kind(), x.device())) - 0.5], 0);
        }
        pool.narrow(0, place, count).view_as(x)
    })
}

fn as_f16(scale: &Tensor) -> Tensor {
    scale.to_kind(Kind::Half).to_kind(Kind::Float)
}
