//! Whether a mistake may be named. [`Claim`] has one test for each row of the table in `docs/explain.md`.

mod gains;
mod overflow;
mod rounding;
#[cfg(test)]
mod tests;
pub mod thresholds;

use std::cell::OnceCell;

use layerbisect_dump::Site;

use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Parameter};
use crate::residuals::{Noise, Projection, Residuals, quantile};
pub use gains::proved_gains;
pub use overflow::Overflow;
use thresholds::*;

/// That the port makes one mistake in some steps, besides the `others`.
pub struct Claim<'a> {
    residuals: &'a Residuals<'a>,
    steps: Vec<usize>,
    candidate: &'a Candidate,
    others: Candidates,
    all: Candidates,
    projection: OnceCell<Projection>,
}

impl<'a> Claim<'a> {
    pub fn new(residuals: &'a Residuals, steps: &[usize], candidate: &'a Candidate, others: Candidates) -> Self {
        let all = others.with(candidate);
        Self { residuals, steps: steps.to_vec(), candidate, others, all, projection: OnceCell::new() }
    }

    /// The tests that the steps of a search can decide for one mistake of a set.
    pub fn signature_is_there(&self) -> bool {
        self.is_significant() && self.has_full_size() && self.fits_each_row()
    }

    /// One step can pass by luck, so a mistake is tested again on all the steps that it was found in.
    /// `peers` are the steps of their kind.
    pub fn holds_throughout(self, peers: &[usize]) -> bool {
        let claim = self.where_explained();
        if claim.steps.is_empty() || claim.is_no_look_alike() {
            return true;
        }
        let retested = &claim.steps[..claim.steps.len().min(RETESTED_STEPS)];
        claim.leaves_steps_like_their_peers(peers)
            && Claim::new(claim.residuals, retested, claim.candidate, claim.others.clone()).misfit_is_noise()
            && claim.is_no_chance()
    }

    /// The tests against the rarer kinds of rounding error, which cost too much to be put to every hypothesis.
    pub fn is_no_chance(&self) -> bool {
        self.stays_significant() && self.is_more_than_flips()
    }

    /// Whether the port has so much of the signature that it has a bug, if only a similar one.
    pub fn shows_a_bug(&self) -> bool {
        let is_clear = |projection: &Projection| projection.z_score() >= Z_SCORE_ALONE && projection.log_odds() > 0.0;
        is_clear(self.projection())
            && self.is_above_bias()
            && is_clear(&self.by_many_draws())
            && self.is_more_than_flips()
    }

    /// Rules out an error of rounding that all rows share, such as that of a row which they all attend to. Only the
    /// draws show how large those are, and a few draws often show too little. Over many steps it averages out.
    fn stays_significant(&self) -> bool {
        self.steps.len() > RETESTED_STEPS || self.by_many_draws().z_score() >= Z_SCORE
    }

    fn by_many_draws(&self) -> Projection {
        self.residuals.project_with_draws(&self.steps, &self.all, &self.others, Noise::Own, budget::draws_to_confirm)
    }

    /// Rules out a mistake that fits because it tips a few near-ties, as rounding may have done too.
    fn is_more_than_flips(&self) -> bool {
        let Self { residuals, steps, all, others, .. } = self;
        if !steps.iter().any(|&step| residuals.makes_choices(step, others)) {
            return true;
        }
        let (surprises, rest): (Vec<f64>, Vec<Projection>) =
            steps.iter().filter_map(|&step| residuals.apart_from_flips(step, all, others)).unzip();
        let z_score = rest.into_iter().sum::<Projection>().z_score().max(0.0);
        2.0 * surprises.into_iter().sum::<f64>() + z_score.powi(2) >= Z_SCORE.powi(2)
    }

    /// Rules out a known mistake that mimics in some layers the unknown bug that is left in their `peers`.
    /// Some steps may be known to hold one under the noise: those are `faintly_wrong`.
    pub fn is_apart_from_unknown_bugs(&self, peers: &[usize], faintly_wrong: &[usize]) -> bool {
        let is_wrong = |peer: &usize| faintly_wrong.contains(peer) || self.residuals.is_unexplained(*peer, &self.all);
        self.steps.is_empty() || self.is_no_look_alike() || !peers.iter().any(is_wrong)
    }

    /// A step that is still wrong holds another bug, and says nothing about this one. If all are still wrong, nothing
    /// shows that there are two bugs, so all count, unless NaN or Inf has ended them.
    pub fn where_explained(mut self) -> Self {
        let is_explained = |step: &usize| self.residuals.excess(*step, &self.all) <= 1.0;
        let blows_up = |step: &usize| self.residuals.replays.first_non_finite(*step).is_some();
        if self.steps.iter().any(|step| is_explained(step) || blows_up(step)) {
            self.steps.retain(is_explained);
        }
        Self { projection: OnceCell::new(), ..self }
    }

    /// Rules out a mistake that is only partly there.
    fn has_full_size(&self) -> bool {
        let projection = self.projection();
        (projection.size() - 1.0).abs() <= SIZE_TOLERANCE + SIZE_STANDARD_ERRORS * projection.standard_error()
    }

    /// Rules out a tiny signature that fits by chance, or that is the bias of rounding.
    fn is_significant(&self) -> bool {
        self.projection().z_score() >= Z_SCORE && self.is_above_bias()
    }

    /// Rules out a known mistake that mimics an unknown one on average.
    fn fits_each_row(&self) -> bool {
        self.misfit_is_noise() || self.is_no_look_alike()
    }

    /// Rules out mistakes that explain only a part of the error. `known` were found earlier, and `all` has those too.
    pub fn leaves_only_rounding(residuals: &Residuals, steps: &[usize], known: &Candidates, all: &Candidates) -> bool {
        steps.iter().all(|&step| {
            let Some(left) = residuals.residual(step, all, Noise::Own) else { return false };
            left.is_plain_rounding()
                || left.excess() <= 1.0 && residuals.share_left(&[step], all, known) <= LEFT_OF_A_GROSS_ERROR
        })
    }

    /// Rules out the small part of an unknown bug that happens to look like a known one. The port's other layers show
    /// how much noise it really has, and the steps may not stay above that by more than the mistake took away.
    fn leaves_steps_like_their_peers(&self, peers: &[usize]) -> bool {
        let Some(rise) = self.residuals.rise(&self.steps, peers, &self.all) else { return true };
        let left = self.share_left();
        let left_above_peers = left * (1.0 - rise.powi(-2));
        !(rise > CLEAR_RISE && left_above_peers > 1.0 - left)
    }

    /// Rules out a faint look-alike. A value that was fitted has the right size whatever the bug is, so only its shape
    /// speaks for the mistake. That shows poorly under noise, and not at all in the few rows of decode steps.
    /// A usual value was not free to fit.
    pub fn fitted_value_explains_enough(&self) -> bool {
        let (Parameter::Scale(scale), Some(&first)) = (self.candidate.parameter(), self.steps.first()) else {
            return true;
        };
        match self.residuals.step(first).to {
            to if to.site == Site::Argmax => true,
            to if to.decode => self.is_no_look_alike(),
            _ => scale.usual.contains(&self.candidate.setting.number) || self.share_left() <= LEFT_BY_A_FITTED_VALUE,
        }
    }

    /// Rules out a mistake in some rows that is a small part of an unknown bug in others. `errors` are those of each row
    /// at the first step's tap, which compare has failed.
    pub fn reaches_the_worst_rows(&self, errors: &[f32]) -> bool {
        let least = WORST_ROWS * quantile(errors, 1.0) as f32;
        let changed = self.residuals.changed_rows(self.steps[0], &self.all, Candidates::HEALTHY);
        let is_among_worst = |row: usize| errors.get(row).is_some_and(|&error| error >= least);
        self.is_no_look_alike() || changed.is_none_or(|rows| rows.into_iter().any(is_among_worst))
    }

    /// Rules out a guess between look-alikes.
    pub fn beats(&self, rival: &Candidate) -> bool {
        self.residuals.project(&self.steps, &self.all, &self.others.with(rival), Noise::Own).log_odds() >= RIVAL_ODDS
    }

    fn projection(&self) -> &Projection {
        self.projection.get_or_init(|| self.residuals.project(&self.steps, &self.all, &self.others, Noise::Own))
    }

    fn share_left(&self) -> f64 {
        self.residuals.share_left(&self.steps, &self.all, &self.others)
    }

    fn is_above_bias(&self) -> bool {
        self.steps.iter().any(|&step| self.residuals.in_roundings(step, &self.all, &self.others) > ROUNDING_BIAS)
    }

    pub fn is_no_look_alike(&self) -> bool {
        self.share_left() <= LEFT_BY_NO_LOOK_ALIKE
    }

    fn misfit_is_noise(&self) -> bool {
        let misfit = self.projection().row_misfit;
        let limit = ROW_MISFIT + ROW_MISFIT_DEVIATIONS * (2.0 / misfit.rows).sqrt();
        misfit.of_noise == 0.0 || misfit.of_port / misfit.of_noise <= limit
    }
}
