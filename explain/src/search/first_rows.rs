//! A prompt's first rows are a prompt too, and a costly step is searched on those before it is proved on all.

use std::rc::Rc;

use ndarray::s;

use super::fit::{Fitter, Trial};
use crate::backend::{Backend, Draw, Matrix, NearTie, Observed, Step, StepInputs};
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Scoped};
use crate::residuals::{Replays, Residuals};

/// A backend whose prompt ends after this many rows.
pub struct FirstRows<'a> {
    whole: &'a Residuals<'a>,
    steps: Vec<Step>,
    rows: usize,
}

impl<'a> FirstRows<'a> {
    /// The shortest first. None if the backend can't cut these steps, or they are not worth it.
    pub fn ladder(whole: &'a Residuals<'a>, steps: &[usize]) -> Vec<Self> {
        let first_row = steps.iter().filter_map(|&step| Some(whole.replays.observed(step)?.first_row())).max();
        let cut = |rows: usize| {
            let shortened = |step: &Step| Step { context: rows, ..step.clone() };
            Self { whole, steps: whole.replays.backend.steps().iter().map(shortened).collect(), rows }
        };
        let counts = budget::shorter_prompts(whole.step(steps[0]), first_row.unwrap_or(0));
        counts.into_iter().map(cut).filter(|cut| steps.iter().all(|&step| cut.agrees_with_whole(step))).collect()
    }

    pub fn residuals(&self) -> Residuals<'_> {
        Residuals::new(Rc::new(Replays::new(self, &self.whole.replays.progress)), self.whole.precision)
    }

    /// It doesn't where a row depends on the prompt's length or on later rows, as with a dynamic rope.
    fn agrees_with_whole(&self, step: usize) -> bool {
        const SAME: f32 = 1e-3;
        let whole = self.whole.replays.exact(step, Candidates::HEALTHY);
        let Some((own, whole)) = self.replay(step, Candidates::HEALTHY, None).zip(whole) else { return false };
        let squares = |matrix: &Matrix| matrix.fold(0.0, |sum, value| sum + value * value);
        squares(&(&own - &whole.slice(s![..self.rows, ..]))) <= SAME.powi(2) * squares(&own)
    }
}

/// Of each hypothesis's guesses, those that fit these first rows nearly as well as the best of all guesses, or as none.
/// A value keeps its best guess, to be refined.
pub fn not_refuted(
    rows: &Residuals,
    steps: &[usize],
    base: &Candidates,
    guesses: Vec<Vec<Candidate>>,
) -> Vec<Vec<Candidate>> {
    let (fitter, step) = (Fitter::new(rows, steps, base), rows.step(steps[0]));
    let stage = format!("trying hypotheses on {} rows of {}", step.context, step.to);
    let tried = |guesses| fitter.first_trials(guesses);
    let trials: Vec<Vec<Trial>> = rows.replays.progress.over(stage, guesses.into_iter()).map(tried).collect();
    let best = trials.iter().flatten().map(|trial| trial.loss).fold(rows.loss(steps, base), f64::min);
    let limit = best + budget::REFUTING_LOSS * steps.len() as f64;
    let kept = |trials: Vec<Trial>| {
        let own_best = trials.iter().enumerate().min_by(|(_, a), (_, b)| a.loss.total_cmp(&b.loss));
        let own_best = own_best.filter(|(_, trial)| trial.candidate.has_value()).map(|(index, _)| index);
        // A mistake that needs more rows may be impossible on these.
        let is_kept = |(index, trial): &(usize, Trial)| {
            trial.loss <= limit || trial.loss.is_infinite() || Some(*index) == own_best
        };
        trials.into_iter().enumerate().filter(is_kept).map(|(_, trial)| trial.candidate).collect()
    };
    trials.into_iter().map(kept).collect()
}

impl Backend for FirstRows<'_> {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn observed(&self, step: usize) -> Option<Observed> {
        // Evidence reads no more of these rows than a replay has.
        self.whole.replays.observed(step).map(|observed| Observed::clone(observed))
    }

    fn hypotheses(&self, step: usize) -> Vec<Scoped> {
        self.whole.replays.hypotheses(&[step])
    }

    /// The noise is that of the whole prompt, which the proof needs anyway.
    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix> {
        let replays = &self.whole.replays;
        let exact = replays.backend.replay_first_rows(step, mistakes, None, self.rows)?;
        let Some(draw) = noise else { return Some(exact) };
        Some(exact + replays.noise(step, mistakes, draw)?.slice(s![..self.rows, ..]))
    }

    fn near_ties(&self, step: usize, mistakes: &Candidates, noise: Draw) -> Option<Vec<NearTie>> {
        Some(self.whole.replays.near_ties(step, mistakes, noise.precision).get(..self.rows)?.to_vec())
    }

    fn inputs(&self, step: usize) -> StepInputs {
        self.whole.replays.backend.inputs(step)
    }
}
