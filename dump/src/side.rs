//! The files of a dump that are not taps.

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

/// The names of the ids and of the logits, without a type suffix.
pub(crate) fn top_k_names(decode: bool) -> [&'static str; 2] {
    if decode { ["decode.topk.ids", "decode.topk.logits"] } else { ["topk.ids", "topk.logits"] }
}

pub(crate) fn top_k_name(stem: &str) -> Option<&'static str> {
    [false, true].into_iter().flat_map(top_k_names).find(|&name| name == stem)
}

/// Whether `stem` is `picture.K`.
pub(crate) fn is_picture(stem: &str) -> bool {
    stem.strip_prefix("picture.").is_some_and(|index| index.parse::<u32>().is_ok())
}
