//! Engines pad the vocabulary to a round size, or to one that their ranks share evenly.

use anyhow::Result;
use layerbisect_dump::{Dump, Site, Tensor};

use super::Aligned;
use crate::metrics::{View, distance, sampled_error};

/// Drops the port's logits past the reference's vocabulary.
pub(crate) fn drop_padding(ours: &mut Dump, reference: &Aligned) -> Result<()> {
    for decode in [false, true] {
        let tap = Site::Logits.tap(decode);
        let (Some(expected), Some(tensor)) = (reference.views.get(&tap), ours.tensor(tap)) else { continue };
        let rows = ours.tensor(Site::Ids.tap(decode)).map_or(expected.rows.end, Tensor::len);
        if let Some(width) = padded_width(tensor, rows, expected) {
            ours.crop_columns(tap, width, expected.width)?;
        }
    }
    Ok(())
}

fn padded_width(tensor: &Tensor, rows: usize, expected: &View) -> Option<usize> {
    // Twice as wide is another type or another model.
    let is_padded = |width: &usize| expected.width < *width && *width < expected.width.saturating_mul(2);
    if let Some([_, .., width]) = tensor.shape() {
        return Some(*width).filter(is_padded);
    }
    // Without a shape it is every row or the last alone, and the values must say that rows were not added instead.
    let held = [0..rows, rows.checked_sub(1)?..rows].into_iter();
    let mut readings = held.filter(|held| tensor.len().is_multiple_of(held.len()));
    let held = readings.find(|held| is_padded(&(tensor.len() / held.len())))?;
    let width = tensor.len() / held.len();
    let start = |row: usize| (row - held.start) * width;
    let cropped = |row: usize| tensor.to_f32(start(row)..start(row) + expected.width.min(View::PIECE));
    let shared = held.start.max(expected.rows.start)..held.end.min(expected.rows.end);
    let as_rows = View { tensor: tensor.clone(), width: expected.width, rows: 0..tensor.len() / expected.width };
    let is_better = || sampled_error(expected, cropped, shared) < distance(expected, &as_rows);
    (!tensor.len().is_multiple_of(expected.width) || is_better()).then_some(width)
}
