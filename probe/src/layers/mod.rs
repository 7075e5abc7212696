//! The layers that every family shares. Each works on a matrix of rows, and is cheap to clone and edit.

mod attention;
mod decoder;
mod delta_net;
mod encoder;
mod kv_cache;
mod linear;
mod merger;
mod mlp;
mod norm;
mod patch_embedding;
mod position_table;
mod resampler;
mod rope;

use std::rc::Rc;

use anyhow::Result;
use layerbisect_dump::Site;
use tch::Tensor;

pub use attention::{Attention, AttentionSpec, Reach, Segments};
pub use decoder::{DecoderLayer, LayerCache, Mixer};
pub use delta_net::{DeltaNet, DeltaSpec};
pub use encoder::{EncoderBlock, EncoderSpec};
pub use linear::Linear;
pub use merger::{Merger, Projection, WindowMerger};
pub use mlp::{Activation, Mlp};
pub use norm::{LayerNorm, NormSpec, RmsNorm};
pub use patch_embedding::PatchEmbedding;
pub use position_table::{PositionTable, Resample};
pub use resampler::{KeyCode, Resampler};
pub use rope::{Pairing, Rope, RopeScaling, RopeSpec, interleaved_planes};

use crate::rounding::Rounding;

/// Receives each tap as it is made, and returns the rows that the forward goes on with.
pub trait Taps {
    fn tap(&mut self, site: Site, rows: Tensor) -> Result<Tensor>;
}

/// Queries, keys and values, each rows x heads x channels.
pub struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

/// Rewrites queries, keys and values just before a layer mixes the rows.
pub type QkvHook = Rc<dyn Fn(Qkv, Rounding) -> Qkv>;

impl Qkv {
    fn through(self, hooks: &[QkvHook], rounding: Rounding) -> Self {
        hooks.iter().fold(self, |qkv, hook| hook(qkv, rounding))
    }
}
