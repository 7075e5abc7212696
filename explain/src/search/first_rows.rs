//! A prompt's first rows are a prompt too, and a costly step is searched on those before it is proved on all.

use std::collections::HashMap;
use std::rc::Rc;

use layerbisect_dump::Site;
use ndarray::s;

use super::fit::{Fitter, Trial, lies_beyond};
use crate::backend::{Backend, Draw, Matrix, NearTie, Observed, Step, StepInputs};
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Scoped};
use crate::proof::thresholds::ROUNDING_BIAS;
use crate::residuals::{Replays, Residuals};

/// A backend whose prompt ends after this many rows.
pub struct FirstRows<'a> {
    whole: &'a Residuals<'a>,
    steps: Vec<Step>,
    rows: usize,
    /// By step. Each draw of noise is added to one of these.
    healthy: HashMap<usize, Matrix>,
}

impl<'a> FirstRows<'a> {
    /// The shortest first. None if the backend can't cut these steps, or they are not worth it.
    pub fn ladder(whole: &'a Residuals<'a>, steps: &[usize]) -> Vec<Self> {
        let counts = budget::shorter_prompts(whole.step(steps[0]), first_row(whole, steps));
        counts.into_iter().filter_map(|rows| Self::new(whole, steps, rows)).collect()
    }

    /// Too few rows for a proof. `None` unless they are so wrong beside the `known` mistakes that they can refute a guess.
    pub fn glance(whole: &'a Residuals<'a>, steps: &[usize], known: &Candidates) -> Option<Self> {
        (whole.step(steps[0]).to.site != Site::Argmax).then_some(())?;
        let glance = Self::new(whole, steps, first_row(whole, steps) + budget::GLANCED_ROWS)?;
        let loss = glance.residuals().loss(steps, known) / steps.len() as f64;
        (loss.is_finite() && loss > 1.5 * budget::REFUTING_LOSS).then_some(glance)
    }

    fn new(whole: &'a Residuals<'a>, steps: &[usize], rows: usize) -> Option<Self> {
        let shortened = |step: &Step| Step { context: rows, ..step.clone() };
        let shortened = whole.replays.backend.steps().iter().map(shortened).collect();
        let healthy = steps.iter().map(|&step| Some((step, healthy_first_rows(whole, step, rows)?)));
        Some(Self { whole, steps: shortened, rows, healthy: healthy.collect::<Option<_>>()? })
    }

    pub fn residuals(&self) -> Residuals<'_> {
        Residuals::new(Rc::new(Replays::new(self, &self.whole.replays.progress)), self.whole.precision)
    }
}

/// `None` if they aren't those of the whole prompt. A row can depend on the prompt's length, as with a dynamic rope.
fn healthy_first_rows(residuals: &Residuals, step: usize, rows: usize) -> Option<Matrix> {
    const SAME: f32 = 1e-3;
    let whole = residuals.replays.exact(step, Candidates::HEALTHY)?;
    let own = residuals.replays.backend.replay_first_rows(step, Candidates::HEALTHY, None, rows)?;
    let squares = |matrix: &Matrix| matrix.fold(0.0, |sum, value| sum + value * value);
    (squares(&(&own - &whole.slice(s![..rows, ..]))) <= SAME.powi(2) * squares(&own)).then_some(own)
}

/// The first that the port has in all of these steps.
fn first_row(residuals: &Residuals, steps: &[usize]) -> usize {
    steps.iter().filter_map(|&step| Some(residuals.replays.observed(step)?.first_row())).max().unwrap_or(0)
}

/// Of each hypothesis's guesses, those that fit these first rows nearly as well as the best of all guesses, or as none.
/// A number keeps its best guess, to be refined.
pub fn not_refuted(
    rows: &Residuals,
    steps: &[usize],
    base: &Candidates,
    guesses: Vec<Vec<Candidate>>,
) -> Vec<Vec<Candidate>> {
    let trials = tried(rows, steps, base, guesses);
    let best = trials.iter().flatten().map(|trial| trial.loss).fold(rows.loss(steps, base), f64::min);
    let limit = best + budget::REFUTING_LOSS * steps.len() as f64;
    let is_idle =
        |guess: &Candidate| steps.iter().all(|&step| rows.in_roundings(step, &base.with(guess), base) <= ROUNDING_BIAS);
    let kept = |mut trials: Vec<Trial>| {
        // Of a scale's guesses that do less than rounding's bias, the furthest will do. A fit can go back from there.
        let finite = trials.iter().filter(|trial| trial.loss.is_finite());
        let idle = Vec::from_iter(finite.map(|trial| trial.candidate.clone()).filter(is_idle));
        trials.retain(|trial| !idle.iter().any(|further| lies_beyond(further, &trial.candidate)));
        let own_best = trials.iter().enumerate().min_by(|(_, a), (_, b)| a.loss.total_cmp(&b.loss));
        let own_best = own_best.filter(|(_, trial)| trial.candidate.has_number()).map(|(index, _)| index);
        // A mistake that needs more rows may be impossible on these.
        let is_kept = |(index, trial): &(usize, Trial)| {
            trial.loss <= limit || trial.loss.is_infinite() || Some(*index) == own_best
        };
        trials.into_iter().enumerate().filter(is_kept).map(|(_, trial)| trial.candidate).collect()
    };
    trials.into_iter().map(kept).collect()
}

/// A guess such as a window of 32 leaves that many rows as they are. It needs no replay if another guess fits those far
/// better, so such guesses go last.
fn tried(rows: &Residuals, steps: &[usize], base: &Candidates, guesses: Vec<Vec<Candidate>>) -> Vec<Vec<Trial>> {
    let (fitter, step) = (Fitter::new(rows, steps, base), rows.step(steps[0]));
    let mut trials: Vec<Vec<Trial>> = vec![Vec::new(); guesses.len()];
    let mut waiting = Vec::from_iter(guesses.into_iter().enumerate());
    waiting.sort_by_key(|(_, guesses)| guesses.iter().any(|guess| guess.spared_rows() > 0));
    let stage = format!("trying hypotheses on {} rows of {}", step.context, step.to);
    for (index, mut guesses) in rows.replays.progress.over(stage, waiting.into_iter()) {
        // The least number stays, to be refined.
        let least = guesses.iter().map(Candidate::spared_rows).min().unwrap_or(0);
        let refutes = |best: &Trial, spared: usize| {
            let gain =
                rows.loss_before(spared, steps, base) - rows.loss_before(spared, steps, &base.with(&best.candidate));
            gain > budget::REFUTING_LOSS * steps.len() as f64
        };
        let best = trials.iter().flatten().min_by(|a, b| a.loss.total_cmp(&b.loss));
        guesses.retain(|guess| {
            guess.spared_rows() == least || !best.is_some_and(|best| refutes(best, guess.spared_rows()))
        });
        trials[index] = fitter.first_trials(guesses);
    }
    trials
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
        let known = self.healthy.get(&step).filter(|_| mistakes.0.is_empty()).cloned();
        let exact = known.or_else(|| replays.backend.replay_first_rows(step, mistakes, None, self.rows))?;
        let Some(draw) = noise else { return Some(exact) };
        Some(exact + replays.noise(step, mistakes, draw)?.slice(s![..self.rows, ..]))
    }

    fn near_ties(&self, step: usize, mistakes: &Candidates, _: Draw) -> Option<Vec<NearTie>> {
        Some(self.whole.replay(step, mistakes, 1)?.near_ties.get(..self.rows)?.to_vec())
    }

    fn inputs(&self, step: usize) -> StepInputs {
        self.whole.replays.backend.inputs(step)
    }
}
