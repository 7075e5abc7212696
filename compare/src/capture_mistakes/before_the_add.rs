//! An engine that fuses the residual add into the next norm hands on two tensors, whose sum is the layer's output.
//!
//! Either alone is grossly wrong, but unlike a bug it harms no later layer: each still holds a part of what the
//! reference's layer adds, and nothing of the error before it.

use layerbisect_dump::{Part, Site, Tap};

use super::{Dumps, Mistake};
use crate::metrics::View;
use crate::{Status, TapReport, spread};

/// The first few layers decide, since a real bug may come after them.
const LAYERS: usize = 4;
const SAMPLES: usize = 32;
/// A share that should be 1 or 0 may be this far off, since a layer's two blocks are not quite orthogonal.
const ROOM: f64 = 0.4;

/// Which of the two was dumped.
#[derive(Clone, Copy)]
enum Half {
    Branch,
    Residual,
}

struct Layer<'a> {
    ours: &'a View,
    input: &'a View,
    output: &'a View,
}

pub(super) fn before_the_add(dumps: Dumps, taps: &[TapReport]) -> Option<Mistake> {
    let is_output = |tap: Tap| matches!(tap.site, Site::Layer(_, Part::Out));
    let outputs = || taps.iter().filter(|report| is_output(report.tap));
    let first = outputs().take(LAYERS).take_while(|report| report.status == Status::Diverged && !report.tap.decode);
    let layers: Vec<Layer> = first.map_while(|report| Layer::of(dumps, report.tap)).collect();
    let half = [Half::Branch, Half::Residual].into_iter().find(|&half| half.fits(&layers))?;
    let held = match half {
        Half::Branch => "the last block's output without the residual",
        Half::Residual => "the residual without the last block's output",
    };
    Some(Mistake {
        taps: outputs().map(|report| report.tap).collect(),
        what: format!("The layers were taken before a fused add and norm: layer.N.out holds {held}."),
        fix: "Dump the sum of the hidden states and the residual that each layer hands on, then compare again."
            .to_owned(),
    })
}

impl Half {
    fn fits(self, layers: &[Layer]) -> bool {
        let shares = layers.windows(2).map(|two| self.shares(&two[0], &two[1]));
        let (added, carried): (Vec<f32>, Vec<f32>) = shares.flatten().unzip();
        !added.is_empty() && (spread(added).median - 1.0).abs() < ROOM && spread(carried).median.abs() < ROOM
    }

    /// For some rows: how much of the odd part lies in what the layer adds, and how much of the one before is kept.
    fn shares(self, earlier: &Layer, layer: &Layer) -> Vec<(f32, f32)> {
        let rows = layer.ours.rows.clone();
        let shares = rows.clone().step_by(rows.len().div_ceil(SAMPLES).max(1)).map(|row| {
            let (part, added) = (self.part(layer, row), less(layer.output, layer.input, row));
            (share(&added, &part), share(&part, &self.part(earlier, row)))
        });
        shares.filter(|(added, carried)| added.is_finite() && carried.is_finite()).collect()
    }

    /// The last block's output, if the port's row is this half.
    fn part(self, layer: &Layer, row: usize) -> Vec<f32> {
        match self {
            Self::Branch => layer.ours.piece(row, 0),
            Self::Residual => less(layer.output, layer.ours, row),
        }
    }
}

impl<'a> Layer<'a> {
    fn of(dumps: Dumps<'a>, tap: Tap) -> Option<Self> {
        let before = tap.site.layer()?.checked_sub(1).map_or(Site::Embed, |layer| Site::Layer(layer, Part::Out));
        let (reference, ours) = (&dumps.reference.views, dumps.ours.views.get(&tap)?);
        let (input, output) = (reference.get(&before.into())?, reference.get(&tap)?);
        let is_whole = |view: &View| view.rows == (0..dumps.reference.rows) && view.width == ours.width;
        [ours, input, output].into_iter().all(is_whole).then_some(Self { ours, input, output })
    }
}

fn less(a: &View, b: &View, row: usize) -> Vec<f32> {
    a.piece(row, 0).into_iter().zip(b.piece(row, 0)).map(|(a, b)| a - b).collect()
}

/// How many times `part` is in `whole`, by least squares.
fn share(whole: &[f32], part: &[f32]) -> f32 {
    let dot = |a: &[f32]| a.iter().zip(part).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    (dot(whole) / dot(part)) as f32
}
