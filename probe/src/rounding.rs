//! Low precision, emulated in f32: CPUs multiply f32 ten times faster than they do bf16.

use std::cell::RefCell;

use layerbisect_dump::Precision;
use serde::Deserialize;
use tch::kind::INT64_CPU;
use tch::{Kind, Tensor};

/// The values that a quantised weight or activation can take.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub struct Grid {
    /// From zero to the largest value, in the smallest step.
    levels: f64,
    /// The bits of a float type, whose steps grow with the value.
    mantissa: Option<i32>,
    /// How many values share a scale, if not a whole row.
    block: Option<i64>,
    /// The smallest step, where calibration has fixed it.
    step: Option<f64>,
}

const INT8: Grid = Grid { levels: 127.0, mantissa: None, block: None, step: None };
const E4M3: Grid = Grid { levels: 448.0 * 512.0, mantissa: Some(3), ..INT8 };
const Q8_0: Grid = Grid { block: Some(32), ..INT8 };
const Q4_0: Grid = Grid { levels: 8.0, ..Q8_0 };

/// Each draw has a part of the bias that some engines' rounding has; see "Bias" in docs/explain.md. This is a 4-bit matrix's.
const SHRINKAGE: f64 = 0.003;
/// And this is a 16-bit product's, in its type's epsilon.
const TRUNCATION: f64 = 1.0 / 16.0;

/// How an engine multiplies by one of its quantised matrices, as far as its files say.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Kernel {
    inputs: Option<Grid>,
    /// Whether the model around it computes in 16 bits.
    pub is_half: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rounding {
    precision: Precision,
    /// The type of each operation's result.
    arithmetic: Precision,
    /// Set for a draw of noise: a factor between 1 and 2 that moves the grid to which values are rounded.
    stretch: Option<f64>,
}

impl Rounding {
    pub const EXACT: Self = Self::to(Precision::F32);

    pub const fn to(precision: Precision) -> Self {
        let arithmetic = if matches!(precision, Precision::F16 | Precision::Bf16) { precision } else { Precision::F32 };
        Self { precision, arithmetic, stretch: None }
    }

    /// Errors of the size that `precision` makes, but other ones for each `draw`, as another engine's would be.
    pub fn noise(precision: Precision, draw: usize) -> Self {
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        Self { stretch: Some(1.0 + (GOLDEN_RATIO * (draw + 1) as f64).fract()), ..Self::to(precision) }
    }

    /// With 16-bit arithmetic around the quantised matrices, as in a projector.
    pub fn in_half(self) -> Self {
        Self { arithmetic: self.precision.min(Precision::Bf16), ..self }
    }

    /// Engines leave the tower unquantised.
    pub fn in_tower(self) -> Self {
        Self { precision: self.precision.min(Precision::Bf16), ..self.in_half() }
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
        let Some(grid) = self.grid() else { return self.small_weight(weight) };
        self.small_weight(grid.by_blocks(&weight, |blocks| match (self.stretch, grid.mantissa) {
            (None, _) if grid == Q4_0 => q4_0(blocks),
            (Some(_), None) if grid == Q4_0 => {
                (blocks * (1.0 - SHRINKAGE)).addcmul(&uniform_like(blocks), &grid.step(blocks))
            }
            (Some(_), None) => blocks.addcmul(&uniform_like(blocks), &grid.step(blocks)),
            (stretch, _) => grid.round(blocks, stretch.unwrap_or(1.0)),
        }))
    }

    /// What a linear layer multiplies. Quantised kernels round it first; `kernel` is the engine's own, if it is known.
    pub fn linear_input(self, x: &Tensor, kernel: Option<Kernel>) -> Tensor {
        let grid = match kernel {
            Some(kernel) if self.precision != Precision::F32 => kernel.inputs,
            _ => self.grid().map(|grid| if grid == Q4_0 { Q8_0 } else { grid }),
        };
        let Some(grid) = grid else {
            return match self.stretch.and(self.half_kind()) {
                Some(kind) => x * (1.0 - TRUNCATION * if kind == Kind::Half { 2f64.powi(-10) } else { 2f64.powi(-7) }),
                None => x.shallow_clone(),
            };
        };
        // Stretching an integer grid widens its errors, so it is moved only a little, and both ways.
        let stretch = |by: f64| if grid.mantissa.is_some() { by } else { 127.0 / (112.0 + 10.0 * by) };
        grid.by_blocks(x, |blocks| grid.round(blocks, self.stretch.map_or(1.0, stretch)))
    }

    fn grid(self) -> Option<Grid> {
        match self.precision {
            Precision::F32 | Precision::F16 | Precision::Bf16 => None,
            Precision::Q8 => Some(Q8_0),
            Precision::Int8 => Some(INT8),
            Precision::Fp8 => Some(E4M3),
            Precision::Q4 => Some(Q4_0),
        }
    }

    fn half_kind(self) -> Option<Kind> {
        match self.arithmetic {
            Precision::F16 => Some(Kind::Half),
            Precision::Bf16 => Some(Kind::BFloat16),
            _ => None,
        }
    }
}

impl Grid {
    /// Applies `round` to the last axis in blocks. A short last block is padded with zeros, which change no scale.
    fn by_blocks(self, x: &Tensor, round: impl Fn(&Tensor) -> Tensor) -> Tensor {
        let width = *x.size().last().expect("a matrix");
        let block = self.block.unwrap_or(width);
        let padded = if width % block == 0 { x.shallow_clone() } else { x.constant_pad_nd([0, block - width % block]) };
        round(&padded.reshape([-1, block])).reshape(padded.size()).narrow(-1, 0, width)
    }

    fn step(self, blocks: &Tensor) -> Tensor {
        let step = blocks.abs().amax(-1, true) / self.levels;
        self.step.map_or_else(|| step.shallow_clone(), |fixed| step.full_like(fixed))
    }

    /// `stretch` widens every step.
    fn round(self, blocks: &Tensor, stretch: f64) -> Tensor {
        let (step, largest) = (self.step(blocks) * stretch, self.levels / stretch.min(1.0));
        let scaled = (blocks / step.clamp_min(f64::from(f32::MIN_POSITIVE))).clamp(-largest, largest);
        let Some(bits) = self.mantissa else {
            return scaled.round() * if self.block.is_some() { as_f16(&step) } else { step };
        };
        let spacing = (scaled.abs().log2().floor() - f64::from(bits)).clamp_min(0.0).exp2();
        (scaled / &spacing).round() * spacing * step
    }
}

/// The block's largest value, whatever its sign, maps to -8.
fn q4_0(blocks: &Tensor) -> Tensor {
    let step = blocks.gather(-1, &blocks.abs().argmax(-1, true), false) / -8.0;
    let levels = (blocks / step.masked_fill(&step.eq(0.0), 1.0) + 0.5).floor().clamp_max(7.0);
    levels * as_f16(&step)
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
