//! A float tap as evidence. Every row is measured in units of its own noise, so that a huge row can't drown the rest.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::{Contrast, Evidence, Remainder, Replay, mean_square, quantile};
use crate::tensors::{sum_last, take_rows, to_host};

/// A remainder is loud if this share of the rows lies above that many times their noise. The fewer rows a limit rests
/// on, the more room it leaves: another engine's noise is larger by a factor, and heavy-tailed on top of that.
const LIMITS: [(f64, f64); 4] = [(0.5, 2.5), (0.15, 3.5), (0.02, 6.0), (0.0, 12.0)];

/// Stands in for a replay's NaN or Inf, as an error in units of noise.
const HUGE: f64 = 1e9;

pub struct Rows {
    /// With zeros in the rows that aren't finite.
    ours: Tensor,
    present: Range<usize>,
    /// Rows x 1: whether the port's row is finite.
    finite: Tensor,
    /// Rows x 1: one over the healthy replay's noise, and 0 where the port's row isn't finite.
    weights: Tensor,
    /// The error that merely storing a row makes, relative to the row.
    grain: f64,
}

impl Rows {
    /// `ours` holds the rows `present` of the step's output.
    pub fn new(ours: &Tensor, present: Range<usize>, healthy: &Replay, grain: f64) -> Self {
        let finite = norms(ours).isfinite();
        let ours = ours.where_self(&finite, &ours.zeros_like());
        let mut rows = Self { weights: finite.shallow_clone(), ours, present, finite, grain };
        rows.weights = rows.noise(healthy).reciprocal() * &rows.finite;
        rows
    }

    /// Each row's noise. A few draws say little about one row, so the typical row's is the least.
    fn noise(&self, replay: &Replay) -> Tensor {
        let exact = self.cut(&replay.exact);
        let squares = replay.noisy.iter().map(|noisy| norms(&(self.cut(noisy) - &exact)).square());
        let size = norms(&exact).nan_to_num(0.0, 0.0, 0.0).clamp_min(1e-12);
        let drawn =
            (squares.fold(size.zeros_like(), |sum, square| sum + square) / replay.noisy.len().max(1) as f64).sqrt();
        let drawn = drawn.nan_to_num(0.0, 0.0, 0.0);
        let typical = quantile(&to_host(&(&drawn / &size)), 0.5).max(self.grain);
        drawn.maximum(&(size * typical))
    }

    fn cut(&self, replay: &Tensor) -> Tensor {
        take_rows(replay, &self.present)
    }

    fn weigh(&self, difference: Tensor) -> Tensor {
        (difference * &self.weights).nan_to_num(HUGE, HUGE, -HUGE).clamp(-HUGE, HUGE) * &self.finite
    }

    /// The port's output less a replay, in units of the healthy noise.
    pub fn residual(&self, replay: &Tensor) -> Tensor {
        self.weigh(&self.ours - self.cut(replay))
    }
}

impl Evidence for Rows {
    /// Grows with the square of a small error and the logarithm of a large one, so that explaining some rows well
    /// counts for more than getting nearer in all of them.
    fn loss(&self, replay: &Tensor) -> f64 {
        total(&norms(&self.residual(replay)).square().log1p())
    }

    fn remainder(&self, replay: &Replay) -> Remainder {
        let errors = (norms(&(&self.ours - self.cut(&replay.exact))) / self.noise(replay)).nan_to_num(HUGE, HUGE, HUGE);
        let errors: Vec<f32> = to_host(&errors.masked_fill(&self.finite.logical_not(), f64::INFINITY));
        // A quantile of a handful of rows is as unsteady as the worst of many.
        let few_rows = 1.0 + 1.0 / errors.len() as f64;
        let excess = LIMITS.map(|(share, limit)| quantile(&errors, 1.0 - share) / (limit * few_rows));
        Remainder {
            excess: excess.into_iter().fold(0.0, f64::max),
            level: quantile(&errors, 0.5),
            energy: total(&self.residual(&replay.exact).square()),
            rows: [vec![f32::NAN; self.present.start], errors].concat(),
        }
    }

    /// Rounded weights make the same error in every row, so noise is far from independent. The variance of r·s is
    /// therefore the largest of several estimates: by rows, by channels, as if independent, and from the draws.
    fn contrast(&self, with: &Replay, without: &Tensor) -> Contrast {
        let exact = self.cut(&with.exact);
        // A fault can make some rows far noisier than they are in health.
        let trust = (self.noise(with) * &self.weights).clamp_min(1.0).reciprocal();
        let weigh = |difference: Tensor| self.weigh(difference * &trust);
        let without = self.cut(without);
        let (residual, signature) = (weigh(&self.ours - &without), weigh(&exact - &without));
        let (along, power) = (total(&(&residual * &signature)), total(&signature.square()));
        let rest = if along > power / 2.0 { weigh(&self.ours - &exact) } else { residual };

        let products = (&rest * &signature).to_kind(Kind::Double);
        let by_rows = total(&sum_last(&products, false).square());
        let by_channels = total(&products.sum_dim_intlist(0, false, None).square());
        let independent =
            total(&(norms(&rest).to_kind(Kind::Double) * norms(&signature)).square()) / rest.size()[1] as f64;
        // A draw has the shape of the port's noise, and what is left of the port has its size.
        let left = quantile(&to_host(&norms(&rest)), 0.5);
        let project = |noisy: &Tensor| {
            let noise = weigh(self.cut(noisy) - &exact);
            sum_last(&(&noise * &signature), true) * (left / quantile(&to_host(&norms(&noise)), 0.5).max(0.25))
        };
        let draws: Vec<Tensor> = with.noisy.iter().map(project).collect();
        let chance: Vec<f64> = draws.iter().map(total).collect();
        let sizes = norms(&signature).clamp_min(0.5);
        let by_row = |projected: &Tensor| total(&(projected / &sizes).square());
        let by_chance = draws.iter().map(by_row).sum::<f64>() / draws.len() as f64;
        let leftover = [by_row(&sum_last(&products, true)), by_chance, by_row(&norms(&signature))];
        let least = power * 1e-10;
        let variance = [by_rows, by_channels, independent, mean_square(&chance)].into_iter().fold(least, f64::max);
        Contrast::weighed(along, power, variance, chance, leftover)
    }
}

fn norms(rows: &Tensor) -> Tensor {
    sum_last(&rows.square(), true).sqrt()
}

fn total(values: &Tensor) -> f64 {
    values.to_device(tch::Device::Cpu).sum(Kind::Double).double_value(&[])
}
