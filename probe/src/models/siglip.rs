//! The SigLIP tower that Idefics3 and MiniCPM-V both start from.

use anyhow::Result;

use super::Tower;
use crate::checkpoint::Config;
use crate::inputs::Packing;
use crate::layers::{Activation, EncoderBlock, EncoderSpec, PatchEmbedding, PositionTable, Resample};
use crate::weights::Scope;

pub struct SiglipSpec {
    pub encoder: EncoderSpec,
    pub patch: i64,
    pub depth: i64,
    table_side: i64,
}

/// The config classes differ in these.
pub struct Defaults {
    pub width: i64,
    pub heads: i64,
    pub patch: i64,
}

impl SiglipSpec {
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        let patch = config.size("patch_size", defaults.patch)?;
        let encoder = EncoderSpec {
            width: config.size("hidden_size", defaults.width)?,
            heads: config.size("num_attention_heads", defaults.heads)?,
            mlp_width: config.size("intermediate_size", 3072)?,
            eps: config.or("layer_norm_eps", 1e-6)?,
            activation: config.or("hidden_act", Activation::GeluTanh)?,
        };
        config.check("num_attention_heads", encoder.width % encoder.heads == 0, "it does not divide hidden_size")?;
        let (depth, table_side) = (config.size("num_hidden_layers", 12)?, config.size("image_size", 224)? / patch);
        Ok(Self { encoder, patch, depth, table_side })
    }

    /// A tower that has no projector yet.
    pub fn load(&self, scope: &Scope, packing: Packing, resample: Resample) -> Result<Tower> {
        let (width, side, embeddings) = (self.encoder.width, self.table_side, scope.at("embeddings"));
        let kernel = [3, self.patch, self.patch];
        let blocks =
            (0..self.depth).map(|index| EncoderBlock::load(&scope.at("encoder.layers").at(index), &self.encoder));
        Ok(Tower {
            width,
            packing,
            patch_embedding: PatchEmbedding::load(&embeddings.at("patch_embedding"), &kernel, width)?,
            position_table: PositionTable {
                weight: embeddings.get("position_embedding.weight", &[side * side, width])?,
                side,
                resample,
                sees_grid: true,
            },
            blocks: blocks.collect::<Result<_>>()?,
            padding: None,
            window_merger: None,
            final_norm: Some(self.encoder.load_norm(&scope.at("post_layernorm"))?),
            projector: Vec::new(),
            resampler: None,
            deepstack: Vec::new(),
        })
    }
}
