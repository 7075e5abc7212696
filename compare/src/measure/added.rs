//! What each layer adds to the error. The residual stream carries the earlier layers' error on, and that would hide it.

use layerbisect_dump::{Part, Site, Tap};
use rayon::prelude::*;

use crate::align::Aligned;
use crate::metrics::{RowErrors, added_error};

/// Evenly spaced rows, enough for the quantiles of all rows, and for those of each expert's in a mixture.
const SAMPLES: (usize, usize) = (128, 512);

/// Of a layer's output in the prompt, if both sides have that of the layer before it too.
pub(super) fn errors(reference: &Aligned, ours: &Aligned, tap: Tap) -> Option<RowErrors> {
    let (Site::Layer(layer @ 1.., Part::Out), false) = (tap.site, tap.decode) else { return None };
    let sides = |layer| {
        let tap = Site::Layer(layer, Part::Out).into();
        Some([reference.views.get(&tap)?, ours.views.get(&tap)?])
    };
    let (before, after) = (sides(layer - 1)?, sides(layer)?);
    let rows = reference.rows;
    if before.iter().chain(&after).any(|view| view.rows != (0..rows) || view.width != after[0].width) {
        return None;
    }
    let is_mixture = reference.views.contains_key(&Site::Layer(layer, Part::Experts).into());
    let stride = rows.div_ceil(if is_mixture { SAMPLES.1 } else { SAMPLES.0 });
    let error = |row: usize| if row.is_multiple_of(stride) { added_error(before, after, row) } else { f32::NAN };
    Some(RowErrors { relative: (0..rows).into_par_iter().map(error).collect(), ..RowErrors::default() })
}
