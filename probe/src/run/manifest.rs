//! What a dump says about the run that made it. It never says which faults were injected.

use std::collections::BTreeSet;

use layerbisect_dump::{ImageSpan, Manifest};

use crate::inputs::Crop;
use crate::models::Model;

/// The part of the manifest that the model and the prompt decide.
pub fn describe(model: &Model, crops: &[Crop], mentioned: &BTreeSet<i64>) -> Manifest {
    let has_grids = model.vision.as_ref().is_some_and(|vision| vision.tower.resampler.is_none());
    let span = |crop: &Crop| ImageSpan {
        picture: crop.picture,
        start: crop.start,
        rows: crop.outputs.height as usize,
        columns: crop.outputs.width as usize,
        region: has_grids.then(|| crop.region()),
    };
    let own = ("layerbisect".into(), env!("CARGO_PKG_VERSION").into());
    Manifest {
        program: Some("probe".into()),
        versions: model.revision.clone().map(|commit| ("model".into(), commit)).into_iter().chain([own]).collect(),
        commit: option_env!("LAYERBISECT_COMMIT").map(str::to_owned),
        model: Some(model.name.clone()),
        architecture: Some(model.architecture.clone()),
        weights: model.engine_weights.as_ref().map(|weights| weights.files.clone()),
        tokens: mentioned.iter().map(|&id| (id, model.tokenizer.decode(&[id]))).collect(),
        image_spans: crops.iter().map(span).collect(),
        ..Manifest::default()
    }
}
