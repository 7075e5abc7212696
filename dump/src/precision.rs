use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// `precisions.json`, the one table of spellings. The Python package reads the same file.
static TABLE: LazyLock<Table> =
    LazyLock::new(|| serde_json::from_str(include_str!("../precisions.json")).expect("precisions.json is valid"));

#[derive(Deserialize)]
struct Table {
    /// One for each of [`Precision::ALL`], in that order.
    precisions: Vec<Entry>,
    advice: String,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    spellings: Vec<String>,
}

impl Entry {
    fn has(&self, word: &str) -> bool {
        let fits =
            |pattern: &String| pattern.strip_suffix('*').map_or(pattern == word, |start| word.starts_with(start));
        self.name == word || self.spellings.iter().any(fits)
    }
}

/// The arithmetic that a run used, from the finest to the coarsest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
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
        let word = name.to_ascii_lowercase().replace('-', "_");
        let place = TABLE.precisions.iter().position(|entry| entry.has(&word));
        place.map(|place| Self::ALL[place]).ok_or_else(|| format!("`{name}` is not a precision; {}", TABLE.advice))
    }
}

impl TryFrom<String> for Precision {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_precisions_are_the_tables_in_its_order_and_no_spelling_is_taken_twice() {
        assert_eq!(TABLE.precisions.len(), Precision::ALL.len());
        for (precision, entry) in Precision::ALL.into_iter().zip(&TABLE.precisions) {
            assert_eq!(precision.name(), entry.name);
            for spelling in &entry.spellings {
                assert_eq!(spelling.replace('*', "0").to_uppercase().parse(), Ok(precision), "{spelling}");
            }
        }
    }
}
