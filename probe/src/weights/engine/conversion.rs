//! What llama.cpp's converter does to a tensor besides quantising it.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::names::is_text;
use crate::checkpoint::Config;

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// The two halves of each head of this size are interleaved.
    Interleave(i64),
    /// The checkpoint keeps the value heads of one key head together; llama.cpp takes one of each in turn. They lie
    /// along `axis`, from `first` on.
    Tile {
        axis: i64,
        first: i64,
        key_heads: i64,
        value_heads: i64,
    },
    NegativeExp,
    AddOne,
}

impl Change {
    pub fn undo(self, values: &Tensor) -> Tensor {
        match self {
            Self::Interleave(size) => {
                values.reshape([values.size()[0] / size, size / 2, 2, -1]).transpose(1, 2).reshape(values.size())
            }
            Self::Tile { axis, first, key_heads, value_heads } => {
                let order = Tensor::arange(values.size()[axis as usize], (Kind::Int64, values.device()));
                let parts = order.tensor_split_indices([first], 0);
                let grouped = parts[1].view([value_heads / key_heads, key_heads, -1]).transpose(0, 1).flatten(0, -1);
                values.index_select(axis, &Tensor::cat(&[&parts[0], &grouped], 0))
            }
            Self::NegativeExp => values.neg().log(),
            Self::AddOne => values - 1.0,
        }
    }

    pub fn if_skipped(self) -> &'static str {
        match self {
            Self::Interleave(_) => {
                "is permuted: its rows are in the checkpoint's order, but llama.cpp wants each head's halves interleaved"
            }
            Self::Tile { .. } => {
                "is permuted: its value heads are in the checkpoint's order, but llama.cpp wants them tiled"
            }
            Self::NegativeExp => "holds A_log, but llama.cpp wants -exp(A_log)",
            Self::AddOne => "is shifted by 1: it lacks the 1 that llama.cpp wants added",
        }
    }
}

pub struct Conversion {
    architecture: String,
    head_size: i64,
    key_heads: i64,
    key_size: i64,
    value_heads: i64,
}

impl Conversion {
    pub fn new(architecture: &str, config: &Config) -> Result<Self> {
        let text = config.of_text_model();
        let even_split = text.size("hidden_size", 4096)? / text.size("num_attention_heads", 32)?;
        Ok(Self {
            architecture: architecture.into(),
            head_size: text.size("head_dim", even_split)?,
            key_heads: text.size("linear_num_key_heads", 16)?,
            key_size: text.size("linear_key_head_dim", 128)?,
            value_heads: text.size("linear_num_value_heads", 32)?,
        })
    }

    /// In the order in which they are undone.
    pub fn changes(&self, name: &str) -> Vec<Change> {
        match self.architecture.as_str() {
            "llama" | "minicpm" => Vec::from_iter(self.rotated_head_size(name).map(Change::Interleave)),
            "qwen35" if name.ends_with("A_log") => vec![self.tiling(name), Change::NegativeExp],
            "qwen35" => match (name.contains("linear_attn"), is_text(name) && name.ends_with("norm.weight")) {
                (true, false) => vec![self.tiling(name)],
                (false, true) => vec![Change::AddOne],
                _ => Vec::new(),
            },
            _ => Vec::new(),
        }
    }

    /// The size of a head, for the tensors that make the text model's q and k.
    pub fn rotated_head_size(&self, name: &str) -> Option<i64> {
        (is_text(name) && (name.contains(".q_proj.") || name.contains(".k_proj."))).then_some(self.head_size)
    }

    fn tiling(&self, name: &str) -> Change {
        let Self { key_heads, value_heads, .. } = *self;
        let follows_q_and_k = name.contains("in_proj_qkv") || name.contains("conv1d");
        let first = if follows_q_and_k { 2 * key_heads * self.key_size } else { 0 };
        Change::Tile { axis: i64::from(name.contains("out_proj")), first, key_heads, value_heads }
    }
}
