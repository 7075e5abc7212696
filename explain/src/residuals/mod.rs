//! What is left of the port's output after a replay is taken away, measured against the noise of its precision.
//!
//! These are measurements only. What counts as too much is for the proof to say.

mod evidence;
mod flips;
mod floats;
mod projection;
mod replays;
mod statistics;
mod tokens;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use layerbisect_dump::{Part, Precision, Site};

pub use evidence::Residual;
use evidence::{Evidence, Replay, Surprise};
use floats::{FloatEvidence, LeastNoise};
pub use projection::{Projection, RowMisfit};
pub use replays::Replays;
use statistics::mean_square;
pub use statistics::{distance, is_finite, norm, quantile};
use tokens::TokenEvidence;

use crate::backend::{Draw, Matrix, Observed, Step};
use crate::budget;
use crate::hypothesis::Candidates;

/// Whose draws of noise a measurement uses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Noise {
    /// The healthy replay's, which are there anyway. For a long prompt they are made on its first rows.
    Healthy,
    /// New ones with the mistakes made, since a mistake can make a step noisier.
    Own,
}

/// A row that changes by less than this share has only been summed in another order.
const UNCHANGED: f32 = 1e-5;

/// A step, the mistakes that act in it, and the noise.
type Key = (usize, String, Noise);

/// The residuals of one port at one precision.
pub struct Residuals<'a> {
    pub replays: Rc<Replays<'a>>,
    pub precision: Precision,
    evidence: Vec<OnceCell<Option<Box<dyn Evidence>>>>,
    measured: RefCell<HashMap<Key, Option<Rc<Residual>>>>,
}

impl<'a> Residuals<'a> {
    pub fn new(replays: Rc<Replays<'a>>, precision: Precision) -> Self {
        let evidence = replays.backend.steps().iter().map(|_| OnceCell::new()).collect();
        Self { replays, precision, evidence, measured: RefCell::default() }
    }

    pub fn step(&self, step: usize) -> &'a Step {
        self.replays.step(step)
    }

    /// Whether the dumps hold all that a replay of the step needs.
    pub fn can_replay(&self, step: usize) -> bool {
        self.evidence(step).is_some()
    }

    /// Infinite if the mistakes make a replay impossible.
    pub fn loss(&self, steps: &[usize], mistakes: &Candidates) -> f64 {
        self.loss_before(usize::MAX, steps, mistakes)
    }

    /// The same for the rows before `end` alone.
    pub fn loss_before(&self, end: usize, steps: &[usize], mistakes: &Candidates) -> f64 {
        let loss = |step: usize| {
            let losses = self.evidence(step)?.losses(&*self.comparable(step, mistakes)?);
            Some(losses.into_iter().take(end.saturating_sub(self.replays.observed(step)?.first_row())).sum())
        };
        steps.iter().map(|&step| loss(step).unwrap_or(f64::INFINITY)).sum()
    }

    pub fn least_gain(&self, step: usize) -> f64 {
        self.evidence(step).map_or(0.0, |evidence| evidence.least_gain())
    }

    /// How many rows of the step's output the port has.
    pub fn rows_of_port(&self, step: usize) -> usize {
        let healthy = self.residual(step, Candidates::HEALTHY, Noise::Healthy);
        healthy.map_or(0, |left| left.rows.iter().filter(|error| !error.is_nan()).count())
    }

    /// The squared error that is left in these steps; infinite if the mistakes make a replay impossible.
    pub fn energy(&self, steps: &[usize], mistakes: &Candidates) -> f64 {
        let energy = |step: usize| Some(self.evidence(step)?.energy(&*self.comparable(step, mistakes)?));
        steps.iter().map(|&step| energy(step).unwrap_or(f64::INFINITY)).sum()
    }

    /// The share of the squared error beside `without` that is left beside `with`.
    pub fn share_left(&self, steps: &[usize], with: &Candidates, without: &Candidates) -> f64 {
        self.energy(steps, with) / self.energy(steps, without)
    }

    /// How far apart two replays are, as a multiple of the error that merely storing the rows makes.
    pub fn in_roundings(&self, step: usize, with: &Candidates, without: &Candidates) -> f64 {
        let Some((with, without)) = self.comparable(step, with).zip(self.comparable(step, without)) else { return 0.0 };
        let relative =
            |(with, without)| f64::from(distance(with, without) / norm(without).max(1e-12)).min(f64::from(f32::MAX));
        let rows: Vec<f64> = with.outer_iter().zip(without.outer_iter()).map(relative).collect();
        mean_square(&rows).sqrt() / self.storage_error(step)
    }

    /// Splits the evidence for `with` in two. Where its signature may be the flip of a near-tie, a row says no more than
    /// that rounding seldom flips it: this gives minus the logarithm of that chance. The other rows give a projection.
    pub fn apart_from_flips(&self, step: usize, with: &Candidates, without: &Candidates) -> Option<(f64, Projection)> {
        let (ties, without) = (self.replays.near_ties(step, without, self.precision), self.comparable(step, without)?);
        let replay = self.replay_with(step, with, Noise::Own, budget::draws(self.step(step)))?;
        let (mut steady, mut surprise) = (Matrix::clone(&replay.exact), 0.0);
        for ((tie, mut row), healthy) in ties.iter().zip(steady.outer_iter_mut()).zip(without.outer_iter()) {
            if flips::may_have_made(tie, distance(row.view(), healthy)) {
                surprise -= flips::chance(tie).ln();
                row.assign(&healthy);
            }
        }
        Some((surprise, self.evidence(step)?.project(&Replay { exact: steady.into(), ..replay }, &without)))
    }

    pub fn makes_choices(&self, step: usize, mistakes: &Candidates) -> bool {
        !self.replays.near_ties(step, mistakes, self.precision).is_empty()
    }

    /// Those in which two replays differ.
    pub fn changed_rows(&self, step: usize, with: &Candidates, without: &Candidates) -> Option<Vec<usize>> {
        let (with, without) = self.comparable(step, with).zip(self.comparable(step, without))?;
        let is_changed = |&row: &usize| distance(with.row(row), without.row(row)) > UNCHANGED * norm(without.row(row));
        Some((0..with.nrows()).filter(is_changed).collect())
    }

    /// How much of the error these mistakes could take away at their best size. Only the order means anything.
    pub fn promise(&self, steps: &[usize], with: &Candidates, without: &Candidates) -> f64 {
        let promise = |&step: &usize| {
            Some(self.evidence(step)?.promise(&*self.comparable(step, with)?, &*self.comparable(step, without)?))
        };
        steps.iter().filter_map(promise).filter(|promise| promise.is_finite()).sum()
    }

    pub fn residual(&self, step: usize, mistakes: &Candidates, noise: Noise) -> Option<Rc<Residual>> {
        let key = (step, self.replays.acting_in(step, mistakes).to_string(), noise);
        let measure = || {
            let replay = self.replay_with(step, mistakes, noise, budget::draws_for_rows(self.step(step)));
            Some(Rc::new(self.evidence(step)?.residual(&replay?)))
        };
        self.measured.borrow_mut().entry(key).or_insert_with(measure).clone()
    }

    /// As [`residual`](Self::residual), with as many draws of its own noise as the budget allows.
    pub fn residual_by_many_draws(&self, step: usize, mistakes: &Candidates) -> Option<Residual> {
        let replay = self.replay_with(step, mistakes, Noise::Own, budget::draws_to_confirm(self.step(step)))?;
        Some(self.evidence(step)?.residual(&replay))
    }

    /// What is left beside any output of the step, in units of the noise that the step has with these mistakes.
    pub fn residual_beside(&self, step: usize, output: &Matrix, mistakes: &Candidates) -> Option<Residual> {
        let replay = self.replay_with(step, mistakes, Noise::Own, budget::draws_for_rows(self.step(step)))?;
        let exact = Rc::new(output.clone());
        (exact.dim() == replay.exact.dim()).then_some(())?;
        Some(self.evidence(step)?.residual(&Replay { exact, ..replay }))
    }

    /// Whether the port is nearer to the mistakes `with` than to `without`.
    pub fn project(&self, steps: &[usize], with: &Candidates, without: &Candidates, noise: Noise) -> Projection {
        self.project_with_draws(steps, with, without, noise, budget::draws)
    }

    pub fn project_with_draws(
        &self,
        steps: &[usize],
        with: &Candidates,
        without: &Candidates,
        noise: Noise,
        draws: fn(&Step) -> usize,
    ) -> Projection {
        let of_step = |&step: &usize| {
            let without = self.comparable(step, without)?;
            if self.replays.exact(step, with)? == without {
                return None;
            }
            let with = self.replay_with(step, with, noise, draws(self.step(step)))?;
            Some(self.evidence(step)?.project(&with, &without))
        };
        steps.iter().filter_map(of_step).sum()
    }

    pub fn replay(&self, step: usize, mistakes: &Candidates, draws: usize) -> Option<Replay> {
        let exact = self.replays.exact(step, mistakes)?;
        let draw = |index| self.replays.noise(step, mistakes, Draw { precision: self.precision, index });
        let noise: Vec<_> = (0..draws).map(draw).collect::<Option<_>>()?;
        let is_far_off = noise.first().is_some_and(|noise| self.is_beyond_flips(step, &exact, noise));
        let near_ties = if is_far_off { [].into() } else { self.replays.near_ties(step, mistakes, self.precision) };
        Some(Replay { exact, noise, near_ties })
    }

    /// Whether most rows are far off. Near-ties would then excuse the worst rows, and not those that have flipped.
    fn is_beyond_flips(&self, step: usize, exact: &Matrix, noise: &Matrix) -> bool {
        let Some(Observed::Floats { rows, first_row }) = self.replays.observed(step).map(Rc::as_ref) else {
            return false;
        };
        let replayed = exact.outer_iter().zip(noise.outer_iter()).skip(*first_row);
        let in_noise = |(ours, (exact, noise))| distance(ours, exact) / norm(noise);
        self.step(step).layers.len() == 1
            && rows.ncols() == exact.ncols()
            && flips::are_too_many(&Vec::from_iter(rows.outer_iter().zip(replayed).map(in_noise)))
    }

    fn healthy_replay(&self, step: usize) -> Option<Replay> {
        let from_first_rows = |rows: usize| {
            let exact = self.replay(step, Candidates::HEALTHY, 0).filter(|exact| exact.near_ties.is_empty())?;
            let noise = self.replays.noise_from_first_rows(step, Draw { precision: self.precision, index: 0 }, rows)?;
            Some(Replay { noise: vec![noise], ..exact })
        };
        let from_all_rows = || self.replay(step, Candidates::HEALTHY, budget::draws_for_rows(self.step(step)));
        budget::rows_for_noise(self.step(step)).and_then(from_first_rows).or_else(from_all_rows)
    }

    /// `None` for a step that ends in `argmax`, and where the port's rows aren't those of a replay.
    pub fn float_evidence(&self, step: usize) -> Option<FloatEvidence> {
        let observed = self.replays.observed(step)?;
        let Observed::Floats { rows, first_row } = &**observed else { return None };
        let exact = self.replays.exact(step, Candidates::HEALTHY)?;
        let present = *first_row..exact.nrows().min(first_row + rows.nrows());
        let fits = rows.ncols() == exact.ncols() && (self.step(step).is_text() || rows.nrows() == exact.nrows());
        if !fits || present.is_empty() {
            return None;
        }
        let healthy = self.healthy_replay(step)?;
        let least = LeastNoise {
            storage_error: self.storage_error(step),
            is_even: self.step(step).to.site == Site::Logits,
            summands: self.residual_stream(step, &exact).unwrap_or_default(),
        };
        Some(FloatEvidence::new(observed.clone(), present, &healthy, least))
    }

    /// The norms of the rows that enter a step of text layers, one for each row of its `output`.
    fn residual_stream(&self, step: usize, output: &Matrix) -> Option<Vec<f32>> {
        let Step { to, context, .. } = self.step(step);
        matches!(to.site, Site::Layer(_, Part::Out)).then_some(())?;
        let input: Matrix = self.replays.backend.inputs(step).input?.into_dimensionality().ok()?;
        let first = if to.decode { context.checked_sub(output.nrows())? } else { 0 };
        Some(input.outer_iter().skip(first).map(norm).collect())
    }

    fn evidence(&self, step: usize) -> Option<&dyn Evidence> {
        let make = || -> Option<Box<dyn Evidence>> {
            let Observed::Tokens { chosen, first_row } = &**self.replays.observed(step)? else {
                return Some(Box::new(self.float_evidence(step)?));
            };
            let healthy = self.replay(step, Candidates::HEALTHY, budget::draws(self.step(step)))?;
            let present = *first_row..healthy.exact.nrows().min(first_row + chosen.len());
            (!present.is_empty())
                .then(|| Box::new(TokenEvidence::new(present, &healthy, self.storage_error(step))) as _)
        };
        self.evidence[step].get_or_init(make).as_deref()
    }

    /// The relative error of merely storing a value. Engines leave the tower unquantised.
    fn storage_error(&self, step: usize) -> f64 {
        match if self.step(step).is_text() { self.precision } else { self.precision.min(Precision::Bf16) } {
            Precision::F32 => 1e-5,
            Precision::F16 => 3e-4,
            _ => 1.6e-3,
        }
    }

    /// A replay with other mistakes may cut the pictures otherwise, and then fits nothing.
    fn comparable(&self, step: usize, mistakes: &Candidates) -> Option<Rc<Matrix>> {
        let healthy = self.replays.exact(step, Candidates::HEALTHY)?;
        self.replays.exact(step, mistakes).filter(|exact| exact.dim() == healthy.dim())
    }

    fn replay_with(&self, step: usize, mistakes: &Candidates, noise: Noise, draws: usize) -> Option<Replay> {
        let exact = self.comparable(step, mistakes)?;
        match noise {
            // Choices of tokens are always judged by the noise that their evidence was made with.
            _ if self.step(step).to.site == Site::Argmax => {
                Some(Replay { exact, noise: Vec::new(), near_ties: [].into() })
            }
            Noise::Healthy => Some(Replay { exact, ..self.healthy_replay(step)? }),
            Noise::Own => self.replay(step, mistakes, draws),
        }
    }
}
