//! Finds the mistakes that reproduce a port's error.
//!
//! `order` picks the steps, `group` searches some of them together, `guesses` and `fit` find each hypothesis's value,
//! and `extent` finds the layers of one that was proved.

mod extent;
mod fit;
mod group;
mod guesses;
mod jumps;
mod non_finite;
mod order;
mod same_function;
mod shortlist;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use indicatif::ProgressBar;
use layerbisect_compare::{PrecisionSource, Report, Status};
use layerbisect_dump::{Precision, Site};

pub use extent::Finding;
pub use order::{Findings, Search};

use crate::backend::{Backend, Observed};
use crate::budget;
use crate::hypothesis::Candidates;
use crate::proof::thresholds::EXACT_ROW;
use crate::residuals::{Noise, Replays, Residuals};

/// What the search found in one port.
pub struct Diagnosis<'a> {
    pub(crate) residuals: Residuals<'a>,
    pub(crate) found: Findings,
}

/// Searches the port that `backend` replays. `report` is compare's.
pub fn diagnose<'a>(backend: &'a dyn Backend, report: &Report, progress: &ProgressBar) -> Diagnosis<'a> {
    let replays = Rc::new(Replays::new(backend));
    let at = |precision| Diagnosis::at(Residuals::new(replays.clone(), precision), report, progress);
    if report.precision_source != PrecisionSource::Assumed {
        return at(report.precision);
    }
    let assumed = Residuals::new(replays.clone(), report.precision);
    if has_exact_row(&assumed) {
        return at(Precision::F32);
    }
    let first = Diagnosis::at(assumed, report, progress);
    if !first.has_unexplained_step() || !first.is_noisy_throughout() {
        return first;
    }
    // The assumed precision gives way to a coarser one under which nothing is left unexplained.
    let coarser = [Precision::Q8, Precision::Q4].into_iter().filter(|&coarser| coarser > report.precision);
    coarser.map(at).find(|retry| !retry.has_unexplained_step()).unwrap_or(first)
}

/// Whether one step's own error is rounding at this precision. `None` if it can't be replayed.
pub fn is_rounding(backend: &dyn Backend, step: usize, precision: Precision) -> Option<bool> {
    let residuals = Residuals::new(Rc::new(Replays::new(backend)), precision);
    Some(residuals.residual(step, Candidates::HEALTHY, Noise::Own)?.excess() <= 1.0)
}

impl<'a> Diagnosis<'a> {
    /// The mistakes that were named and can be replayed.
    pub fn mistakes(&self) -> Candidates {
        self.found.mistakes()
    }

    pub fn has_unexplained_step(&self) -> bool {
        self.found.unexplained(&self.residuals).next().is_some()
    }

    /// A mistake in the prompt also shows in the decode steps, so those are examined only after a healthy prompt.
    fn at(residuals: Residuals<'a>, report: &Report, progress: &ProgressBar) -> Self {
        let has_exact_bug = report.tap.is_some_and(|tap| matches!(tap.site, Site::Ids | Site::Positions));
        let search =
            |decode| Search::new(&residuals, has_exact_bug, progress).run(&suspects(&residuals, report, decode));
        let prompt = search(false);
        if prompt.first_marked().is_some() || prompt.unexplained(&residuals).next().is_some() {
            return Self { residuals, found: prompt };
        }
        let decode = search(true);
        let found = Findings {
            examined: [prompt.examined, decode.examined].concat(),
            not_reproduced: [prompt.not_reproduced, decode.not_reproduced].concat(),
            ..decode
        };
        Self { residuals, found }
    }

    /// Quantisation leaves no layer as quiet as a finer precision would.
    fn is_noisy_throughout(&self) -> bool {
        let (residuals, mistakes) = (&self.residuals, self.mistakes());
        let mut layers = self.found.examined.iter().filter(|&&step| !residuals.step(step).layers.is_empty());
        layers.all(|&step| residuals.residual(step, &mistakes, Noise::Own).is_none_or(|left| left.level() > 1.0))
    }
}

/// The steps of the prompt or of decoding that are worth a replay.
fn suspects(residuals: &Residuals, report: &Report, decode: bool) -> Vec<usize> {
    let mut suspects = Vec::new();
    for (index, step) in residuals.replays.backend.steps().iter().enumerate() {
        let has_passed = report.tap_report(step.to).is_some_and(|tap| tap.status <= Status::Noise);
        if step.to.decode == decode && (step.is_text() || !has_passed || budget::is_cheap(step)) {
            suspects.push(index);
        }
    }
    suspects
}

/// Whether some row comes through one of the first layers exactly, which none does in 16-bit arithmetic.
fn has_exact_row(residuals: &Residuals) -> bool {
    let steps = residuals.replays.backend.steps();
    for step in (0..steps.len()).filter(|&step| steps[step].to.site.layer().is_some()).take(4) {
        let Some(left) = residuals.residual(step, Candidates::HEALTHY, Noise::Own) else { continue };
        let Some(Observed::Floats { rows, first_row }) = residuals.replays.observed(step).map(Rc::as_ref) else {
            continue;
        };
        // A row of zeros is exact in any arithmetic.
        let mut rows = rows.outer_iter().zip(&left.rows[*first_row..]);
        if rows.any(|(row, &error)| error < EXACT_ROW && row.iter().any(|&value| value != 0.0)) {
            return true;
        }
    }
    false
}
