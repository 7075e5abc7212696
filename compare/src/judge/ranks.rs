//! Ranks that should hold the same values.

use layerbisect_dump::{Precision, Site, Tensor};

use super::rows;
use crate::floors::Floors;
use crate::metrics::{View, row_errors};
use crate::words::{count, ranges, relative_error, row_word};
use crate::{Status, TapReport};

/// Fails a tap on which some ranks differ from the one that is closest to the reference.
pub(super) fn with_copies(floors: Floors, report: TapReport) -> TapReport {
    let tap = report.tap;
    let Some(copies) = floors.pair.ours.dump.copies(tap) else { return report };
    let Some(((right, best), others)) = copies.versions.split_first() else { return report };
    let differing: Vec<_> =
        others.iter().filter_map(|(ranks, own)| Some((ranks, difference(floors, &report, best, own)?))).collect();
    let Some((_, how)) = differing.last() else { return report };
    let mut ranks: Vec<usize> = differing.iter().flat_map(|(ranks, _)| ranks.iter().copied()).collect();
    ranks.sort_unstable();
    let (wrong, right) = (named(&ranks), named(right));
    let detail = match copies.is_unreduced {
        true => format!(
            "The ranks should agree here, but {wrong} and {right} differ {how}. Their parts add up to the reference's, so an all-reduce is missing."
        ),
        false => format!(
            "The ranks should agree here, but {wrong} and {right} differ {how}, and the reference is closer to {right}."
        ),
    };
    TapReport { ranks, ..report.found(Status::Diverged, detail) }
}

/// How far two copies differ, if that is more than rounding.
fn difference(floors: Floors, report: &TapReport, best: &Tensor, other: &Tensor) -> Option<String> {
    let tap = report.tap;
    if tap.site.is_integer() {
        // Near-ties can flip on copies that differ by rounding.
        let is_given = matches!(tap.site, Site::Ids | Site::Positions);
        return (is_given && best.to_i64() != other.to_i64()).then(|| "in their values".to_owned());
    }
    let view = floors.pair.ours.views.get(&tap)?;
    if best.len() != other.len() || best.len() != view.tensor.len() {
        return Some("in size".to_owned());
    }
    let [best, other] = [best, other].map(|tensor| View { tensor: tensor.clone(), ..view.clone() });
    let errors = row_errors(&best, &other, usize::MAX).ok()?.relative;
    // All ranks have the same rounding of 4-bit weights, so only that of the activations can part them.
    let precision = if floors.precision == Precision::Q4 { Precision::Q8 } else { floors.precision };
    let floors = Floors { precision, healthy: None, ..floors };
    let between = rows::judge(floors, tap, &errors, floors.float_tap(tap));
    let (rows, most) = (count(between.rows, row_word(tap)), relative_error(between.max));
    (between.status == Status::Diverged)
        .then(|| format!("by {} in the median of {rows} and by up to {most}", relative_error(between.median)))
}

fn named(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, ranges(ranks))
}
