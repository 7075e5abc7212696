//! MiniCPM-V 4.6 and 4.7: packed slices through SigLIP with a window merger inside. 4.7 adds canvas positions.

use std::rc::Rc;

use anyhow::Result;

use super::siglip::{Defaults, SiglipSpec};
use super::{Source, Tower, VideoInput, Vision};
use crate::checkpoint::Config;
use crate::inputs::{Filter, Frames, HALF_STATISTICS, Packing, PixelSpec, PositionScheme, Slices};
use crate::layers::{Activation, EncoderSpec, LayerNorm, Merger, Mlp, Projection, Resample, WindowMerger};
use crate::weights::Scope;

/// The side of every window. transformers takes others in its config but computes with this one.
const SIDE: i64 = 2;

pub fn load_4_6(source: &Source) -> Result<Vision> {
    load(source, PositionScheme::Count)
}

pub fn load_4_7(source: &Source) -> Result<Vision> {
    let keys = ["image_start_id", "image_end_id", "slice_start_id", "slice_end_id", "newline_id"];
    let markers = keys.iter().filter_map(|key| source.config.get(key).transpose()).collect::<Result<_>>()?;
    load(source, PositionScheme::Canvas { markers })
}

fn load(source: &Source, positions: PositionScheme) -> Result<Vision> {
    let tower = load_tower(source)?;
    let (settings, video_settings) = (source.checkpoint.image_settings()?, source.checkpoint.video_settings()?);
    let unit = tower.packing.patch() * tower.reduction();
    let read_pixels = |settings| PixelSpec::read(settings, Filter::Bicubic, HALF_STATISTICS);
    let processor = Rc::new(Slices::read(&settings, source.tokenizer, unit)?);
    // 4.6 numbers a video as it does a picture, and 4.7 doesn't.
    let tag = if positions == PositionScheme::Count { processor.id_tag(0) } else { String::new() };
    let (frames, pixels) = (Frames::read(&video_settings, source.tokenizer, unit, tag)?, read_pixels(&video_settings)?);
    let video = source.config.get("video_token_id")?.map(|pad| VideoInput { processor: Rc::new(frames), pixels, pad });
    let pad = source.config.need("image_token_id")?;
    Ok(Vision { video, ..Vision::new(processor, read_pixels(&settings)?, tower, pad, positions) })
}

fn load_tower(source: &Source) -> Result<Tower> {
    let (config, weights) = (source.config, source.store.root().at("model"));
    let vision_config = config.section("vision_config");
    check_kernel(config, "merge_kernel_size")?;
    check_kernel(&vision_config, "window_kernel_size")?;
    let spec = SiglipSpec::read(&vision_config, &Defaults { width: 768, heads: 12, patch: 16 })?;
    let scope = weights.at("vision_tower");
    let mut tower = spec.load(&scope, Packing::Strip { patch: spec.patch }, Resample::Buckets { by_steps: false })?;

    let window_merger = load_window_merger(&scope.at("vit_merger"), &spec.encoder)?;
    let mode = source.options.downsample.clone().map_or_else(|| config.or("downsample_mode", "16x".into()), Ok)?;
    if mode != "4x" {
        let after: usize = config.or("insert_layer_id", 6)?;
        config.check("insert_layer_id", after < tower.blocks.len(), "the tower has no such layer")?;
        tower.window_merger = Some((after, window_merger));
    }

    let times = config.size("merger_times", 1)?;
    let window = SIDE * SIDE * tower.width;
    for index in 0..times {
        let outputs = if index + 1 == times { source.text_width } else { tower.width };
        let scope = weights.at("merger.mlp").at(index);
        tower.projector.push(load_merger(&scope, [window, window, outputs], 1e-6, Activation::Gelu)?);
    }
    Ok(tower)
}

fn check_kernel(config: &Config, key: &str) -> Result<()> {
    config.check(key, config.or(key, [SIDE; 2])? == [SIDE; 2], "only [2, 2] is supported")
}

fn load_window_merger(scope: &Scope, spec: &EncoderSpec) -> Result<WindowMerger> {
    let widths = [SIDE * SIDE * spec.width, SIDE * SIDE * spec.mlp_width, spec.width];
    Ok(WindowMerger {
        norm: spec.load_norm(&scope.at("layer_norm1"))?,
        attention: spec.load_attention(&scope.at("self_attn"))?,
        merger: Merger { in_window_order: true, ..load_merger(scope, widths, spec.eps, Activation::GeluTanh)? },
    })
}

fn load_merger(scope: &Scope, widths: [i64; 3], eps: f64, activation: Activation) -> Result<Merger> {
    let mlp = Mlp::load_plain(scope, ["linear_1", "linear_2"], widths, activation)?;
    let norm = LayerNorm::load(&scope.at("pre_norm"), widths[0], eps)?;
    Ok(Merger { window_norm: Some(norm), ..Merger::new(SIDE, Projection::Mlp(mlp)) })
}
