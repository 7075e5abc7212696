//! A float tap, by each measure that the dumps allow. Any one of them can fail it, so a further one never passes it.

use layerbisect_dump::Tap;

use super::carried::Carried;
use super::flips::{self, Flips};
use super::{routes, rows};
use crate::floors::Floors;
use crate::measure::{Measure, Measured};
use crate::metrics::RowErrors;
use crate::words::{count, ranges, row_word};
use crate::{FloorSource, Status, TapReport};

/// Where rounding moves a tenth of the rows by more than this, it may leave nothing of one.
const LOOSEST_FLOOR: f64 = 0.7;

/// None if no row of the tap was compared.
pub(super) fn judge(
    floors: Floors,
    measured: &Measured,
    flips: &Flips,
    carried: &mut Carried,
    earlier: &[TapReport],
    tap: Tap,
) -> Option<TapReport> {
    // An input that is wrong, or was taken wrongly, would show again as what this layer adds.
    let input = earlier.iter().rfind(|input| !input.tap.site.is_branch());
    let has_sound_input = input.is_some_and(|input| input.status <= Status::Noise);
    let whole = measured.errors(Measure::Rows, tap).map(|errors| {
        let routed = flips.at(tap.site);
        let report =
            carried.judge(floors, tap, |floor| routes::float_tap(floors, routed, tap, &errors.relative, floor));
        let report =
            if has_sound_input && routed.is_none() { with_added(floors, measured, carried, report) } else { report };
        with_lost_rows(floors, errors, report)
    });
    let best = best_logits(floors, measured, flips, carried, tap);
    let weight = |report: &TapReport| (report.status.max(Status::Noise), report.rows);
    best.into_iter().chain(whole).max_by_key(weight)
}

fn best_logits(
    floors: Floors,
    measured: &Measured,
    flips: &Flips,
    carried: &mut Carried,
    tap: Tap,
) -> Option<TapReport> {
    let (measure, errors) = measured.best_logits(&floors.pair.reference, tap)?;
    let floors = floors.of(measure);
    let routed = flips.against(floors, tap.site, &flips::errors_through(floors, measured, tap.site));
    let against = |floor| routes::float_tap(floors, routed.as_deref(), tap, &errors.relative, floor);
    let mut report = with_lost_rows(floors, errors, carried.judge(floors, tap, against));
    report.detail = report.detail.map(|detail| format!("Only each row's best logits were compared. {detail}"));
    Some(report)
}

/// A layer's own error can be far above its own rounding, and still small beside what the layers before it hand on.
fn with_added(floors: Floors, measured: &Measured, carried: &mut Carried, report: TapReport) -> TapReport {
    let (tap, floors) = (report.tap, floors.of(Measure::Added));
    let Some(errors) = measured.errors(Measure::Added, tap) else { return report };
    if report.status > Status::Noise || floors.float_tap(tap).source == FloorSource::BuiltIn {
        return report;
    }
    let added = carried.judge(floors, tap, |floor| rows::judge(floors, tap, &errors.relative, floor));
    if added.status <= Status::Noise {
        let blind_below = report.blind_below.into_iter().chain(added.blind_below).reduce(f64::min);
        return TapReport { blind_below, ..report };
    }
    let onset = rows::onset(&added, floors.pair.layout());
    let detail = format!("The layer adds too much error to that of its input. {}", added.detail.unwrap_or_default());
    TapReport { onset, excess: added.excess, ..report.found(added.status, detail) }
}

/// However coarse the precision, rounding leaves something of a row.
fn with_lost_rows(floors: Floors, errors: &RowErrors, report: TapReport) -> TapReport {
    let (tap, layout) = (report.tap, floors.pair.layout());
    // A block's output and a patch can turn on one near-tie, and so can a row that takes other experts.
    let is_steady =
        |row: &usize| tap.site.is_per_token() && !tap.site.is_branch() && report.rerouted.binary_search(row).is_err();
    let is_held = |&row: &usize| report.noise.is_some_and(|floor| floor.of(layout.kind(tap, row)).p90 < LOOSEST_FLOOR);
    let (lost, what): (Vec<usize>, _) = match &errors.unwritten[..] {
        [] if report.status > Status::Noise => return report,
        [] => (
            errors.unrelated.iter().copied().filter(is_steady).filter(is_held).collect(),
            "unrelated to the reference's",
        ),
        rows => (rows.to_vec(), "all zeros, as memory that was never written is"),
    };
    if lost.is_empty() {
        return report;
    }
    let mut marks: Vec<f32> = report.errors.iter().map(|error| error * 0.0).collect();
    lost.iter().for_each(|&row| marks[row] = 1.0);
    let detail = format!(
        "In {} of {} ({}) the port's values are {what}. No rounding explains that.",
        lost.len(),
        count(report.rows, row_word(tap)),
        brief(&lost)
    );
    TapReport {
        onset: layout.classify(tap, &marks, 0.1),
        unwritten: errors.unwritten.clone(),
        excess: f64::INFINITY,
        ..report.found(Status::Diverged, detail)
    }
}

/// Such as "3-5", or "from 3 on" where the list would be long.
fn brief(rows: &[usize]) -> String {
    const LONGEST: usize = 40;
    Some(ranges(rows).replace(',', ", ")).filter(|list| list.len() <= LONGEST).unwrap_or(format!("from {} on", rows[0]))
}
