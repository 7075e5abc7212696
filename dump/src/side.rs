//! The files of a dump that are not taps.

use std::fmt;

use ndarray::Array2;

/// How many of each row's best tokens a dump keeps.
pub const TOP_K: usize = 8;

/// Present while a writer is at work, and after one was interrupted.
pub(crate) const UNFINISHED_FILE: &str = ".unfinished";

/// Each row's best tokens, best first.
#[derive(Debug, Clone, PartialEq)]
pub struct TopK {
    pub ids: Array2<i64>,
    pub logits: Array2<f32>,
}

/// A tensor that is never compared, and says more about a tap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SideFile {
    decode: bool,
    kind: SideKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SideKind {
    TopIds,
    TopLogits,
    /// Of a layer's routes.
    Margin(usize),
    /// The part of a layer's output that is no partial sum.
    Residual(usize),
}

impl SideKind {
    pub fn file(self, decode: bool) -> SideFile {
        SideFile { decode, kind: self }
    }
}

impl SideFile {
    /// Whether it says how close a choice was, which takes a few values a row.
    pub fn is_small(self) -> bool {
        !matches!(self.kind, SideKind::Residual(_))
    }

    /// Takes exactly the names that `Display` writes.
    pub fn named(stem: &str) -> Option<Self> {
        let layer = stem.split('.').find_map(|word| word.parse::<u16>().ok()).unwrap_or(0);
        let kinds =
            [SideKind::TopIds, SideKind::TopLogits, SideKind::Margin(layer.into()), SideKind::Residual(layer.into())];
        kinds.into_iter().map(|kind| kind.file(stem.starts_with("decode."))).find(|file| file.to_string() == stem)
    }
}

impl fmt::Display for SideFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.decode { "decode." } else { "" })?;
        match self.kind {
            SideKind::TopIds => f.write_str("topk.ids"),
            SideKind::TopLogits => f.write_str("topk.logits"),
            SideKind::Margin(layer) => write!(f, "layer.{layer}.margin"),
            SideKind::Residual(layer) => write!(f, "layer.{layer}.residual"),
        }
    }
}

/// Whether `stem` is `picture.K`.
pub(crate) fn is_picture(stem: &str) -> bool {
    stem.strip_prefix("picture.").is_some_and(|index| index.parse::<u32>().is_ok())
}
