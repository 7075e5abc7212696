//! SmolVLM and Idefics3: square tiles through SigLIP, then one linear layer on each window of patches.

use std::rc::Rc;

use anyhow::Result;

use super::siglip::{Defaults, SiglipSpec};
use super::{Source, Vision};
use crate::inputs::{Filter, HALF_STATISTICS, Packing, PixelSpec, PositionScheme, Tiles};
use crate::layers::{Linear, Merger, Projection, Resample};

pub fn load(source: &Source) -> Result<Vision> {
    let (config, weights) = (source.config, source.store.root().at("model"));
    let spec = SiglipSpec::read(&config.section("vision_config"), &Defaults { width: 1152, heads: 16, patch: 32 })?;
    let packing = Packing::Tiles { patch: spec.patch };
    let mut tower = spec.load(&weights.at("vision_model"), packing, Resample::Buckets { by_steps: true })?;

    let side = config.size("scale_factor", 2)?;
    let connector = weights.at("connector.modality_projection.proj");
    let connector = Linear::load(&connector, tower.width * side * side, source.text_width, false)?;
    tower.projector.push(Merger::new(side, Projection::Linear(connector)));

    let settings = source.checkpoint.image_settings()?;
    let processor = Rc::new(Tiles::read(&settings, spec.patch * side)?);
    let pixels = PixelSpec::read(&settings, Filter::Lanczos, HALF_STATISTICS)?;
    Ok(Vision::new(processor, pixels, tower, config.or("image_token_id", 128_257)?, PositionScheme::Count))
}
