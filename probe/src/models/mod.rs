//! A model is a spec read from `config.json` plus the shared layers. Each family's file holds only its wiring.

mod batch;
mod idefics3;
mod minicpm;
mod qwen_vl;
mod resampled;
mod rope_config;
mod siglip;
mod text;
mod text_spec;
mod tower;
mod vision;

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use tch::Device;

pub use batch::{Batch, TowerMask};
pub use text::TextModel;
pub use tower::{Features, Tower};
pub use vision::{Turns, VideoInput, Vision};

use crate::checkpoint::{Checkpoint, Config};
use crate::inputs::{Template, Tokenizer, VideoProcessor};
use crate::rounding::Rounding;
use crate::weights::{EngineWeights, Store};

type LoadVision = fn(&Source) -> Result<Vision>;

/// Each `model_type`, and what loads its vision side if it has one.
const FAMILIES: [(&str, Option<LoadVision>); 12] = [
    ("idefics3", Some(idefics3::load)),
    ("smolvlm", Some(idefics3::load)),
    ("minicpmv", Some(resampled::load)),
    ("minicpmo", Some(resampled::load)),
    ("minicpmv4_6", Some(minicpm::load_4_6)),
    ("minicpmv4_7", Some(minicpm::load_4_7)),
    ("qwen3_5", Some(qwen_vl::load_qwen3_5)),
    ("qwen3_vl", Some(qwen_vl::load_qwen3_vl)),
    ("llama", None),
    ("qwen2", None),
    ("qwen3", None),
    ("qwen3_5_text", None),
];

#[derive(Clone)]
pub struct Model {
    /// What a manifest calls it.
    pub name: String,
    /// The hub's commit.
    pub revision: Option<String>,
    pub architecture: String,
    pub device: Device,
    pub tokenizer: Rc<Tokenizer>,
    pub template: Rc<Template>,
    pub text: TextModel,
    pub vision: Option<Vision>,
    pub engine_weights: Option<EngineWeights>,
}

pub struct LoadOptions {
    pub device: Device,
    /// Bytes of widened weights that may be kept.
    pub weight_budget: usize,
    pub downsample: Option<String>,
    /// An engine's own weight files, if any.
    pub weights: Vec<PathBuf>,
}

/// What a family's loader reads from.
struct Source<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    store: &'a Store,
    tokenizer: &'a Tokenizer,
    options: &'a LoadOptions,
    text_width: i64,
}

impl Model {
    pub fn has_family(architecture: &str) -> bool {
        FAMILIES.iter().any(|(name, _)| *name == architecture)
    }

    pub fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let config = checkpoint.config()?;
        let architecture: String = config.need("model_type")?;
        let Some((_, load_vision)) = FAMILIES.iter().find(|(name, _)| *name == architecture) else {
            let supported = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(
                config.invalid("model_type", format!("unknown architecture {architecture:?}; supported: {supported}"))
            );
        };
        ensure!(
            options.downsample.is_none() || architecture.starts_with("minicpmv4_"),
            "--downsample is for MiniCPM-V 4.6 and 4.7, and this model is {architecture}"
        );
        let mut store = Store::open(checkpoint, options.device, options.weight_budget)?;
        let adopt = || store.adopt(checkpoint, &options.weights);
        let engine_weights = (!options.weights.is_empty()).then(adopt).transpose()?;
        let text = TextModel::load(&config, &store)?;
        let tokenizer = Tokenizer::load(checkpoint)?;
        let source = Source {
            checkpoint,
            config: &config,
            store: &store,
            tokenizer: &tokenizer,
            options,
            text_width: text.width,
        };
        let vision = load_vision.map(|load| load(&source)).transpose()?;
        let has_processor = vision.as_ref().is_some_and(|vision| vision.tower.resampler.is_none());
        store.check_all_used(is_outside_the_forward)?;
        Ok(Self {
            name: checkpoint.name.clone(),
            revision: checkpoint.revision(),
            architecture,
            device: options.device,
            template: Rc::new(Template::load(checkpoint, &tokenizer, has_processor)?),
            tokenizer: Rc::new(tokenizer),
            text,
            vision,
            engine_weights,
        })
    }

    /// `rounding` as the engine whose weights the model has would do it.
    pub fn as_its_engine(&self, rounding: Rounding) -> Rounding {
        if self.engine_weights.as_ref().is_some_and(|weights| weights.is_half) { rounding.in_half() } else { rounding }
    }

    /// The rows of `ids` that the tower's rows replace.
    pub fn image_rows(&self, ids: &[i64]) -> Vec<i64> {
        self.vision.as_ref().map_or_else(Vec::new, |vision| vision.image_rows(ids))
    }

    pub fn video_processor(&self) -> Result<(&Vision, &dyn VideoProcessor)> {
        let found = self.vision.as_ref().and_then(|vision| Some((vision, vision.video.as_ref()?.processor.as_ref())));
        found.with_context(|| format!("--video: this {} model takes no video", self.architecture))
    }
}

/// The speculative-decoding head, speech, and buffers that older checkpoints saved.
fn is_outside_the_forward(name: &str) -> bool {
    ["mtp."].iter().chain(&resampled::SPEECH).any(|prefix| name.starts_with(prefix))
        || name.ends_with("rotary_emb.inv_freq")
        || name.ends_with("embeddings.position_ids")
}
