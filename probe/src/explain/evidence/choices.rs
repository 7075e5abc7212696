//! `argmax` as evidence: a replay is judged by how much of its logit the port's choices give up.

use std::ops::Range;

use tch::Tensor;

use super::{Contrast, Evidence, Remainder, Replay, quantile};
use crate::tensors::{table, take_rows, to_host};

const BEST: usize = 8;

/// Past this surprise, a row's cost grows only slowly: noise has heavier tails than a softmax.
const KNEE: f64 = 4.0;

/// A regret of this many times the logits' noise is no near-tie.
const CLEAR_FLIP: f32 = 7.0;

/// For each row, the logit of the port's choice and then the best ones. That is all that the judging needs.
/// They are in units of the row's spread, or a fault that merely shrinks all logits would seem to explain any choice.
pub fn summarise_logits(logits: &Tensor, choices: &[i64]) -> Tensor {
    let chosen = table(choices, logits).clamp(0, logits.size()[1] - 1).unsqueeze(1);
    let spread = (logits - logits.mean_dim(1, true, None)).square().mean_dim(1, true, None).sqrt();
    Tensor::cat(&[logits.gather(1, &chosen, false), logits.topk(BEST as i64, 1, true, true).0], 1) / spread
}

pub struct Choices {
    present: Range<usize>,
    /// How far rounding moves each row's logits.
    noise: Vec<f64>,
}

type Summary = [f32; BEST + 1];

impl Choices {
    /// `grain` is the relative error of merely storing a logit.
    pub fn new(present: Range<usize>, healthy: &Replay, grain: f64) -> Self {
        let mut choices = Self { present, noise: Vec::new() };
        let exact = choices.summaries(&healthy.exact);
        let noisy: Vec<_> = healthy.noisy.iter().map(|noisy| choices.summaries(noisy)).collect();
        let variance = |row: usize| {
            let moves = noisy.iter().flat_map(|noisy| noisy[row].iter().zip(exact[row]).map(|(a, b)| (a - b).powi(2)));
            moves.sum::<f32>() / ((BEST + 1) * noisy.len().max(1)) as f32
        };
        let variances: Vec<f32> = (0..exact.len()).map(variance).collect();
        let typical = quantile(&variances, 0.5);
        let noise =
            |(&own, exact): (&f32, &Summary)| f64::from(own).max(typical).sqrt().max(grain * f64::from(exact[1].abs()));
        choices.noise = variances.iter().zip(&exact).map(noise).collect();
        choices
    }

    fn summaries(&self, replay: &Tensor) -> Vec<Summary> {
        to_host::<f32>(&take_rows(replay, &self.present).nan_to_num(0.0, 0.0, 0.0)).as_chunks().0.to_vec()
    }

    /// For each row: its regret in units of noise, the surprise of the port's choice, and a healthy port's surprise.
    fn rows(&self, replay: &Tensor) -> impl Iterator<Item = [f64; 3]> {
        self.summaries(replay).into_iter().zip(&self.noise).map(|(logits, noise)| {
            let behind = |logit: f32| f64::from(logits[1] - logit) / noise.max(f64::MIN_POSITIVE);
            let chances = logits[1..].iter().map(|&logit| (-behind(logit)).exp());
            let sum: f64 = chances.clone().sum();
            let entropy = -chances.map(|chance| chance / sum * (chance / sum).max(1e-30).ln()).sum::<f64>();
            // All logits are equal where the replay wasn't finite, which explains no choice.
            let surprise = if logits[1] == logits[BEST] { 1e3 } else { behind(logits[0]) + sum.ln() };
            let cost = if surprise > KNEE { KNEE + 2.0 * (surprise / KNEE).ln() } else { surprise };
            [behind(logits[0]), cost, entropy]
        })
    }
}

impl Evidence for Choices {
    fn loss(&self, replay: &Tensor) -> f64 {
        self.rows(replay).map(|[_, cost, _]| cost).sum()
    }

    fn remainder(&self, replay: &Replay) -> Remainder {
        let rows: Vec<_> = self.rows(&replay.exact).collect();
        let [_, cost, expected] = rows.iter().fold([0.0; 3], |sum, row| [0, 1, 2].map(|part| sum[part] + row[part]));
        let regrets: Vec<f32> = rows.iter().map(|row| row[0] as f32).collect();
        let clear_flips = regrets.iter().filter(|&&regret| regret > CLEAR_FLIP).count() as f64;
        let excess =
            [cost / (1.5 * expected + 12.0), clear_flips / 2.5, quantile(&regrets, 1.0) / f64::from(4.0 * CLEAR_FLIP)];
        let excess = excess.into_iter().fold(0.0, f64::max);
        Remainder {
            rows: [vec![f32::NAN; self.present.start], regrets].concat(),
            excess,
            level: excess,
            energy: rows.iter().map(|row| row[0].powi(2)).sum(),
        }
    }

    /// The losses are log-likelihoods already, so their difference is the odds.
    fn contrast(&self, with: &Replay, without: &Tensor) -> Contrast {
        let odds = self.loss(without) - self.loss(&with.exact);
        Contrast { along: 2.0 * odds.max(0.0), power: 2.0 * odds.abs(), ..Contrast::default() }
    }
}
