//! Qwen3.5 and Qwen3-VL: one uncut picture through a tower with an axial rope. Qwen3-VL adds deepstack.

use std::rc::Rc;

use anyhow::Result;

use super::{Source, Tower, VideoInput, Vision};
use crate::checkpoint::Config;
use crate::inputs::{CLIP_STATISTICS, Filter, HALF_STATISTICS, Packing, Pairs, PixelSpec, PositionScheme, Whole};
use crate::layers::{
    Activation, EncoderBlock, EncoderSpec, LayerNorm, Merger, Mlp, PatchEmbedding, PositionTable, Projection, Resample,
    Rope, RopeSpec,
};
use crate::weights::Scope;

const EPS: f64 = 1e-6;

pub fn load_qwen3_5(source: &Source) -> Result<Vision> {
    load(source, 248_056, Vec::new())
}

pub fn load_qwen3_vl(source: &Source) -> Result<Vision> {
    load(source, 151_655, source.config.section("vision_config").or("deepstack_visual_indexes", vec![8, 16, 24])?)
}

fn load(source: &Source, default_pad: i64, deepstack: Vec<usize>) -> Result<Vision> {
    let tower = load_tower(source, deepstack)?;
    let (settings, video_settings) = (source.checkpoint.image_settings()?, source.checkpoint.video_settings()?);
    let unit = tower.packing.patch() * tower.reduction();
    let video = VideoInput {
        processor: Rc::new(Pairs::read(&video_settings, source.tokenizer, unit, tower.packing.frames())?),
        pixels: PixelSpec::read(&video_settings, Filter::Bicubic, HALF_STATISTICS)?,
        pad: source.config.or("video_token_id", default_pad + 1)?,
    };
    let processor = Rc::new(Whole::read(&settings, source.tokenizer, unit)?);
    let pixels = PixelSpec::read(&settings, Filter::Bicubic, CLIP_STATISTICS)?;
    let pad = source.config.or("image_token_id", default_pad)?;
    Ok(Vision { video: Some(video), ..Vision::new(processor, pixels, tower, pad, PositionScheme::Grid) })
}

fn load_tower(source: &Source, deepstack: Vec<usize>) -> Result<Tower> {
    let (config, scope) = (source.config.section("vision_config"), source.store.root().at("model.visual"));
    let (spec, rope) = read_encoder(&config)?;
    let (patch, frames) = (config.size("patch_size", 16)?, config.size("temporal_patch_size", 2)?);
    let (side, entries) = (config.size("spatial_merge_size", 2)?, config.size("num_position_embeddings", 2304)?);
    let depth = config.size("depth", 27)?;
    let in_order = deepstack.is_sorted_by(|a, b| a < b) && deepstack.iter().all(|&block| block < depth as usize);
    config.check("deepstack_visual_indexes", in_order, "they must be layers of the tower, in rising order")?;

    let merger = |scope: Scope, norm_first| load_merger(&scope, spec.width, side, source.text_width, norm_first);
    let branch = |(set, block)| Ok((block, merger(scope.at("deepstack_merger_list").at(set), false)?));
    let blocks = (0..depth).map(|index| EncoderBlock::load_fused(&scope.at("blocks").at(index), &spec, rope.clone()));
    let kernel = [3, frames, patch, patch];
    Ok(Tower {
        width: spec.width,
        packing: Packing::Rows { patch, frames, block: side },
        patch_embedding: PatchEmbedding::load(&scope.at("patch_embed.proj"), &kernel, spec.width)?,
        position_table: PositionTable {
            weight: scope.get("pos_embed.weight", &[entries, spec.width])?,
            side: entries.isqrt(),
            resample: Resample::Bilinear { align_corners: true },
            sees_grid: true,
        },
        blocks: blocks.collect::<Result<_>>()?,
        padding: None,
        window_merger: None,
        final_norm: None,
        projector: vec![merger(scope.at("merger"), true)?],
        resampler: None,
        deepstack: deepstack.into_iter().enumerate().map(branch).collect::<Result<_>>()?,
    })
}

fn read_encoder(config: &Config) -> Result<(EncoderSpec, Rope)> {
    let spec = EncoderSpec {
        width: config.size("hidden_size", 1152)?,
        heads: config.size("num_heads", 16)?,
        mlp_width: config.size("intermediate_size", 4304)?,
        eps: EPS,
        activation: config.or("hidden_act", Activation::GeluTanh)?,
    };
    config.check("num_heads", spec.width % (4 * spec.heads) == 0, "each head's width must be a multiple of 4")?;
    let per_axis = (spec.width / spec.heads / 4) as usize;
    let planes = [vec![1; per_axis], vec![2; per_axis]].concat();
    let theta = config.section("rope_parameters").or("rope_theta", 1e4)?;
    Ok((spec, Rope::new(RopeSpec { ladders: 2, ..RopeSpec::new(theta, planes) })))
}

/// The main merger normalises each patch before concatenating; deepstack's normalise the window.
fn load_merger(scope: &Scope, width: i64, side: i64, outputs: i64, norm_first: bool) -> Result<Merger> {
    let window = side * side * width;
    let mlp = Mlp::load_plain(scope, ["linear_fc1", "linear_fc2"], [window, window, outputs], Activation::Gelu)?;
    let norm = Some(LayerNorm::load(&scope.at("norm"), if norm_first { width } else { window }, EPS)?);
    let (patch_norm, window_norm) = if norm_first { (norm, None) } else { (None, norm) };
    Ok(Merger { side, in_window_order: true, patch_norm, window_norm, projection: Projection::Mlp(mlp) })
}
