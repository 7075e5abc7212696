use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The arithmetic that a run used, from the finest to the coarsest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    F16,
    Bf16,
    Q8,
    /// Weights and activations in 8-bit integers, with one scale a row.
    Int8,
    /// Weights and activations in 8-bit floats.
    Fp8,
    Q4,
}

impl Precision {
    pub const ALL: [Precision; 7] = [Self::F32, Self::F16, Self::Bf16, Self::Q8, Self::Int8, Self::Fp8, Self::Q4];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
            Self::Q4 => "q4",
        }
    }

    pub fn is_quantised(self) -> bool {
        self >= Self::Q8
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|precision| precision.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| format!("`{name}` is not a precision; use f32, f16, bf16, q8, int8, fp8 or q4"))
    }
}
