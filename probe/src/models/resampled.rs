//! MiniCPM-V 2.5 to 4.5 and MiniCPM-o 4.5, in OpenBMB's layout: padded slices through SigLIP, then a resampler.

use std::rc::Rc;

use anyhow::Result;
use serde_json::Value;

use super::siglip::{Defaults, SiglipSpec};
use super::{Source, Tower, TowerMask, Turns, VideoInput, Vision};
use crate::checkpoint::Config;
use crate::inputs::{Frames, Packing, PixelSpec, PositionScheme, Processor, Slices};
use crate::layers::{KeyCode, Resample, Resampler};

/// The tensors of MiniCPM-o that listen and speak.
pub const SPEECH: [&str; 3] = ["apm.", "audio_projection_layer.", "tts."];

#[derive(Clone, Copy, PartialEq)]
enum Generation {
    V2_5,
    V2_6,
    V4_0,
    V4_5,
    O4_5,
}

impl Generation {
    fn read(config: &Config) -> Result<Self> {
        // A string or a number; early 2.5 states none.
        let version: Value = config.or("version", 2.5.into())?;
        let number = version.as_f64().or_else(|| version.as_str()?.parse().ok());
        Ok(match (config.need::<String>("model_type")?.as_str(), number) {
            ("minicpmv", Some(2.5)) => Self::V2_5,
            ("minicpmv", Some(2.6)) => Self::V2_6,
            ("minicpmv", Some(4.0)) => Self::V4_0,
            ("minicpmv", Some(4.5)) => Self::V4_5,
            ("minicpmo", Some(4.5)) => Self::O4_5,
            _ => return Err(config.invalid("version", "supported are MiniCPM-V 2.5, 2.6, 4.0, 4.5 and MiniCPM-o 4.5")),
        })
    }
}

pub fn load(source: &Source) -> Result<Vision> {
    let (generation, queries) = (Generation::read(source.config)?, source.config.size("query_num", 64)?);
    let tower = load_tower(source, generation, queries)?;
    let settings = source.checkpoint.image_settings()?;
    let slices = Slices::read_for_resampler(&settings, tower.packing.patch(), queries, generation == Generation::V2_5)?;
    let (pixels, pad) = (PixelSpec::read_for_pillow(&settings)?, source.tokenizer.need_id(slices.pad())?);
    let frames = Rc::new(Frames::overviews(&slices, generation == Generation::V4_5));
    Ok(Vision {
        video: (generation != Generation::V2_5).then_some(VideoInput { processor: frames, pixels, pad }),
        openers: slices.openers().iter().map(|marker| source.tokenizer.need_id(marker)).collect::<Result<_>>()?,
        turns: Turns::Strings { can_think: matches!(generation, Generation::V4_5 | Generation::O4_5) },
        ..Vision::new(Rc::new(slices), pixels, tower, pad, PositionScheme::Count)
    })
}

fn load_tower(source: &Source, generation: Generation, queries: i64) -> Result<Tower> {
    let (config, weights, width) = (source.config, source.store.root(), source.text_width);
    let mut spec = SiglipSpec::read(&config.section("vision_config"), &Defaults { width: 768, heads: 12, patch: 32 })?;
    spec.depth -= i64::from(config.or("drop_vision_last_layer", true)?);
    let packing = Packing::Strip { patch: spec.patch };
    let mut tower = spec.load(&weights.at("vpm"), packing, Resample::Buckets { by_steps: true })?;
    tower.position_table.sees_grid = generation != Generation::V2_5;
    tower.padding = Some(TowerMask::Auto);

    let problem = format!("the resampler needs a multiple of {}", Resampler::HEAD_DIM);
    config.check("hidden_size", width % Resampler::HEAD_DIM == 0, problem)?;
    let codes = [KeyCode::Place].into_iter().chain((generation == Generation::V4_5).then_some(KeyCode::Time));
    tower.resampler = Some(Resampler::load(&weights.at("resampler"), queries, [tower.width, width], codes.collect())?);
    Ok(tower)
}
