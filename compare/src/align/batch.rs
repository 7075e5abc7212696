//! A batch has the rows of several requests, and the reference is of one.

use anyhow::{Result, bail};
use layerbisect_dump::{Dump, Site, Tap, Tensor};

use super::{Aligned, Shapes};

/// Leading axes may also be the chunks of one prompt. In a batch, one of them is long enough for the whole prompt.
pub(crate) fn refuse(ours: &Dump, reference: &Aligned, shapes: &Shapes) -> Result<()> {
    let expected_ids = reference.ids(Site::Ids.into()).map(|ids| ids.values);
    for tap in ours.taps().filter(|tap| tap.site.is_per_token() && tap.site != Site::Positions) {
        let Some(tensor) = ours.tensor(tap).filter(|tensor| !tensor.is_empty()) else { continue };
        let Some(axes) = row_axes(tap, tensor, shapes).filter(|axes| axes.len() > 1) else { continue };
        let rows = match tap.decode {
            true => reference.views.get(&tap).map_or(usize::MAX, |view| view.rows.end),
            false => reference.rows,
        };
        // Other ids may be of any length.
        let has_other_ids =
            tap == Site::Ids.into() && expected_ids.as_ref().is_some_and(|ids| !tensor.to_i64().starts_with(ids));
        if axes.iter().any(|&axis| axis >= rows.max(2)) || has_other_ids {
            bail!(
                "{}: has shape {:?}, which is a batch; dump one request, or save one item of the batch",
                tensor.origin(),
                tensor.shape().unwrap_or_default()
            );
        }
    }
    Ok(())
}

/// The axes before those of a row, without any of length 1.
fn row_axes(tap: Tap, tensor: &Tensor, shapes: &Shapes) -> Option<Vec<usize>> {
    let (shape, width) = (tensor.shape()?, shapes.width(tap, tensor)?);
    let end = (0..=shape.len()).find(|&axis| shape[axis..].iter().product::<usize>() == width)?;
    Some(shape[..end].iter().copied().filter(|&axis| axis > 1).collect())
}
