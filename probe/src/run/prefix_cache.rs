//! Keeps the last prompt's state, as a server does between requests.

use super::Prefill;
use crate::inputs::Position;
use crate::layers::LayerCache;

/// Everything that a prefix's state depends on.
#[derive(PartialEq)]
pub struct Key {
    pub ids: Vec<i64>,
    pub positions: Vec<Position>,
    /// A digest. All pictures of one size have the same ids.
    pub pictures: u64,
}

/// All of a prompt but its last row, which has to run again to give the first token.
pub struct Prefix {
    pub key: Key,
    pub prompt: Prefill,
    /// Keys and values, and the recurrent state. That can't be cut back, so it is saved before the last row.
    pub layers: Vec<LayerCache>,
    pub choices: Vec<i64>,
}

/// Holds one prefix.
pub type PrefixCache = Option<Prefix>;
