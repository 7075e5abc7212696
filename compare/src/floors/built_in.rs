//! Floors for when none was measured. They lie above llama.cpp's and transformers' errors on SmolVLM, and those of
//! `int8` and `fp8` above what `reference --floor` measures on SmolVLM, SmolLM2 and GPT-2.

use layerbisect_dump::{Part, Precision, Site, Spread, Tap};

use super::{Floors, combine, scaled};
use crate::{FloorSource, TapFloor};

/// Assumed where the dumps don't show how deep the model is.
const DEPTH: usize = 32;
/// Past this many rows, f32 rope angles lose digits in proportion to the position.
const SHORT_PROMPT: f64 = 512.0;

/// The error of rounding a tap's values once; for f32, that of a whole forward pass, whose sums are also in f32.
pub(super) fn one_rounding(precision: Precision, rows: usize) -> Spread {
    let rounded = |median| Spread { median, p90: 1.25 * median, max: 2.0 * median };
    match precision {
        Precision::F32 => scaled(Spread { median: 2e-6, p90: 5e-6, max: 2e-5 }, (rows as f64 / SHORT_PROMPT).max(1.0)),
        Precision::F16 => rounded(2.1e-4),
        _ => rounded(1.7e-3),
    }
}

/// `bf16` is the tap's measured bf16 floor, which shows how much this model amplifies rounding.
pub(super) fn floor(floors: &Floors, tap: Tap, precision: Precision, bf16: Option<TapFloor>) -> TapFloor {
    let like_bf16 =
        |factor| bf16.map(|bf16| TapFloor { source: FloorSource::BuiltIn, ..bf16.map(|own| scaled(own, factor)) });
    if precision.is_quantised() && !tap.site.is_per_token() {
        return like_bf16(1.0)
            .unwrap_or_else(|| guess(floors, tap, Precision::Bf16))
            .adding(projector(floors, precision));
    }
    let guess = guess(floors, tap, precision);
    match precision {
        Precision::F32 => like_bf16(1.0 / 4096.0).unwrap_or(guess),
        // Three more bits, less a margin for engines that also sum in f16.
        Precision::F16 => like_bf16(1.0 / 5.0).unwrap_or(guess),
        Precision::Bf16 => guess,
        Precision::Q8 => like_bf16(3.0).map_or(guess, |floor| guess.at_least(floor)),
        Precision::Int8 | Precision::Fp8 => like_bf16(8.0).map_or(guess, |floor| guess.at_least(floor)),
        Precision::Q4 => like_bf16(25.0).map_or(guess, |floor| guess.at_least(floor)),
    }
}

fn guess(floors: &Floors, tap: Tap, precision: Precision) -> TapFloor {
    let tower = |site| heavy_tailed(first_layer(precision.min(Precision::Bf16)) * growth(site));
    if !tap.site.is_per_token() {
        return TapFloor::new(tower(tap.site), tower(tap.site), FloorSource::BuiltIn);
    }
    let text = heavy_tailed(first_layer(precision) * growth(tap.site));
    let pooled = combine(tower(Site::Pooled), projector(floors, precision), f64::hypot);
    let image = combine(text, pooled, f64::hypot);
    let sees_picture = floors.pair.layout().has_picture() && tap.site != Site::Embed;
    let after_image = if sees_picture { combine(text, scaled(pooled, 0.5), f64::hypot) } else { text };
    TapFloor { text, image, after_image, source: FloorSource::BuiltIn }
}

/// What quantising the projector adds to the tower's error. Its few matrices add as much as a layer's do.
fn projector(floors: &Floors, precision: Precision) -> Spread {
    heavy_tailed(if precision.is_quantised() && !floors.spares_projector { first_layer(precision) } else { 0.0 })
}

fn heavy_tailed(median: f64) -> Spread {
    Spread { median, p90: 2.0 * median, max: 6.0 * median }
}

/// The median row error after one layer.
fn first_layer(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 0.0,
        Precision::F16 => 0.001,
        Precision::Bf16 => 0.008,
        Precision::Q8 => 0.015,
        // One scale for a whole row of activations, whose outliers leave the other values few steps.
        Precision::Int8 => 0.06,
        Precision::Fp8 => 0.05,
        Precision::Q4 => 0.14,
    }
}

/// A site's error as a multiple of the first layer's. Independent roundings add up like a random walk.
fn growth(site: Site) -> f64 {
    let after = |layers: usize| (1.0 + layers as f64 / 3.0).sqrt();
    match site {
        Site::Embed => 0.7,
        Site::VisionLayer(layer) => 1.5 * after(layer),
        Site::Pooled | Site::Deepstack(_) => 1.5 * after(DEPTH),
        Site::Layer(layer, Part::Out) => after(layer),
        Site::Layer(layer, _) => 2.0 * after(layer),
        Site::FinalNorm | Site::Logits => after(DEPTH),
        _ => 1.0,
    }
}
