//! What `config.json` says about a text model. Missing keys take the defaults of transformers' config classes.

use anyhow::Result;

use super::rope_config;
use crate::checkpoint::Config;
use crate::layers::{Activation, AttentionSpec, DeltaSpec, NormSpec, RopeSpec};
use crate::weights::Scope;

pub struct TextSpec {
    pub vocab: i64,
    pub width: i64,
    pub mlp_width: i64,
    pub context: i64,
    pub cache_window: Option<CacheWindow>,
    pub activation: Activation,
    pub norm: NormSpec,
    pub mixers: Vec<MixerSpec>,
    pub rope: RopeSpec,
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
}

/// A key that transformers' cache obeys although the model's mask doesn't, and its number of rows.
pub type CacheWindow = (&'static str, i64);

#[derive(Clone, Copy)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    Delta(DeltaSpec),
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Vl,
    Hybrid,
}

impl Class {
    /// Converters rename text models freely, so the tensors speak first and the name only settles what they can't.
    fn of(config: &Config, weights: &Scope) -> Result<Self> {
        let name = config.or("model_type", String::new())?;
        let has = |tensor: &str| weights.has(&format!("layers.0.{tensor}"));
        let has_qk_norm = has("self_attn.q_norm.weight") && has("self_attn.k_norm.weight");
        Ok(match name.as_str() {
            _ if has("linear_attn.A_log") || config.has("linear_num_key_heads") => Self::Hybrid,
            "qwen3_5_text" => Self::Hybrid,
            "qwen3_vl_text" => Self::Qwen3Vl,
            "qwen3" => Self::Qwen3,
            _ if has_qk_norm => Self::Qwen3,
            "qwen2" => Self::Qwen2,
            _ if has("self_attn.q_proj.bias") && !config.or("attention_bias", false)? => Self::Qwen2,
            _ => Self::Llama,
        })
    }

    /// Whether its model in transformers has sliding layers at all.
    fn can_slide(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen3)
    }

    /// The vocabulary, MLP width and context length.
    fn default_sizes(self) -> [i64; 3] {
        match self {
            Self::Llama => [32_000, 11_008, 2048],
            Self::Qwen2 | Self::Qwen3 => [151_936, 22_016, 32_768],
            Self::Qwen3Vl => [151_936, 22_016, 128_000],
            Self::Hybrid => [248_320, 12_288, 32_768],
        }
    }

    fn default_rope(self) -> rope_config::Defaults {
        let (theta, share, sections) = match self {
            Self::Llama | Self::Qwen2 | Self::Qwen3 => (1e4, 1.0, [0; 3]),
            Self::Qwen3Vl => (5e5, 1.0, [24, 20, 20]),
            Self::Hybrid => (1e4, 0.25, [11, 11, 10]),
        };
        rope_config::Defaults { theta, share, sections }
    }
}

impl TextSpec {
    pub fn read(config: &Config, weights: &Scope) -> Result<Self> {
        let class = Class::of(config, weights)?;
        let [vocab, mlp_width, context] = class.default_sizes();
        let width = config.size("hidden_size", 4096)?;
        let context = config.or("max_position_embeddings", context)?;
        let activation = config.or("hidden_act", Activation::Silu)?;
        let attention = read_attention(config, class, width)?;
        let bias = class != Class::Qwen2 && config.or("attention_bias", false)?;
        Ok(Self {
            vocab: config.size("vocab_size", vocab)?,
            width,
            mlp_width: config.size("intermediate_size", mlp_width)?,
            context,
            cache_window: read_cache_window(config, class)?,
            activation,
            norm: NormSpec { eps: config.or("rms_norm_eps", 1e-6)?, offset: f64::from(class == Class::Hybrid) },
            mixers: read_mixers(config, class, attention, activation)?,
            rope: rope_config::read(config, attention.head_dim, context, &class.default_rope())?,
            qk_norm: !matches!(class, Class::Llama | Class::Qwen2),
            qkv_bias: bias || class == Class::Qwen2,
            out_bias: bias,
            mlp_bias: class == Class::Llama && config.or("mlp_bias", false)?,
        })
    }
}

fn read_cache_window(config: &Config, class: Class) -> Result<Option<CacheWindow>> {
    let types: Option<Vec<String>> = config.get("layer_types")?;
    let keys: &[&'static str] = match types {
        _ if class.can_slide() || class == Class::Hybrid => &[],
        Some(types) if types.iter().any(|kind| kind == "sliding_attention") => &["sliding_window"],
        Some(_) => &[],
        None => &["sliding_window", "attention_chunk_size"],
    };
    keys.iter().find(|key| config.has(key)).map(|&key| Ok((key, config.need(key)?))).transpose()
}

fn read_attention(config: &Config, class: Class, width: i64) -> Result<AttentionSpec> {
    let hybrid = class == Class::Hybrid;
    let heads = config.size("num_attention_heads", if hybrid { 16 } else { 32 })?;
    let kv_heads = config.size("num_key_value_heads", if hybrid { 4 } else { heads })?;
    config.check("num_key_value_heads", heads % kv_heads == 0, format!("it does not divide the {heads} heads"))?;
    let head_dim = match class {
        Class::Llama | Class::Qwen2 => width / heads,
        Class::Qwen3 | Class::Qwen3Vl => 128,
        Class::Hybrid => 256,
    };
    Ok(AttentionSpec { gated: hybrid, ..AttentionSpec::new(heads, kv_heads, config.size("head_dim", head_dim)?) })
}

fn read_mixers(config: &Config, class: Class, full: AttentionSpec, activation: Activation) -> Result<Vec<MixerSpec>> {
    let layers = config.size("num_hidden_layers", 32)?;
    let sliding = class.can_slide() && config.or("use_sliding_window", false)?;
    let window = sliding.then(|| config.size("sliding_window", 4096)).transpose()?;
    let (full_every, first_sliding) = (config.size("full_attention_interval", 4)?, config.or("max_window_layers", 28)?);
    let default_type = |layer: i64| match class {
        Class::Hybrid if (layer + 1) % full_every != 0 => "linear_attention".to_owned(),
        _ if sliding && layer >= first_sliding => "sliding_attention".to_owned(),
        _ => "full_attention".to_owned(),
    };
    let types: Vec<String> = config.get("layer_types")?.unwrap_or_else(|| (0..layers).map(default_type).collect());
    config.check("layer_types", types.len() as i64 == layers, format!("there are {layers} layers"))?;
    let mixer = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(MixerSpec::Attention(full)),
        "sliding_attention" => Ok(MixerSpec::Attention(AttentionSpec { window, ..full })),
        "linear_attention" => read_delta(config, activation).map(MixerSpec::Delta),
        _ => Err(config.invalid("layer_types", format!("{kind:?} is not full, sliding or linear attention"))),
    };
    types.iter().map(mixer).collect()
}

fn read_delta(config: &Config, activation: Activation) -> Result<DeltaSpec> {
    let (key_heads, value_heads) =
        (config.size("linear_num_key_heads", 16)?, config.size("linear_num_value_heads", 32)?);
    let problem = format!("it does not divide the {value_heads} value heads");
    config.check("linear_num_key_heads", value_heads % key_heads == 0, problem)?;
    Ok(DeltaSpec {
        key_heads,
        key_dim: config.size("linear_key_head_dim", 128)?,
        value_heads,
        value_dim: config.size("linear_value_head_dim", 128)?,
        conv_width: config.size("linear_conv_kernel_dim", 4)?,
        activation,
        l2_eps: 1e-6,
    })
}
