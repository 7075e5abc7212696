//! Every number that decides whether a step is wrong, or a mistake is named, with its reason.

// Whether a residual is more than rounding. Errors are in units of each row's own noise.

/// A float tap is wrong if this share of its rows lies above that many times their noise. The fewer rows a limit rests
/// on, the more room it leaves: another engine's noise is larger by a factor, and heavy-tailed on top of that.
pub const ROW_LIMITS: [(f64, f64); 4] = [(0.5, 2.5), (0.15, 3.5), (0.02, 6.0), (0.0, 12.0)];

/// A row is listed as wrong above this. It is the limit that a sixth of the rows must pass.
pub const WRONG_ROW: f32 = ROW_LIMITS[1].1 as f32;

/// And above this if it adjoins such a row. It is the limit of the typical row.
pub const RAISED_ROW: f32 = ROW_LIMITS[0].1 as f32;

/// No rounding makes a row's error this large, so a mistake that spares such a row is not the cause.
pub const SURELY_WRONG_ROW: f32 = 15.0;

/// A port's choices may be this many times as surprising as a healthy port's, since its noise may be larger than ours.
pub const SURPRISE_FACTOR: f64 = 1.5;

/// And this much more, for the chance of a few unlikely flips.
pub const SURPRISE_MARGIN: f64 = 12.0;

/// A choice that gives up this many times the logits' noise is no near-tie.
pub const CLEAR_FLIP: f32 = 7.0;

/// Noise has heavy tails, so it takes more clear flips than this to make a step wrong.
pub const MOST_CLEAR_FLIPS: f64 = 2.5;

/// Or one flip that gives up this much.
pub const GROSS_FLIP: f64 = 28.0;

/// With no mistake to show for it, a step must be this far over its limit to overrule compare's pass, and every step
/// this far under it to overrule a failure.
pub const OVERRULING: f64 = 1.5;

/// Rounding reaches every row of every layer, so a port has none beyond ours if this share of them is quiet.
pub const QUIET_ROWS: f64 = 0.25;

/// A row whose error is this share of bf16's noise was computed in f32.
pub const EXACT_ROW: f32 = 1e-3;

// Whether a signature is in the residual.

/// The z-score that a signature needs. Hundreds of hypotheses are tried, some with fitted values, and noise is not normal.
pub const Z_SCORE: f64 = 6.0;

/// The z-score at which a signature shows that a step is wrong, though its size or its rows don't fit.
pub const Z_SCORE_ALONE: f64 = 2.0 * Z_SCORE;

/// Rounding is biased a little, in a way that no number of rows averages out: in bf16, by up to a sixth of one rounding.
/// A signature must be larger than this share of one.
pub const ROUNDING_BIAS: f64 = 0.25;

/// How far a signature's size may be from 1 without any noise, since rounding can shrink a signature a little.
pub const SIZE_TOLERANCE: f64 = 0.1;

/// And by how many standard errors more.
pub const SIZE_STANDARD_ERRORS: f64 = 2.5;

/// The rows may misfit this many times as much as under our own noise, which has the port's size but not quite its shape.
pub const ROW_MISFIT: f64 = 1.6;

/// And by this many standard deviations more, of a mean of that many squares.
pub const ROW_MISFIT_DEVIATIONS: f64 = 3.0;

/// A mistake that leaves only this share of the squared error is no mere look-alike of the bug.
pub const LEFT_BY_NO_LOOK_ALIKE: f64 = 0.05;

/// On how many of its steps a finding is tested row by row once more.
pub const RETESTED_STEPS: usize = 3;

// Whether what is left is rounding.

/// An unknown bug can be half mimicked by a known one, so what is left must be well within the limits: the typical
/// row at most this, where 2.5 is the limit.
pub const PLAIN_LEVEL: f64 = 1.5;

/// And every statistic at most this share of its limit.
pub const PLAIN_EXCESS: f64 = 0.8;

/// Unless only this share of the squared error is left. Being within the limits then will do.
pub const LEFT_OF_A_GROSS_ERROR: f64 = 0.02;

/// A mistake can make its step chaotic, so that no replay reproduces it closely. If it leaves as little of a gross
/// error, it explains the step up to this excess.
pub const CHAOTIC_EXCESS: f64 = 2.0;

/// Steps are clearly noisier than their peers from this factor on.
pub const CLEAR_RISE: f64 = 1.15;

/// A tap's worst rows are those with this share of its largest error.
pub const WORST_ROWS: f32 = 0.5;

/// A fitted value must take away more than it leaves: this is the largest share of the squared error that may be left.
pub const LEFT_BY_A_FITTED_VALUE: f64 = 0.5;

/// Gains on a matrix's channels must leave rounding in this share of the wrong rows that they were not fitted on. Not in
/// all, since they move the routes of a mixture, and some of the new ones are near-ties.
pub const MENDED_ROWS: f64 = 0.75;

/// A scale this close to the healthy one is not told from rounding, whose bias can shrink things by as much.
pub const LEAST_FACTOR: f64 = 1.03;

/// Two mistakes are one if their replays differ by less than this share of their signature. That is more than f32's
/// rounding and a norm's epsilon make, and far less than any dump could show.
pub const SAME_FUNCTION: f64 = 2e-3;

// Whether NaN and Inf are an overflow.

/// An f16 port may overflow where the replay comes within this factor of f16's limit, since partial sums can be larger.
pub const NEAR_OVERFLOW: f64 = 2.0;

/// In any other case, the logarithm of the odds by which the lost values must be the largest ones. One row of
/// thousands is not enough.
pub const OVERFLOW_ODDS: f64 = 10.0;

// Choosing between mistakes that fit. These are logarithms of odds.

/// By which a mistake must beat each of its rivals.
pub const RIVAL_ODDS: f64 = 4.0;

/// Before any evidence: that a mistake is in all layers and not in some run of them, and in a run and not in one more
/// scattered layer.
pub const LAYER_ODDS: f64 = 3.0;

/// By which a fitted value must beat a round one, or an unusual form the usual one, to be reported in its place.
pub const PLAINNESS_ODDS: f64 = 2.0;

/// A step doesn't have a mistake that makes its squared error this many times as large.
pub const SPOILT: f64 = 100.0;
