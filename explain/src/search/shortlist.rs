//! Of hundreds of hypotheses, picks the scales that are worth trying at many values.
//!
//! A signature keeps much of its direction when its value changes. So one replay on each side of the healthy value shows
//! how much of the residual a hypothesis could explain at its best.

use super::guesses::is_allowed;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Parameter, Scale, Scoped, Setting};
use crate::residuals::Residuals;

/// How far a probe goes from the healthy value towards the end of the range, in logarithms.
const SHARE_OF_RANGE: f64 = 1.0 / 3.0;

/// All `hypotheses` but the less promising of those with a scale, in their order.
pub fn shortlist(
    residuals: &Residuals,
    steps: &[usize],
    base: &Candidates,
    mut hypotheses: Vec<Scoped>,
) -> Vec<Scoped> {
    if hypotheses.len() <= budget::FEW_HYPOTHESES {
        return hypotheses;
    }
    let mut promises = Vec::new();
    let progress = &residuals.replays.progress;
    for Scoped { hypothesis, layers } in progress.over("making a shortlist".into(), hypotheses.iter()) {
        let Parameter::Scale(scale) = &hypothesis.parameter else { continue };
        if progress.must_stop() {
            break;
        }
        let promise_at = |number: f64| {
            let setting = Setting { number, ..Setting::default() };
            let probe = Candidate::new(hypothesis.clone(), setting, layers.clone());
            residuals.promise(steps, &base.with(&probe), base)
        };
        promises.push((probes(scale).map(promise_at).fold(0.0, f64::max), hypothesis.key.clone()));
    }
    promises.sort_by(|a, b| b.0.total_cmp(&a.0));
    let dropped = promises.get(budget::SHORTLIST..).unwrap_or_default();
    hypotheses.retain(|scoped| dropped.iter().all(|(_, key)| *key != scoped.hypothesis.key));
    hypotheses
}

fn probes(scale: &Scale) -> impl Iterator<Item = f64> {
    let centre = scale.centre();
    scale
        .range
        .map(|end| centre * (end / centre).powf(SHARE_OF_RANGE))
        .into_iter()
        .filter(|&value| is_allowed(scale, value))
}
