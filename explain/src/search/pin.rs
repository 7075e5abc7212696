//! Says where the error of a step lies, when no hypothesis reproduces the whole step.

use std::rc::Rc;

use ndarray::Axis;

use super::group::{Found, Group};
use crate::backend::{Backend, Draw, Gains, Matrix, NearTie, Observed, Pattern, Step, StepInputs};
use crate::hypothesis::{Candidate, Candidates, Scoped};
use crate::proof::thresholds::LEFT_BY_NO_LOOK_ALIKE;
use crate::proof::{Claim, proved_gains};
use crate::residuals::{Noise, Replays, Residuals};

pub enum Pin {
    Gains(Pattern, Gains),
    /// A mistake that the port makes in the wrong rows, and not in the others.
    InSomeRows(Candidate),
}

impl Pin {
    pub fn is_origin(&self) -> bool {
        matches!(self, Self::Gains(Pattern::Origin, _))
    }
}

/// With the share of the wrong rows' squared error that it explains. `mistakes` are those that were found.
pub fn pin(residuals: &Residuals, step: usize, mistakes: &Candidates) -> Option<(Pin, f64)> {
    let by_gains = |pattern| {
        let progress = &residuals.replays.progress;
        (!progress.must_stop()).then_some(())?;
        progress.begin(format!("looking for the module that holds the error of {}", residuals.step(step).to), 1);
        proved_gains(residuals, step, mistakes, pattern).map(|(gains, share)| (Pin::Gains(pattern, gains), share))
    };
    let others =
        [Pattern::RowGains, Pattern::ChannelOffsets, Pattern::KeyGains, Pattern::BlockGains, Pattern::Directions];
    let others = others.into_iter().filter_map(by_gains);
    let in_rows = std::iter::once_with(|| in_wrong_rows(residuals, step, mistakes)).flatten();
    // Near the noise, one pattern can stand in for another, so a loose fit waits for a better one.
    let mut best: Option<(Pin, f64)> = None;
    for (pin, share) in by_gains(Pattern::ChannelGains).into_iter().chain(in_rows).chain(others) {
        if share >= 1.0 - LEFT_BY_NO_LOOK_ALIKE {
            return Some((pin, share));
        }
        best.get_or_insert((pin, share));
    }
    best.or_else(|| by_gains(Pattern::Origin))
}

fn in_wrong_rows(residuals: &Residuals, step: usize, known: &Candidates) -> Option<(Pin, f64)> {
    let left = residuals.residual(step, known, Noise::Own).filter(|left| left.surprise.is_none())?;
    let rows = left.wrong_rows();
    if rows.is_empty() || rows.len() == left.rows.iter().filter(|error| !error.is_nan()).count() {
        return None;
    }
    let (backend, progress) = (SomeRows { replays: &residuals.replays, rows }, &residuals.replays.progress);
    let (residuals, steps) = (&Residuals::new(Rc::new(Replays::new(&backend, progress)), residuals.precision), &[step]);
    let candidate = match Group::new(residuals, steps, known, true).alone(false) {
        Found::Proved(Candidates(mut proved)) if !progress.was_cut_short() => proved.pop()?,
        _ => return None,
    };
    let explained = 1.0 - residuals.share_left(steps, &known.with(&candidate), known);
    // The rows were chosen for their errors, so only a close fit is evidence.
    let is_close = Claim::new(residuals, steps, &candidate, known.clone()).is_no_look_alike();
    is_close.then_some((Pin::InSomeRows(candidate), explained))
}

/// A backend whose float steps have only these rows.
struct SomeRows<'a> {
    replays: &'a Replays<'a>,
    rows: Vec<usize>,
}

impl Backend for SomeRows<'_> {
    fn steps(&self) -> &[Step] {
        self.replays.backend.steps()
    }

    fn observed(&self, step: usize) -> Option<Observed> {
        let Observed::Floats { rows, first_row } = &**self.replays.observed(step)? else { return None };
        let wanted: Vec<usize> = self.rows.iter().map(|row| row - first_row).collect();
        Some(Observed::Floats { rows: rows.select(Axis(0), &wanted), first_row: 0 })
    }

    /// Numbers of rows and offsets are guessed from the rows' places, which are lost here.
    fn hypotheses(&self, step: usize) -> Vec<Scoped> {
        let mut all = self.replays.hypotheses(&[step]);
        all.retain(|scoped| !scoped.hypothesis.parameter.is_whole_number());
        all
    }

    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix> {
        let all = match noise {
            None => self.replays.exact(step, mistakes)?,
            Some(_) => Rc::new(self.replays.backend.replay(step, mistakes, noise)?),
        };
        self.rows.iter().all(|&row| row < all.nrows()).then(|| all.select(Axis(0), &self.rows))
    }

    fn near_ties(&self, step: usize, mistakes: &Candidates, noise: Draw) -> Option<Vec<NearTie>> {
        let all = self.replays.backend.near_ties(step, mistakes, noise)?;
        self.rows.iter().map(|&row| all.get(row).copied()).collect()
    }

    fn inputs(&self, _: usize) -> StepInputs {
        StepInputs::default()
    }
}
