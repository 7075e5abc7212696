//! A float tap as evidence. Every row is measured in units of its own noise, so that a huge row can't drown the rest.

use std::ops::Range;
use std::rc::Rc;

use ndarray::{Array1, ArrayView1, ArrayView2, Zip, s};

use super::{Evidence, Projection, Replay, Residual, RowMisfit, distance, flips, mean_square, norm, quantile};
use crate::backend::{Matrix, Observed};

/// Stands in for a replay's NaN or Inf, as an error in units of noise.
const HUGE: f32 = 1e9;

/// A row's signature counts in full towards the row misfit from this size on, in units of the row's noise.
const TELLING_SIGNATURE: f64 = 0.5;

/// A draw is scaled to the size of the port's own noise. It counts as at least this large, in units of the healthy noise.
const SMALLEST_DRAW: f64 = 0.25;

/// A row has flipped if that excuses this many times its noise. Its weight is then cut to a share that is not quite 0.
const FLIPPED: f32 = 3.0;
const NEGLIGIBLE: f32 = 1e-3;

pub struct FloatEvidence {
    observed: Rc<Observed>,
    /// The rows of the step's output that the port has.
    pub present: Range<usize>,
    /// For each of those, one over the healthy replay's noise, or 0 where the port's row isn't finite.
    weights: Vec<f32>,
    least: LeastNoise,
}

/// What is known of each row's noise without a draw.
pub struct LeastNoise {
    /// The relative error that merely storing a row makes.
    pub storage_error: f64,
    /// Whether a row's noise is independent of its size, as that of the differences between a few logits is.
    pub is_even: bool,
    /// The norm of each row that the step adds to, if it does. A layer that cancels a huge row has rounded something as
    /// large, and in a few draws that one rounding may happen to be small.
    pub summands: Vec<f32>,
}

impl FloatEvidence {
    /// `observed` must hold floats.
    pub fn new(observed: Rc<Observed>, present: Range<usize>, healthy: &Replay, least: LeastNoise) -> Self {
        let mut evidence = Self { observed, present, weights: Vec::new(), least };
        let weight = |(row, noise): (ArrayView1<f32>, f32)| if norm(row).is_finite() { noise.recip() } else { 0.0 };
        evidence.weights = evidence.ours().outer_iter().zip(evidence.row_noise(healthy)).map(weight).collect();
        // Any mistake that tips a near-tie would reproduce a flipped row, so such a row speaks for none.
        let steady = Replay { exact: healthy.exact.clone(), noise: healthy.noise.clone(), near_ties: [].into() };
        let noise = if healthy.near_ties.is_empty() { Vec::new() } else { evidence.row_noise(&steady) };
        for (row, noise) in noise.into_iter().enumerate() {
            if evidence.weights[row] * noise < 1.0 / FLIPPED {
                evidence.weights[row] *= NEGLIGIBLE;
            }
        }
        evidence
    }

    pub fn ours(&self) -> ArrayView2<'_, f32> {
        let Observed::Floats { rows, .. } = &*self.observed else { unreachable!("the step ends in a float tap") };
        rows.slice(s![..self.present.len(), ..])
    }

    /// The rows of a replay that the port has too.
    pub fn cut<'m>(&self, replay: &'m Matrix) -> ArrayView2<'m, f32> {
        replay.slice(s![self.present.clone(), ..])
    }

    /// The size of each row's noise. A few draws say little about one row, so the typical row's is the least.
    fn row_noise(&self, replay: &Replay) -> Vec<f32> {
        let (mut sizes, mut drawn) = (Vec::new(), Vec::new());
        for row in self.present.clone() {
            let size = norm(replay.exact.row(row));
            let squares: f32 = replay.noise.iter().map(|noise| norm(noise.row(row)).powi(2)).sum();
            let noise = (squares / replay.noise.len().max(1) as f32).sqrt();
            sizes.push(if size.is_finite() { size.max(1e-12) } else { 1e-12 });
            drawn.push(if size.is_finite() && noise.is_finite() { noise } else { 0.0 });
        }
        if self.least.is_even {
            let typical_size = quantile(&sizes, 0.5) as f32;
            sizes.fill(typical_size);
        }
        let relative: Vec<f32> = drawn.iter().zip(&sizes).map(|(drawn, size)| drawn / size).collect();
        let typical = quantile(&relative, 0.5).max(self.least.storage_error) as f32;
        let mut noise: Vec<f32> = drawn.iter().zip(&sizes).map(|(drawn, size)| drawn.max(size * typical)).collect();
        for (noise, size) in noise.iter_mut().zip(self.least.summands.iter().skip(self.present.start)) {
            *noise = noise.max(if size.is_finite() { size * self.least.storage_error as f32 } else { 0.0 });
        }
        if let Some(ties) = replay.near_ties.get(self.present.clone()) {
            flips::excuse(&mut noise, &self.errors(&replay.exact), ties);
        }
        noise
    }

    /// The typical row's noise, as a share of its size.
    pub fn relative_noise(&self) -> f64 {
        let ours = self.ours();
        let shares = ours.outer_iter().zip(&self.weights).map(|(row, weight)| (weight * norm(row)).recip());
        quantile(&shares.collect::<Vec<_>>(), 0.5)
    }

    /// The norm of each row's error.
    fn errors(&self, replay: &Matrix) -> Vec<f32> {
        self.ours()
            .outer_iter()
            .zip(self.cut(replay).outer_iter())
            .map(|(ours, replay)| distance(ours, replay))
            .collect()
    }

    /// The port's output less a replay, in units of the healthy noise.
    pub fn weighed_residual(&self, replay: &Matrix) -> Matrix {
        let mut residual = Matrix::zeros(self.ours().dim());
        for (row, mut into) in residual.outer_iter_mut().enumerate() {
            into.assign(&weighed_difference(self.ours().row(row), self.cut(replay).row(row), self.weights[row]));
        }
        residual
    }

    /// Each row's squared error, in units of the healthy noise.
    fn squared_errors(&self, replay: &Matrix) -> Vec<f64> {
        let (ours, replay) = (self.ours(), self.cut(replay));
        let squared_error = |row: usize| {
            let mut error = distance(ours.row(row), replay.row(row)) * self.weights[row];
            if !(0.0..HUGE).contains(&error) {
                error = norm(weighed_difference(ours.row(row), replay.row(row), self.weights[row]).view());
            }
            f64::from(error).powi(2)
        };
        (0..ours.nrows()).map(squared_error).collect()
    }
}

impl Evidence for FloatEvidence {
    /// Grows with the square of a small error and the logarithm of a large one, so that explaining some rows well
    /// counts for more than getting nearer in all of them.
    fn losses(&self, replay: &Matrix) -> Vec<f64> {
        self.squared_errors(replay).into_iter().map(f64::ln_1p).collect()
    }

    /// A row adds one term for all its channels, so a small difference stands for high odds.
    fn least_gain(&self) -> f64 {
        0.01
    }

    fn energy(&self, replay: &Matrix) -> f64 {
        self.squared_errors(replay).into_iter().sum()
    }

    /// Each row's residual counts alike, so that a few rows can't decide.
    fn promise(&self, with: &Matrix, without: &Matrix) -> f64 {
        let (ours, with, without) = (self.ours(), self.cut(with), self.cut(without));
        let (mut along, mut power) = (0.0, 0.0);
        for (row, &weight) in self.weights.iter().enumerate() {
            let weight = weight / (weight * distance(ours.row(row), without.row(row))).max(1.0);
            let signature = weighed_difference(with.row(row), without.row(row), weight);
            along += f64::from(weighed_difference(ours.row(row), without.row(row), weight).dot(&signature));
            power += f64::from(signature.dot(&signature));
        }
        along.max(0.0).powi(2) / power
    }

    fn residual(&self, replay: &Replay) -> Residual {
        let mut rows = vec![f32::NAN; self.present.start];
        for (row, (error, noise)) in self.errors(&replay.exact).into_iter().zip(self.row_noise(replay)).enumerate() {
            let error = error / noise;
            rows.push(match error {
                _ if self.weights[row] == 0.0 => f32::INFINITY,
                _ if error.is_finite() => error,
                _ => HUGE,
            });
        }
        Residual { rows, surprise: None }
    }

    /// Rounded weights make the same error in every row, so noise is far from independent. The variance of r·s is
    /// therefore the largest of several estimates: by rows, by channels, as if independent, and from the draws.
    fn project(&self, with: &Replay, without: &Matrix) -> Projection {
        let (ours, exact, without) = (self.ours(), self.cut(&with.exact), self.cut(without));
        // A mistake can make some rows far noisier than they are in health, and those count for less.
        let weights: Vec<f32> = self
            .row_noise(with)
            .iter()
            .zip(&self.weights)
            .map(|(noise, weight)| weight / (noise * weight).max(1.0))
            .collect();
        let signature = |row: usize| weighed_difference(exact.row(row), without.row(row), weights[row]);

        let (mut along, mut power) = (0.0, 0.0);
        for (row, &weight) in weights.iter().enumerate() {
            let signature = signature(row);
            along += f64::from(weighed_difference(ours.row(row), without.row(row), weight).dot(&signature));
            power += f64::from(signature.dot(&signature));
        }
        // The port's noise is what is left beside the nearer of the two replays.
        let nearer = if along > power / 2.0 { exact } else { without };

        let mut by_channel = Array1::<f64>::zeros(ours.ncols());
        let (mut port, mut signature_sizes) = (RowSums::default(), Vec::new());
        let mut draws = vec![RowSums::default(); with.noise.len()];
        for (row, &weight) in weights.iter().enumerate() {
            let (signature, rest) = (signature(row), weighed_difference(ours.row(row), nearer.row(row), weight));
            Zip::from(&mut by_channel).and(&rest).and(&signature).for_each(|sum, a, b| *sum += f64::from(a * b));
            signature_sizes.push(f64::from(norm(signature.view())));
            port.push(&rest, &signature);
            for (sums, noise) in draws.iter_mut().zip(&with.noise) {
                sums.push(&self.cut(noise).row(row).mapv(|noise| weighed(noise, weight)), &signature);
            }
        }
        // A draw has the shape of the port's noise, and what is left of the port has its size.
        for draw in &mut draws {
            let scale = quantile(&port.norms, 0.5) / quantile(&draw.norms, 0.5).max(SMALLEST_DRAW);
            draw.along.iter_mut().for_each(|along| *along *= scale);
        }

        let by_draw: Vec<f64> = draws.iter().map(|draw| draw.along.iter().sum()).collect();
        let by_rows: f64 = port.along.iter().map(|along| along * along).sum();
        let sizes = port.norms.iter().zip(&signature_sizes);
        let independent =
            sizes.map(|(&rest, size)| (f64::from(rest) * size).powi(2)).sum::<f64>() / ours.ncols() as f64;
        let estimates = [by_rows, by_channel.dot(&by_channel), independent, mean_square(&by_draw)];
        let variance = estimates.into_iter().fold(power * 1e-10, f64::max);

        let per_signature = |values: &[f64]| -> f64 {
            values.iter().zip(&signature_sizes).map(|(value, size)| (value / size.max(TELLING_SIGNATURE)).powi(2)).sum()
        };
        let row_misfit = RowMisfit {
            of_port: per_signature(&port.along),
            of_noise: draws.iter().map(|draw| per_signature(&draw.along)).sum::<f64>() / draws.len() as f64,
            rows: per_signature(&signature_sizes),
        };
        Projection::new(along, power, variance, &by_draw, row_misfit)
    }
}

/// For each row of some noise: its norm, and its product with the row's signature.
#[derive(Clone, Default)]
struct RowSums {
    norms: Vec<f32>,
    along: Vec<f64>,
}

impl RowSums {
    fn push(&mut self, noise: &Array1<f32>, signature: &Array1<f32>) {
        self.norms.push(norm(noise.view()));
        self.along.push(noise.dot(signature).into());
    }
}

fn weighed_difference(a: ArrayView1<f32>, b: ArrayView1<f32>, weight: f32) -> Array1<f32> {
    let mut difference = &a - &b;
    difference *= weight;
    // Nearly every row is finite and of modest size, and its norm shows that faster than a look at each value.
    if !(0.0..HUGE).contains(&norm(difference.view())) {
        Zip::from(&mut difference).and(a).and(b).for_each(|difference, a, b| *difference = weighed(a - b, weight));
    }
    difference
}

fn weighed(value: f32, weight: f32) -> f32 {
    match value * weight {
        _ if weight == 0.0 => 0.0,
        weighed if weighed.is_nan() => HUGE,
        weighed => weighed.clamp(-HUGE, HUGE),
    }
}
