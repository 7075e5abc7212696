//! How far a server's rows are from the reference when nothing is wrong. The logarithms of their errors are about normal.

/// An error below this is f32's rounding, whose size says nothing.
const LEAST_ERROR: f32 = 1e-5;

/// Above this, an error says no more than that the row is wrong.
const LARGEST_ERROR: f32 = 1e3;

/// The logarithms of a few dozen errors may look steadier than other requests' will be.
const LEAST_DEVIATION: f32 = 0.5;

/// Healthy rows pass this many standard errors about once in 300,000 tests.
const SURE: f32 = 4.5;

/// Another kernel, or another text, makes up to this much more noise. A logarithm, of a factor of 2.5.
const OTHER_KERNEL: f32 = 0.92;

#[derive(Clone, Default)]
pub(crate) struct Noise {
    /// In rising order.
    levels: Vec<f32>,
}

/// The logarithm of an error.
pub(crate) fn level(error: f32) -> f32 {
    error.clamp(LEAST_ERROR, LARGEST_ERROR).ln()
}

pub(crate) fn mean(levels: &[f32]) -> f32 {
    levels.iter().sum::<f32>() / levels.len() as f32
}

impl Noise {
    /// NaN marks a row that the server did not give.
    pub fn of(errors: &[f32]) -> Self {
        let mut levels: Vec<f32> = errors.iter().filter(|error| !error.is_nan()).map(|&error| level(error)).collect();
        levels.sort_by(f32::total_cmp);
        Self { levels }
    }

    /// Takes in a request that has passed, unless it is so much noisier that it may hold a faint bug.
    pub fn learn(&mut self, other: Self) {
        if self.levels.is_empty() || other.centre() < self.centre() + OTHER_KERNEL {
            self.levels.extend(other.levels);
            self.levels.sort_by(f32::total_cmp);
        }
    }

    pub fn centre(&self) -> f32 {
        self.quantile(0.5)
    }

    /// Whether `other` is plainly no worse than this noise, or than one whose typical error is `allowed`.
    pub fn covers(&self, other: &Self, allowed: f32) -> bool {
        let centre = self.centre().max(level(allowed)) + OTHER_KERNEL / 2.0;
        let limits = [(0.5, 0.0), (0.9, 1.3), (1.0, 3.5)]; // the normal distribution's, in standard deviations
        limits.into_iter().all(|(share, reach)| other.quantile(share) <= centre + reach * self.deviation())
    }

    /// Whether rows with these levels are surely off by more than this noise.
    pub fn is_exceeded_by(&self, levels: &[f32]) -> bool {
        mean(levels) - self.centre() > self.doubt(levels).max(OTHER_KERNEL)
    }

    /// Whether they are like this noise, and surely below that of rows which are `wrong`.
    pub fn is_matched_by(&self, levels: &[f32], wrong: f32) -> bool {
        mean(levels) - self.centre() < OTHER_KERNEL && wrong - mean(levels) > self.doubt(levels)
    }

    /// Whether the error steps up from one set of rows to another, rather than grows.
    pub fn steps_up(&self, from: &[f32], to: &[f32]) -> bool {
        !self.is_exceeded_by(from)
            && self.is_exceeded_by(to)
            && mean(to) - mean(from) > self.doubt(to).max(OTHER_KERNEL)
    }

    fn doubt(&self, levels: &[f32]) -> f32 {
        SURE * self.deviation() / (levels.len() as f32).sqrt()
    }

    fn deviation(&self) -> f32 {
        (self.quantile(0.84) - self.centre()).max(LEAST_DEVIATION)
    }

    fn quantile(&self, share: f32) -> f32 {
        let rank = (share * self.levels.len().saturating_sub(1) as f32).round() as usize;
        self.levels.get(rank).copied().unwrap_or(level(0.0))
    }
}
