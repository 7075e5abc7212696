//! How often rounding flips a near-tie, such as that of two experts. `--explain` goes by the same rules.

/// The chance of a flip falls by e with each step of this size in the margin. Near a tie that is a normal distribution
/// with half as much noise again as ours, and its tail is heavier.
const MARGIN_SCALE: f64 = 0.9;

/// How many standard deviations more flips than expected a port may have.
const COUNT_DEVIATIONS: f64 = 4.0;

/// `margin` is in units of the scores' noise.
pub fn flip_chance(margin: f64) -> f64 {
    1.0 / (1.0 + (margin / MARGIN_SCALE).exp())
}

/// The most flips that chance allows, given the mean and the standard deviation of their number.
pub fn most_flips(expected: f64, deviation: f64) -> usize {
    (expected + COUNT_DEVIATIONS * deviation) as usize + 1
}
