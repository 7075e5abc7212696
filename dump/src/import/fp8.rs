//! Tensors of 8-bit floats. They are widened to bf16, which holds each of their values exactly.

use half::bf16;

use crate::error::{Error, Result};
use crate::{Dtype, Tensor};

/// The forms that end in `Fnuz` are AMD's. They have no negative zero, and its code is their only NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fp8 {
    E4M3,
    E4M3Fnuz,
    E5M2,
    E5M2Fnuz,
}

/// The element type that a header names.
#[derive(Debug, Clone, Copy)]
pub(super) enum Element {
    Plain(Dtype),
    Fp8(Fp8),
}

impl Element {
    /// In torch's words or in those of safetensors.
    pub fn named(name: &str) -> Option<Self> {
        let short = name.replace("bfloat", "bf").replace("float", "f").replace("uint", "u").replace("int", "i");
        Some(match short.as_str() {
            "f8_e4m3" | "f8_e4m3fn" => Self::Fp8(Fp8::E4M3),
            "f8_e4m3fnuz" => Self::Fp8(Fp8::E4M3Fnuz),
            "f8_e5m2" => Self::Fp8(Fp8::E5M2),
            "f8_e5m2fnuz" => Self::Fp8(Fp8::E5M2Fnuz),
            other => Self::Plain(Dtype::from_name(other)?),
        })
    }

    /// The type to lay the elements out as.
    pub fn stored(self) -> Dtype {
        if let Self::Plain(dtype) = self { dtype } else { Dtype::U8 }
    }

    /// Takes a tensor of the [`stored`](Self::stored) type.
    pub fn read(self, tensor: Tensor) -> Result<Tensor> {
        let Self::Fp8(form) = self else { return Ok(tensor) };
        let decoded: [(f64, f64); 256] = std::array::from_fn(|code| form.decode(code as u8));
        let widened = decoded.map(|(value, _)| bf16::from_f64(value).to_le_bytes());
        let mut data = Vec::new();
        data.try_reserve_exact(2 * tensor.len())
            .map_err(|_| Error::new(&tensor.origin, "is too large to widen in memory; save it as bf16"))?;
        data.extend(tensor.data.iter().flat_map(|&code| widened[usize::from(code)]));

        // Rounding to a grid adds a twelfth of the squared step, on average.
        let rounding = |row: &[u8]| {
            let codes = row.iter().map(|&code| decoded[usize::from(code)]);
            let (values, steps) = codes.fold((0.0, 0.0), |(a, b), (value, step)| (a + value * value, b + step * step));
            f64::sqrt(steps / 12.0 / values)
        };
        let width = tensor.shape().and_then(<[_]>::last).map_or(1, |&width| width.max(1));
        let mut rows: Vec<f64> = tensor.data.chunks(width).map(rounding).filter(|error| error.is_finite()).collect();
        rows.sort_by(f64::total_cmp);
        Ok(Tensor { data: data.into(), dtype: Dtype::Bf16, fp8_rounding: rows.get(rows.len() / 2).copied(), ..tensor })
    }
}

impl Fp8 {
    /// A code's value, and the distance to the next one.
    fn decode(self, code: u8) -> (f64, f64) {
        let (bits, bias) = match self {
            Self::E4M3 => (3, 7),
            Self::E4M3Fnuz => (3, 8),
            Self::E5M2 => (2, 15),
            Self::E5M2Fnuz => (2, 16),
        };
        let magnitude = code & 0x7f;
        let (exponent, fraction) = (i32::from(magnitude >> bits), magnitude & ((1 << bits) - 1));
        let step = 2f64.powi(exponent.max(1) - bias - bits);
        let size = match self {
            Self::E4M3 if magnitude == 0x7f => f64::NAN,
            Self::E4M3Fnuz | Self::E5M2Fnuz if code == 0x80 => f64::NAN,
            Self::E5M2 if magnitude == 0x7c => f64::INFINITY,
            Self::E5M2 if magnitude > 0x7c => f64::NAN,
            _ => step * f64::from(fraction + if exponent > 0 { 1 << bits } else { 0 }),
        };
        (if code < 0x80 { size } else { -size }, step)
    }
}
