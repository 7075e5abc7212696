//! Works out the port's precision where nothing states it.

use layerbisect_dump::Precision;

use super::diagnosis::Diagnosis;
use super::lab::Lab;
use crate::faults::Faults;

/// A row whose error is this share of bf16's noise was computed in f32.
const EXACT: f32 = 1e-3;

/// Diagnoses at the apparent precision, which gives way to a coarser one under which nothing is left unexplained.
pub fn diagnose_at_likeliest<'a>(
    assumed: &Lab,
    at: impl Fn(Precision) -> (Lab<'a>, Diagnosis),
) -> (Lab<'a>, Diagnosis) {
    if has_exact_row(assumed) {
        return at(Precision::F32);
    }
    let first = at(assumed.precision);
    let is_open = |(lab, diagnosis): &(Lab, Diagnosis)| diagnosis.first_unexplained(lab).is_some();
    if !is_open(&first) || !is_loud_throughout(&first.0, &first.1) {
        return first;
    }
    let coarser = [Precision::Q8, Precision::Q4].into_iter().filter(|&coarser| coarser > assumed.precision);
    coarser.map(at).find(|retry| !is_open(retry)).unwrap_or(first)
}

/// Whether some row comes through one of the first layers exactly, which none does in 16-bit arithmetic.
fn has_exact_row(lab: &Lab) -> bool {
    let layers = (0..lab.steps.len()).filter(|&step| lab.steps[step].to.site.layer().is_some()).take(4);
    let has_one = |step: usize| {
        let ((ours, first), left) = (lab.ours(step)?, lab.remainder(step, &Faults::default())?);
        // A row of zeros is exact in any arithmetic.
        let is_exact = |(row, &error): (usize, &f32)| error < EXACT && ours.get(row as i64).any().int64_value(&[]) != 0;
        Some(left.rows[first..].iter().enumerate().any(is_exact))
    };
    layers.filter_map(has_one).any(|has_one| has_one)
}

/// Quantisation leaves no layer quiet.
fn is_loud_throughout(lab: &Lab, diagnosis: &Diagnosis) -> bool {
    let mut layers = diagnosis.examined.iter().filter(|&&step| !lab.steps[step].text_layers(lab.model()).is_empty());
    layers.all(|&step| lab.remainder(step, &diagnosis.faults()).is_none_or(|left| left.level > 1.0))
}
