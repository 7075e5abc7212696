//! What the port's output of one step says about a replay of it.

mod choices;
mod rows;

use tch::Tensor;

pub use choices::{Choices, summarise_logits};
pub use rows::Rows;

/// A replay in f32, and the same replay with draws of the port's kind of rounding.
pub struct Replay {
    pub exact: Tensor,
    pub noisy: Vec<Tensor>,
}

pub trait Evidence {
    /// How badly a replay fits. Only differences mean anything.
    fn loss(&self, replay: &Tensor) -> f64;

    /// What is left of the port's output after taking the replay away.
    fn remainder(&self, replay: &Replay) -> Remainder;

    /// Whether the port is nearer to `with` than to `without`.
    fn contrast(&self, with: &Replay, without: &Tensor) -> Contrast;
}

#[derive(Clone)]
pub struct Remainder {
    /// Each row's error in units of its noise. NaN where the port has no such row, and infinite where it isn't finite.
    pub rows: Vec<f32>,
    /// Above 1, the error is more than rounding explains.
    pub excess: f64,
    /// The typical row's error in units of its noise.
    pub level: f64,
    /// The sum of the squared errors, with each row weighed alike for every replay.
    pub energy: f64,
}

/// The port's residual r projected on a fault's signature s, scaled so that steps can be added up: noise alone gives
/// `along` a variance of `power`.
#[derive(Clone, Default)]
pub struct Contrast {
    /// r·s
    along: f64,
    /// s·s
    power: f64,
    /// What `along` comes to for each draw of noise. Added over steps, this shows a bias that all of them share.
    chance: Vec<f64>,
    /// The squares of what is left along each row's own signature, the same for noise, and how many rows have a say.
    leftover: [f64; 3],
}

impl Contrast {
    /// From raw sums and the variance that noise gives r·s.
    fn weighed(along: f64, power: f64, variance: f64, chance: Vec<f64>, leftover: [f64; 3]) -> Self {
        let weight = power / variance;
        if !(weight * along).is_finite() {
            return Self::default();
        }
        let chance = chance.iter().map(|draw| draw * weight).collect();
        Self { along: along * weight, power: power * weight, chance, leftover }
    }

    /// 1 for a fault that is there, and 0 for one that isn't.
    pub fn ratio(&self) -> f64 {
        if self.power > 0.0 { self.along / self.power } else { 0.0 }
    }

    /// How far noise moves the ratio.
    pub fn uncertainty(&self) -> f64 {
        mean_square(&self.chance).max(self.power).sqrt() / self.power.max(f64::MIN_POSITIVE)
    }

    /// Whether the signature is there at one size in every row. A fault that merely mimics the bug fits on average.
    pub fn fits_each_row(&self) -> bool {
        let [left, noise, rows] = self.leftover;
        noise == 0.0 || left / noise <= 1.6 + 3.0 * (2.0 / rows).sqrt()
    }

    pub fn is_blank(&self) -> bool {
        self.power == 0.0
    }

    /// The standard deviations by which the fault stands clear of the noise.
    pub fn clearance(&self) -> f64 {
        if self.is_blank() { 0.0 } else { self.ratio() / self.uncertainty() }
    }

    /// The logarithm of the odds that the fault is there rather than not.
    pub fn odds(&self) -> f64 {
        if self.is_blank() { 0.0 } else { (self.ratio() - 0.5) / self.uncertainty().powi(2) }
    }
}

impl std::iter::Sum for Contrast {
    fn sum<I: Iterator<Item = Self>>(steps: I) -> Self {
        steps.fold(Self::default(), |mut sum, step| {
            sum.chance.resize(sum.chance.len().max(step.chance.len()), 0.0);
            sum.chance.iter_mut().zip(&step.chance).for_each(|(sum, draw)| *sum += draw);
            let leftover = [0, 1, 2].map(|part| sum.leftover[part] + step.leftover[part]);
            Self { along: sum.along + step.along, power: sum.power + step.power, chance: sum.chance, leftover }
        })
    }
}

fn mean_square(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>() / values.len().max(1) as f64
}

/// The value with this share of the finite ones below it, or 0 if there are none.
pub fn quantile(values: &[f32], share: f64) -> f64 {
    let mut finite: Vec<f32> = values.iter().copied().filter(|value| value.is_finite()).collect();
    finite.sort_unstable_by(f32::total_cmp);
    finite.get((share * finite.len().saturating_sub(1) as f64).round() as usize).map_or(0.0, |&value| value.into())
}
