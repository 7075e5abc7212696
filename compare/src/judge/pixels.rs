//! `pixels` are judged in grey levels: two correct decoders or resizers differ by up to two.

use layerbisect_dump::{Precision, Site, Spread};
use rayon::prelude::*;

use super::rows::{self, F32_ROUNDING};
use crate::floors::Floors;
use crate::metrics::{RowErrors, View};
use crate::{FloorSource, Pattern, Status, TapReport, spread};

/// Two levels, and room for storing them in 16 bits.
const ROUNDING_LEVELS: f64 = 2.5;

/// Pixels that differ, but only as decoders and resizers do.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rounding {
    pub levels: f64,
    pub error: Spread,
}

pub(super) fn judge(floors: Floors, errors: &RowErrors) -> (TapReport, Option<Rounding>) {
    let tap = Site::Pixels.into();
    let report = TapReport::new(tap, Status::Match, errors.relative.clone());
    if report.max == 0.0 {
        return (report, None);
    }
    let reference = &floors.pair.reference.views[&tap];
    let (difference, largest) = extremes(reference, &floors.pair.ours.views[&tap]);
    let levels = difference / grey_level(reference, largest);
    if levels > ROUNDING_LEVELS {
        // A dump that is known to be healthy may resize in another way too. Its floors then hold what follows from it.
        let floor = Some(floors.float_tap(tap)).filter(|floor| floor.source == FloorSource::HealthyDump);
        let by_dump = floor.map(|floor| rows::judge(floors, tap, &errors.relative, floor));
        if let Some(report) = by_dump.filter(|report| report.status != Status::Diverged) {
            return (report, None);
        }
        let detail =
            format!("Pixels differ by up to {levels:.0} grey levels; decoders and resizers differ by 2 at most.");
        let first = errors.relative.iter().position(|&error| f64::from(error) > F32_ROUNDING).unwrap_or(0);
        return (
            TapReport { onset: Some((first, Pattern::ImageRows)), ..report.found(Status::Diverged, detail) },
            None,
        );
    }
    if difference <= F32_ROUNDING * largest {
        return (report, None);
    }
    let half_step = match floors.precision_at(tap) {
        Precision::F32 => 0.0,
        Precision::F16 => largest / 2048.0,
        _ => largest / 256.0,
    };
    // Most rows may be untouched while attention spreads the others' error, so none counts as below the mean.
    let own = spread(errors.relative.iter().copied());
    let mean =
        errors.relative.iter().map(|&error| f64::from(error).min(own.p90.max(0.02))).sum::<f64>() / report.rows as f64;
    let error = Spread { median: own.median.max(mean), p90: own.p90.max(2.0 * mean), max: own.max.max(4.0 * mean) };
    (TapReport { status: Status::Noise, ..report }, (difference > half_step).then_some(Rounding { levels, error }))
}

/// The largest difference, and the largest magnitude in the reference.
fn extremes(reference: &View, ours: &View) -> (f64, f64) {
    const BLOCK: usize = 1 << 16;
    let larger = |a: (f32, f32), b: (f32, f32)| (a.0.max(b.0), a.1.max(b.1));
    let len = reference.tensor.len();
    let blocks = (0..len).into_par_iter().step_by(BLOCK).map(|start| {
        let [reference, ours] = [reference, ours].map(|view| view.tensor.to_f32(start..len.min(start + BLOCK)));
        reference
            .iter()
            .zip(ours)
            .map(|(reference, ours)| ((ours - reference).abs(), reference.abs()))
            .fold((0.0, 0.0), larger)
    });
    let (difference, largest) = blocks.reduce(|| (0.0, 0.0), larger);
    (difference.into(), largest.into())
}

/// One grey level after normalisation, told from the range of the values.
fn grey_level(reference: &View, largest: f64) -> f64 {
    const HALF: f64 = 0.5;
    const IMAGENET: f64 = 0.224;
    match largest {
        ..=1.001 if !has_photo_statistics(reference) => 1.0 / (255.0 * HALF),
        ..=3.0 => 1.0 / (255.0 * IMAGENET),
        _ => 1.0,
    }
}

/// A picture of low contrast stays within 1 under CLIP's or ImageNet's statistics too, but keeps to their steps.
fn has_photo_statistics(reference: &View) -> bool {
    const CLIP: [(f32, f32); 3] =
        [(0.481_454_66, 0.268_629_54), (0.457_827_5, 0.261_302_6), (0.408_210_73, 0.275_777_1)];
    const IMAGENET: [(f32, f32); 3] = [(0.485, 0.229), (0.456, 0.224), (0.406, 0.225)];
    const SAMPLES: usize = 64;
    let len = reference.tensor.len();
    let sample = (0..len).step_by(len / SAMPLES + 1).flat_map(|at| reference.tensor.to_f32(at..at + 1));
    let is_whole = |level: f32| (level - level.round()).abs() < 1e-3;
    [CLIP, IMAGENET].iter().any(|channels| {
        sample.clone().all(|value| channels.iter().any(|(mean, std)| is_whole(255.0 * (value * std + mean))))
    })
}
