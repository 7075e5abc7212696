//! Whether a residual is more than rounding explains.

use std::rc::Rc;

use super::thresholds::*;
use crate::budget;
use crate::hypothesis::Candidates;
use crate::residuals::{Noise, Residual, Residuals, quantile};

impl Residual {
    /// The largest of its statistics, each as a share of its limit. Above 1, it is more than rounding.
    pub fn excess(&self) -> f64 {
        let Some(surprise) = self.surprise else {
            // A quantile of a handful of rows is as unsteady as the worst of many.
            let few_rows = 1.0 + 1.0 / self.rows.iter().filter(|row| !row.is_nan()).count() as f64;
            let shares = ROW_LIMITS.map(|(share, limit)| quantile(&self.rows, 1.0 - share) / (limit * few_rows));
            return shares.into_iter().fold(0.0, f64::max);
        };
        let clear_flips = self.rows.iter().filter(|&&regret| regret > CLEAR_FLIP).count() as f64;
        let by_surprise = surprise.of_port / (SURPRISE_FACTOR * surprise.expected + SURPRISE_MARGIN);
        by_surprise.max(clear_flips / MOST_CLEAR_FLIPS).max(quantile(&self.rows, 1.0) / GROSS_FLIP)
    }

    /// Whether it is well within the limits.
    pub fn is_plain_rounding(&self) -> bool {
        self.level() <= PLAIN_LEVEL && self.excess() <= PLAIN_EXCESS
    }

    /// The rows that are wrong beyond doubt, and the raised ones that adjoin them. A step can also be wrong by its typical
    /// row alone, without any that stands out, and then all raised rows count.
    pub fn wrong_rows(&self) -> Vec<usize> {
        let (is_raised, is_wrong) =
            (|row: usize| self.rows[row] > RAISED_ROW, |&row: &usize| self.rows[row] > WRONG_ROW);
        let raised: Vec<usize> = (0..self.rows.len()).filter(|&row| is_raised(row)).collect();
        if !raised.iter().any(is_wrong) {
            return raised;
        }
        raised.chunk_by(|a, b| a + 1 == *b).filter(|run| run.iter().any(is_wrong)).flatten().copied().collect()
    }

    /// The typical row's error in units of its noise. Most choices have none, so for those it is the excess.
    pub fn level(&self) -> f64 {
        if self.surprise.is_some() { self.excess() } else { quantile(&self.rows, 0.5) }
    }
}

impl Residuals<'_> {
    /// What these mistakes leave of the step. It spares the draws if the healthy noise covers that with ease.
    pub fn left(&self, step: usize, mistakes: &Candidates) -> Option<Rc<Residual>> {
        let left = self.residual(step, mistakes, Noise::Healthy)?;
        if left.excess() < budget::EASILY_ROUNDING { Some(left) } else { self.residual(step, mistakes, Noise::Own) }
    }

    /// Above 1, the step's own error is more than these mistakes and rounding explain.
    pub fn excess(&self, step: usize, mistakes: &Candidates) -> f64 {
        self.left(step, mistakes).map_or(0.0, |left| left.excess())
    }

    /// Whether the step is wrong in a way that these mistakes don't explain.
    pub fn is_unexplained(&self, step: usize, mistakes: &Candidates) -> bool {
        match self.excess(step, mistakes) {
            ..=1.0 => false,
            ..CHAOTIC_EXCESS => self.share_left(&[step], mistakes, Candidates::HEALTHY) >= LEFT_OF_A_GROSS_ERROR,
            _ => true,
        }
    }

    /// How many times noisier these steps are than the rest of their `peers`, if there are enough of those.
    pub fn rise(&self, steps: &[usize], peers: &[usize], mistakes: &Candidates) -> Option<f64> {
        let others = Vec::from_iter(peers.iter().copied().filter(|step| !steps.contains(step)));
        let typical_level = |steps: &[usize]| {
            let levels = steps.iter().filter_map(|&step| Some(self.left(step, mistakes)?.level() as f32));
            quantile(&levels.collect::<Vec<_>>(), 0.5)
        };
        (others.len() >= 2).then(|| typical_level(steps) / typical_level(&others))
    }
}
