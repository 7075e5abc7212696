//! How much of a mistake's signature the port's residual holds.

/// The residual r projected on a signature s. It is scaled so that steps can be added up: noise alone gives `along` a
/// variance of `power`.
#[derive(Clone, Default)]
pub struct Projection {
    /// r·s
    along: f64,
    /// s·s
    power: f64,
    /// What `along` comes to for each draw of noise. Added over steps, this shows a bias that all of them share.
    by_draw: Vec<f64>,
    pub row_misfit: RowMisfit,
}

/// What is left along each row's own signature, as a sum of squares. It is large where a signature fits only on average.
#[derive(Clone, Copy, Default)]
pub struct RowMisfit {
    pub of_port: f64,
    pub of_noise: f64,
    /// How many rows have enough of a signature to count.
    pub rows: f64,
}

impl Projection {
    /// From raw sums, and the variance that noise gives r·s.
    pub fn new(along: f64, power: f64, variance: f64, by_draw: &[f64], row_misfit: RowMisfit) -> Self {
        let weight = power / variance;
        if !(weight * along).is_finite() {
            return Self::default();
        }
        let by_draw = by_draw.iter().map(|draw| draw * weight).collect();
        Self { along: along * weight, power: power * weight, by_draw, row_misfit }
    }

    /// The projection that has these odds.
    pub fn from_log_odds(odds: f64) -> Self {
        Self { along: 2.0 * odds.max(0.0), power: 2.0 * odds.abs(), ..Self::default() }
    }

    /// r·s / s·s, which is 1 for a mistake that is there, and 0 for one that isn't.
    pub fn size(&self) -> f64 {
        if self.power > 0.0 { self.along / self.power } else { 0.0 }
    }

    /// How far noise moves the size.
    pub fn standard_error(&self) -> f64 {
        super::mean_square(&self.by_draw).max(self.power).sqrt() / self.power.max(f64::MIN_POSITIVE)
    }

    /// Whether there is no signature: the mistake changes nothing here.
    pub fn is_blank(&self) -> bool {
        self.power == 0.0
    }

    pub fn z_score(&self) -> f64 {
        if self.is_blank() { 0.0 } else { self.size() / self.standard_error() }
    }

    /// The logarithm of the odds that the mistake is there rather than not.
    pub fn log_odds(&self) -> f64 {
        if self.is_blank() { 0.0 } else { (self.size() - 0.5) / self.standard_error().powi(2) }
    }
}

impl std::iter::Sum for Projection {
    fn sum<I: Iterator<Item = Self>>(steps: I) -> Self {
        let mut sum = Self::default();
        for step in steps {
            sum.along += step.along;
            sum.power += step.power;
            sum.by_draw.resize(sum.by_draw.len().max(step.by_draw.len()), 0.0);
            sum.by_draw.iter_mut().zip(&step.by_draw).for_each(|(sum, draw)| *sum += draw);
            sum.row_misfit.of_port += step.row_misfit.of_port;
            sum.row_misfit.of_noise += step.row_misfit.of_noise;
            sum.row_misfit.rows += step.row_misfit.rows;
        }
        sum
    }
}
