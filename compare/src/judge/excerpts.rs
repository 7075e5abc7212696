//! Tensors known only from a print-out: a few values from each corner, and the sum of all.

use layerbisect_dump::{Excerpt, Tap};

use super::rows;
use crate::floors::{Floors, scaled};
use crate::measure::Measured;
use crate::metrics::View;
use crate::{Pattern, Status, TapReport};

/// Values are printed with four decimals.
const PRINT_ROUNDING: f64 = 0.5e-4;
/// Six channels of a row can be this much noisier than the whole of it.
const FEW_CHANNELS: f64 = 2.0;
/// A sum is wrong past this many times the summed sizes of the rows' errors.
const SUM_DEVIATIONS: f64 = 4.0;

pub(super) fn judge(floors: Floors, measured: &Measured) -> Vec<TapReport> {
    let excerpts = floors.pair.ours.dump.excerpts().filter(|(tap, _)| measured.comparable_rows(*tap) > 0);
    let judged = excerpts.filter_map(|(tap, excerpt)| {
        let reference = floors.pair.reference.views.get(&tap).filter(|view| view.width == excerpt.width)?;
        // llama.cpp computes the last layer for the last row only.
        let first = reference.rows.end.checked_sub(excerpt.rows).filter(|&first| first == 0 || excerpt.rows == 1)?;
        (first >= reference.rows.start).then(|| one(floors, tap, reference, excerpt, first))
    });
    judged.map(|report| super::name_non_finite(floors, report)).collect()
}

fn one(floors: Floors, tap: Tap, reference: &View, excerpt: &Excerpt, first: usize) -> TapReport {
    let mut errors = vec![f32::NAN; reference.rows.end];
    for shown in excerpt.values.chunk_by(|a, b| a.row == b.row) {
        let row = reference.row(first + shown[0].row);
        let expected = shown.iter().map(|value| f64::from(row[value.column]));
        let misses = shown.iter().zip(expected.clone()).map(|(value, expected)| (value.value - expected).abs());
        let difference = norm(misses.map(|miss| if miss < PRINT_ROUNDING { 0.0 } else { miss - PRINT_ROUNDING }));
        let typical = norm(row.iter().map(|&value| value.into())) * (shown.len() as f64 / row.len() as f64).sqrt();
        let error = difference / norm(expected).max(typical).max(f64::MIN_POSITIVE);
        errors[first + shown[0].row] = if error.is_finite() { error as f32 } else { f32::INFINITY };
    }
    if !excerpt.sum.is_finite() && !errors.contains(&f32::INFINITY) {
        errors[first] = f32::INFINITY;
    }
    let own = floors.float_tap(tap);
    let report = rows::judge(floors, tap, &errors, own.map(|spread| scaled(spread, FEW_CHANNELS)));
    match wrong_sum(reference, excerpt, first, own.text.p90.max(own.image.p90)) {
        Some(detail) if report.status != Status::Diverged => {
            TapReport { onset: Some((first, Pattern::Uniform)), ..report.found(Status::Diverged, detail) }
        }
        // So few values can't show that the tensors are equal.
        _ => TapReport { status: report.status.max(Status::Noise), ..report },
    }
}

fn wrong_sum(reference: &View, excerpt: &Excerpt, first: usize, floor: f64) -> Option<String> {
    let (mut sum, mut norms, mut largest) = (0.0, 0.0, 0f64);
    for row in (first..reference.rows.end).map(|row| reference.row(row)) {
        norms += norm(row.iter().map(|&value| value.into()));
        for value in row {
            sum += f64::from(value);
            largest = largest.max(sum.abs());
        }
    }
    // The printed sum was added up in f32, one value at a time.
    let summing = largest * f64::from(f32::EPSILON) * ((excerpt.rows * excerpt.width) as f64).sqrt();
    let allowed = SUM_DEVIATIONS * (rows::headroom(floor) * floor * norms + summing);
    ((excerpt.sum - sum).abs() > allowed).then(|| {
        format!("The printed sum is {:.4} and the reference's {sum:.4}; rounding explains {allowed:.4}.", excerpt.sum)
    })
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}
