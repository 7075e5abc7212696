//! `argmax` as evidence: a replay is judged by how much of its logit the port's choices give up, which is their regret.

use std::ops::Range;

use super::{Evidence, Projection, Replay, Residual, Surprise, quantile};
use crate::backend::{Matrix, TOP_LOGITS};

/// Past this surprise, a row's cost grows only slowly: noise has heavier tails than a softmax.
const KNEE: f64 = 4.0;

/// The surprise of a row in which the replay wasn't finite, which explains no choice.
const IMPOSSIBLE: f64 = 1e3;

pub struct TokenEvidence {
    present: Range<usize>,
    /// How far rounding moves each row's logits.
    noise: Vec<f64>,
}

/// One row's choice, as if rounding made the port sample from the replay's logits at the temperature of the noise.
struct Sampled {
    /// In units of the noise.
    regret: f64,
    /// The negative logarithm of the choice's chance, bent at [`KNEE`].
    surprise: f64,
    /// What a healthy port's surprise is on average.
    entropy: f64,
}

impl TokenEvidence {
    /// `storage_error` is the relative error of merely storing a logit.
    pub fn new(present: Range<usize>, healthy: &Replay, storage_error: f64) -> Self {
        let variance = |row: usize| {
            let squares: f32 = healthy.noise.iter().flat_map(|noise| finite_row(noise, row)).map(|x| x * x).sum();
            squares / ((TOP_LOGITS + 1) * healthy.noise.len().max(1)) as f32
        };
        let variances: Vec<f32> = present.clone().map(variance).collect();
        let typical = quantile(&variances, 0.5);
        let noise = |(row, &own): (usize, &f32)| {
            let best = f64::from(finite_row(&healthy.exact, row)[1]);
            f64::from(own).max(typical).sqrt().max(storage_error * best.abs())
        };
        Self { noise: present.clone().zip(&variances).map(noise).collect(), present }
    }

    fn rows(&self, replay: &Matrix) -> impl Iterator<Item = Sampled> {
        self.present.clone().zip(&self.noise).map(|(row, noise)| {
            let [chosen, best @ ..] = finite_row(replay, row);
            let behind = |logit: f32| f64::from(best[0] - logit) / noise.max(f64::MIN_POSITIVE);
            let weights = best.map(|logit| (-behind(logit)).exp());
            let sum: f64 = weights.iter().sum();
            let entropy = -weights.iter().map(|weight| weight / sum * (weight / sum).max(1e-30).ln()).sum::<f64>();
            let surprise = if best[0] == best[TOP_LOGITS - 1] { IMPOSSIBLE } else { behind(chosen) + sum.ln() };
            let surprise = if surprise > KNEE { KNEE + 2.0 * (surprise / KNEE).ln() } else { surprise };
            Sampled { regret: behind(chosen), surprise, entropy }
        })
    }
}

/// With zeros in place of NaN and Inf.
fn finite_row(replay: &Matrix, row: usize) -> [f32; TOP_LOGITS + 1] {
    std::array::from_fn(|column| Some(replay[[row, column]]).filter(|value| value.is_finite()).unwrap_or(0.0))
}

impl Evidence for TokenEvidence {
    fn losses(&self, replay: &Matrix) -> Vec<f64> {
        self.rows(replay).map(|row| row.surprise).collect()
    }

    /// The loss is a log-likelihood, which falls by this much within one standard error of the best value.
    fn least_gain(&self) -> f64 {
        0.5
    }

    fn energy(&self, replay: &Matrix) -> f64 {
        self.rows(replay).map(|row| row.regret.powi(2)).sum()
    }

    /// Choices have no direction, so only what this very replay gains can be told.
    fn promise(&self, with: &Matrix, without: &Matrix) -> f64 {
        self.loss(without) / self.loss(with)
    }

    fn residual(&self, replay: &Replay) -> Residual {
        let (mut rows, mut surprise) = (vec![f32::NAN; self.present.start], Surprise { of_port: 0.0, expected: 0.0 });
        for row in self.rows(&replay.exact) {
            rows.push(row.regret as f32);
            surprise.of_port += row.surprise;
            surprise.expected += row.entropy;
        }
        Residual { rows, surprise: Some(surprise) }
    }

    /// The losses are log-likelihoods already, so their difference is the odds.
    fn project(&self, with: &Replay, without: &Matrix) -> Projection {
        Projection::from_log_odds(self.loss(without) - self.loss(&with.exact))
    }
}
