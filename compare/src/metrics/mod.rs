//! The relative error of each row. Whole-tensor norms would let one huge row hide a bug in all the others.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod kernel;
mod view;

use std::ops::Range;

use layerbisect_dump::Spread;
use rayon::prelude::*;

use kernel::Squares;
pub use view::Rows;
pub(crate) use view::View;

/// A row's norm counts as at least this share of the median norm, so that a row of zeros has a finite error.
const LEAST_NORM: f64 = 1e-3;
/// Two rows with a smaller cosine may have nothing in common.
const UNRELATED_COSINE: f64 = 0.25;
/// A row this many times the median norm has huge activations, which rounding can switch on or off.
const HUGE_ROW: f64 = 3.0;
/// Elements that one task takes: enough to make scheduling free, few enough to keep all cores busy.
const TASK_ELEMENTS: usize = 1 << 18;

/// By the reference's rows. NaN marks a row that was not compared, and infinity one where ours has NaN or Inf.
#[derive(Debug, Clone, Default)]
pub(crate) struct RowErrors {
    /// |ours - reference| / |reference|
    pub relative: Vec<f32>,
    /// |ours - reference|
    pub absolute: Vec<f32>,
    /// The rows that are all zeros in ours alone.
    pub unwritten: Vec<usize>,
    /// The rows of an ordinary size that point elsewhere than the reference's.
    pub unrelated: Vec<usize>,
}

/// The first row in which the reference itself has NaN or Inf.
pub(crate) struct BadReference(pub usize);

/// Measures the rows below `end` that both sides have, in one pass on all cores.
pub(crate) fn row_errors(reference: &View, ours: &View, end: usize) -> Result<RowErrors, BadReference> {
    let rows = shared_rows(reference, ours, end);
    let rows_per_task = (TASK_ELEMENTS / reference.width.max(1)).max(1);
    let squares: Vec<Squares> =
        rows.clone().into_par_iter().with_min_len(rows_per_task).map(|row| row_squares(reference, ours, row)).collect();
    if let Some(row) = squares.iter().position(|row| !row.reference.is_finite()) {
        return Err(BadReference(rows.start + row));
    }
    let median_norm = spread(squares.iter().map(|row| row.reference.sqrt() as f32)).median;
    let absent = vec![f32::NAN; reference.rows.end];
    let mut errors = RowErrors { relative: absent.clone(), absolute: absent, ..RowErrors::default() };
    for (row, squares) in rows.clone().zip(&squares) {
        errors.relative[row] = ratio(squares.difference.sqrt(), squares.reference.sqrt().max(LEAST_NORM * median_norm));
        errors.absolute[row] = ratio(squares.difference.sqrt(), 1.0);
    }
    // A row's error is at least the sine of its angle, so only those that are far off are read again.
    let is_far =
        |&row: &usize| (1.0 - UNRELATED_COSINE.powi(2)..f64::INFINITY).contains(&f64::from(errors.relative[row]));
    let far: Vec<_> =
        rows.clone().into_par_iter().filter(is_far).map(|row| (row, row_squares(ours, ours, row).reference)).collect();
    errors.unwritten = far.iter().filter(|(_, own)| *own == 0.0).map(|&(row, _)| row).collect();
    let is_unrelated = |&(row, own): &(usize, f64)| {
        let Squares { difference, reference: expected } = squares[row - rows.start];
        (expected + own - difference) / (2.0 * (expected * own).sqrt()) < UNRELATED_COSINE
            && expected.max(own).sqrt() < HUGE_ROW * median_norm
            && has_unrelated_signs(&reference.piece(row, 0), &ours.piece(row, 0))
    };
    errors.unrelated = far.into_par_iter().filter(is_unrelated).map(|(row, _)| row).collect();
    Ok(errors)
}

/// Whether no more signs agree than chance gives. A few large channels can turn a row, and leave the others right.
fn has_unrelated_signs(reference: &[f32], ours: &[f32]) -> bool {
    const FEWEST_CHANNELS: usize = 32;
    const DEVIATIONS: f32 = 3.0;
    let surplus: f32 = reference.iter().zip(ours).map(|(reference, ours)| (reference * ours).signum()).sum();
    reference.len() >= FEWEST_CHANNELS && surplus < DEVIATIONS * (reference.len() as f32).sqrt()
}

/// The part of a row's error that it did not have one tap earlier, relative to the reference's row.
pub(crate) fn added_error(before: [&View; 2], after: [&View; 2], row: usize) -> f32 {
    let [[expected_before, found_before], [expected, mut found]] =
        [before, after].map(|sides| sides.map(|view| view.piece(row, 0)));
    for ((found, expected_before), found_before) in found.iter_mut().zip(expected_before).zip(found_before) {
        *found -= found_before - expected_before;
    }
    let squares = kernel::exact(&expected, &found);
    ratio(squares.difference.sqrt(), squares.reference.sqrt())
}

/// The rows that hold NaN or Inf.
pub(crate) fn non_finite_rows(view: &View) -> Vec<usize> {
    view.rows.clone().into_par_iter().filter(|&row| !row_squares(view, view, row).reference.is_finite()).collect()
}

/// The median relative error of a few evenly spaced rows: a cheap test of whether two tensors are the same one.
pub(crate) fn sampled_error(reference: &View, ours: impl Fn(usize) -> Vec<f32>, rows: Range<usize>) -> f64 {
    const SAMPLES: usize = 9;
    let errors = rows.clone().step_by(rows.len().div_ceil(SAMPLES).max(1)).map(|row| {
        let squares = kernel::exact(&reference.piece(row, 0), &ours(row));
        ratio(squares.difference.sqrt(), squares.reference.sqrt()).min(f32::MAX)
    });
    if rows.is_empty() { f64::INFINITY } else { spread(errors).median }
}

/// Whether two tensors have no more in common than any two would.
pub(crate) fn is_unrelated(reference: &View, ours: &View) -> bool {
    distance(reference, ours) > 0.9
}

/// The sampled error of two views, which is infinite if their widths differ.
pub(crate) fn distance(reference: &View, ours: &View) -> f64 {
    match reference.width == ours.width {
        true => sampled_error(reference, |row| ours.piece(row, 0), shared_rows(reference, ours, usize::MAX)),
        false => f64::INFINITY,
    }
}

fn shared_rows(reference: &View, ours: &View, end: usize) -> Range<usize> {
    reference.rows.start.max(ours.rows.start)..reference.rows.end.min(ours.rows.end).min(end)
}

/// The median, 90th percentile and maximum of the finite values; all 0 if there are none.
pub fn spread(values: impl IntoIterator<Item = f32>) -> Spread {
    let sorted = sorted(values);
    Spread { median: quantile(&sorted, 0.5), p90: quantile(&sorted, 0.9), max: quantile(&sorted, 1.0) }
}

/// The finite values, ascending.
pub(crate) fn sorted(values: impl IntoIterator<Item = f32>) -> Vec<f32> {
    let mut values: Vec<f32> = values.into_iter().filter(|value| value.is_finite()).collect();
    values.sort_unstable_by(f32::total_cmp);
    values
}

/// Interpolates between neighbours, as NumPy does.
pub(crate) fn quantile(sorted: &[f32], share: f64) -> f64 {
    let Some(last) = sorted.len().checked_sub(1) else { return 0.0 };
    let at = share * last as f64;
    let (below, above) = (f64::from(sorted[at.floor() as usize]), f64::from(sorted[at.ceil() as usize]));
    below + (above - below) * at.fract()
}

fn row_squares(reference: &View, ours: &View, row: usize) -> Squares {
    let stored = |view: &View| view.tensor.dtype();
    let exact = |column| kernel::exact(&reference.piece(row, column), &ours.piece(row, column));
    kernel::fast(stored(reference), reference.bytes(row), stored(ours), ours.bytes(row))
        .unwrap_or_else(|| (0..reference.width).step_by(View::PIECE).map(exact).sum())
}

/// Infinite only if `difference` is not finite, so that a huge error is never taken for an Inf in the port.
fn ratio(difference: f64, norm: f64) -> f32 {
    match difference {
        0.0 => 0.0,
        _ if difference.is_finite() => ((difference / norm) as f32).min(f32::MAX),
        _ => f32::INFINITY,
    }
}
