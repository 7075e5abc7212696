//! The text model of every family.

use anyhow::{Context, Result, bail};
use tch::Tensor;

use super::text_spec::{CacheWindow, MixerSpec, TextSpec};
use crate::checkpoint::Config;
use crate::inputs::{Position, next_position};
use crate::layers::{Attention, DecoderLayer, DeltaNet, Linear, Mixer, Mlp, RmsNorm, Rope};
use crate::rounding::Rounding;
use crate::weights::{Scope, Store, Weight};

#[derive(Clone)]
pub struct TextModel {
    pub vocab: i64,
    pub width: i64,
    /// The most rows that the model takes.
    pub context: i64,
    cache_window: Option<CacheWindow>,
    pub embedding: Weight,
    pub layers: Vec<DecoderLayer>,
    pub head: Head,
}

#[derive(Clone)]
pub struct Head {
    pub norm: Option<RmsNorm>,
    pub linear: Linear,
}

impl Head {
    pub fn normalise(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        self.norm.as_ref().map_or_else(|| x.shallow_clone(), |norm| norm.forward(x, rounding))
    }
}

impl TextModel {
    pub(super) fn load(config: &Config, store: &Store) -> Result<Self> {
        let text_config = config.of_text_model();
        for part in [config, &text_config] {
            part.check("is_causal", part.or("is_causal", true)?, "probe runs causal attention only")?;
        }
        let scope = store
            .holder_of("embed_tokens.weight")
            .or_else(|| store.holder_of("layers.0.input_layernorm.weight"))
            .context("the checkpoint has no text model: missing tensor embed_tokens.weight")?;
        let spec = TextSpec::read(&text_config, &scope)?;
        let embedding = scope.get("embed_tokens.weight", &[spec.vocab, spec.width])?;

        // As in transformers, a head that was saved is used even if the config ties it.
        let tied = config.or("tie_word_embeddings", text_config.or("tie_word_embeddings", false)?)?;
        let linear = match store.holder_of("lm_head.weight") {
            None if tied => Linear::new(embedding.clone(), None),
            holder => Linear::load(&holder.unwrap_or(store.root()).at("lm_head"), spec.width, spec.vocab, false)?,
        };
        let head = Head { norm: Some(RmsNorm::load(&scope.at("norm"), spec.width, spec.norm)?), linear };

        let rope = Rope::new(spec.rope.clone());
        let layers = (0..spec.mixers.len()).map(|index| load_layer(&scope.at("layers").at(index), index, &spec, &rope));
        let layers = layers.collect::<Result<_>>()?;
        Ok(Self {
            vocab: spec.vocab,
            width: spec.width,
            context: spec.context,
            cache_window: spec.cache_window,
            embedding,
            layers,
            head,
        })
    }

    /// Refuses decode steps for which transformers has two answers.
    pub fn check_cache(&self, rows: usize, steps: usize) -> Result<()> {
        match self.cache_window {
            Some((key, window)) if steps > 0 && rows.saturating_add(steps) > window.max(0) as usize => bail!(
                "cannot use `{key}` in config.json: for this model transformers ignores it in the prompt, but keeps \
                 only {window} rows for decoding. Set it to null, or decode within that many rows"
            ),
            _ => Ok(()),
        }
    }

    /// Readies the ropes for a prompt with these positions.
    pub fn fit_length(&mut self, positions: &[Position]) {
        let length = next_position(positions);
        let ropes = self.layers.iter_mut().filter_map(|layer| layer.attention()?.rope.as_mut());
        ropes.for_each(|rope| rope.fit_length(length));
    }
}

fn load_layer(scope: &Scope, index: usize, spec: &TextSpec, rope: &Rope) -> Result<DecoderLayer> {
    let mixer = match spec.mixers[index] {
        MixerSpec::Delta(delta) => {
            Mixer::Delta(DeltaNet::load(&scope.at("linear_attn"), spec.width, delta, spec.norm.eps)?)
        }
        MixerSpec::Attention(attention) => {
            let scope = scope.at("self_attn");
            let mut attention =
                Attention::load(&scope, spec.width, attention, spec.qkv_bias, ("o_proj", spec.out_bias))?;
            attention.rope = Some(rope.clone());
            if spec.qk_norm {
                attention.load_qk_norm(&scope, spec.norm)?;
            }
            Mixer::Attention(attention)
        }
    };
    Ok(DecoderLayer {
        index,
        mixer_norm: RmsNorm::load(&scope.at("input_layernorm"), spec.width, spec.norm)?,
        mixer,
        mlp_norm: RmsNorm::load(&scope.at("post_attention_layernorm"), spec.width, spec.norm)?,
        mlp: Mlp::load_gated(&scope.at("mlp"), spec.width, spec.mlp_width, spec.mlp_bias, spec.activation)?,
    })
}
