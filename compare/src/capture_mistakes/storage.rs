//! The right tensor, stored wrongly: under another type's suffix, or transposed.

use layerbisect_dump::{Dtype, Dump, Site, Tap, Tensor};

use super::{Mistake, explains};
use crate::align::Aligned;
use crate::metrics::{View, distance, sampled_error};
use crate::words::tap_list;

/// A tensor nearer to the reference than this is what it claims to be.
pub(super) const PLAUSIBLE: f64 = 0.3;

#[derive(Clone, Copy, PartialEq)]
enum Slip {
    Type { named: Dtype, real: Dtype },
    Transposed,
}

pub(crate) fn in_storage(ours: &Dump, reference: &Aligned) -> Vec<Mistake> {
    let mut groups: Vec<(Slip, Vec<Tap>)> = Vec::new();
    for tap in ours.taps() {
        let Some(slip) = ours.tensor(tap).and_then(|tensor| slip(tap, tensor, reference)) else { continue };
        match groups.iter_mut().find(|(other, _)| *other == slip) {
            Some((_, taps)) => taps.push(tap),
            None => groups.push((slip, vec![tap])),
        }
    }
    groups.into_iter().map(|(slip, taps)| describe(slip, taps)).collect()
}

fn slip(tap: Tap, tensor: &Tensor, reference: &Aligned) -> Option<Slip> {
    let as_given = error(tap, tensor, reference)?;
    if as_given < PLAUSIBLE {
        return None;
    }
    let readings =
        Dtype::SUFFIXES.into_iter().filter_map(|real| Some((real, error(tap, &tensor.retyped(real)?, reference)?)));
    let retyped = readings.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, error)| explains(error, as_given));
    retyped
        .map(|(real, _)| Slip::Type { named: tensor.dtype(), real })
        .or_else(|| is_transposed(tap, tensor, reference.views.get(&tap)?, as_given).then_some(Slip::Transposed))
}

/// How far `tensor` is from the reference's: for integers, the share that differ. None if the reference lacks it.
pub(super) fn error(tap: Tap, tensor: &Tensor, reference: &Aligned) -> Option<f64> {
    fn differing<'a>(expected: impl ExactSizeIterator<Item = &'a i64>, found: impl IntoIterator<Item = i64>) -> f64 {
        let rows = expected.len().max(1) as f64;
        1.0 - expected.zip(found).filter(|(expected, found)| *expected == found).count() as f64 / rows
    }
    if tap.site == Site::Positions {
        let expected = &reference.positions.get(&tap)?.values;
        return Some(differing(expected.iter(), tensor.position_planes(Some(expected.ncols())).unwrap_or_default()));
    }
    if tap.site.is_integer() {
        return Some(differing(reference.ids(tap)?.values.iter(), tensor.to_i64()));
    }
    let expected = reference.views.get(&tap).filter(|view| !view.rows.is_empty())?;
    let rows = match tensor.len() / expected.width {
        1 => expected.rows.end - 1..expected.rows.end,
        stored => 0..stored,
    };
    Some(distance(expected, &View { tensor: tensor.clone(), width: expected.width, rows }))
}

fn is_transposed(tap: Tap, tensor: &Tensor, expected: &View, as_given: f64) -> bool {
    let (rows, width) = (tensor.len() / expected.width, expected.width);
    if tap.site.is_integer() || rows < expected.rows.end || rows == 1 || width > View::PIECE {
        return false;
    }
    let is_stated = rows != width && tensor.shape().is_some_and(|shape| shape.ends_with(&[width, rows]));
    let column = |row| (row..tensor.len()).step_by(rows).take(width).flat_map(|at| tensor.to_f32(at..at + 1)).collect();
    is_stated && rows == expected.rows.end || explains(sampled_error(expected, column, expected.rows.clone()), as_given)
}

fn describe(slip: Slip, taps: Vec<Tap>) -> Mistake {
    let list = tap_list(taps.iter().copied());
    let (what, fix) = match slip {
        Slip::Type { named, real } => (
            format!("Wrong type suffix: the values of {list} are {real}, but are named {named}."),
            format!("Give those files the suffix .{real}, then compare again."),
        ),
        Slip::Transposed => (
            format!("Transposed tap: {list} is stored as width x rows."),
            "Write one whole row after another (make the tensor contiguous as rows x width), then compare again."
                .to_owned(),
        ),
    };
    Mistake { taps, what, fix }
}
