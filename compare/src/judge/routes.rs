//! The taps of a mixture of experts: routes are judged by their margins, and rows that flipped apart from the others.

use layerbisect_dump::{Part, Site, Spread, Tap};

use super::flips::{self, FEW_ROWS, Flips, Row, UNLIKELY};
use super::rows;
use crate::floors::Floors;
use crate::measure::Measured;
use crate::words::{count, row_word};
use crate::{Status, TapFloor, TapReport};

/// A flipped row is held to the floor of such rows where that was measured, and otherwise set aside.
pub(super) fn float_tap(
    floors: Floors,
    routed: Option<&[Row]>,
    tap: Tap,
    errors: &[f32],
    floor: TapFloor,
) -> TapReport {
    let Some(routed) = routed else { return rows::judge(floors, tap, errors, floor) };
    let only = |flipped: bool| -> Vec<f32> {
        let kept =
            |(&error, row): (&f32, &Row)| if row.is_flipped == flipped { own_error(error, row) } else { f32::NAN };
        errors.iter().zip(&routed[first_row(floors, tap)..]).map(kept).collect()
    };
    let (all, flipped) = (TapReport::new(tap, Status::Match, errors.to_vec()), only(true));
    let rerouted: Vec<usize> = (0..flipped.len()).filter(|&row| !flipped[row].is_nan()).collect();

    let mut decisive = rows::judge(floors, tap, &only(false), floor);
    if let Some(of_flipped) = floors.rerouted(tap) {
        // Rows may have been picked for being worse than this, so their floor is no lower.
        let least = flips::telling_error(floor.text).max(flips::telling_error(floor.image));
        let least = Spread { median: least, p90: least, max: least };
        let other =
            rows::judge(floors, tap, &flipped, TapFloor::new(of_flipped, of_flipped, floor.source).adding(least));
        decisive = std::cmp::max_by_key(other, decisive, |report| (report.status == Status::Diverged, report.rows));
    } else if decisive.status != Status::Diverged && rerouted.len() > decisive.rows.max(FEW_ROWS) {
        let detail = format!(
            "Rounding may have sent {} of {} to other experts, and no floor says how far that moves them.",
            rerouted.len(),
            count(all.rows, row_word(tap))
        );
        decisive = decisive.found(Status::Unclear, detail);
    }
    // Beside flips, a few raised rows are no sign that a later failure began here.
    let is_blurred = decisive.status != Status::Diverged && !rerouted.is_empty();
    TapReport {
        excess: if is_blurred { decisive.median / decisive.floor } else { decisive.excess },
        status: decisive.status.max(if all.max > rows::F32_ROUNDING { Status::Noise } else { Status::Match }),
        onset: rows::onset(&decisive, floors.pair.layout()),
        rerouted,
        steady_errors: Some(only(false)),
        floor: decisive.floor,
        noise: decisive.noise,
        detail: decisive.detail,
        blind_below: decisive.blind_below,
        ..all
    }
}

/// What is left of an error beside that which flipped rows may have handed on. A far larger one is quoted as it is.
fn own_error(error: f32, row: &Row) -> f32 {
    let carried = row.carried as f32;
    if error <= 2.0 * carried { (error * error - carried * carried).max(0.0).sqrt() } else { error }
}

/// Where a tap's rows start, counted through the prompt and on into the decode steps.
pub(super) fn first_row(floors: Floors, tap: Tap) -> usize {
    if tap.decode { floors.pair.reference.rows } else { 0 }
}

/// `layer.N.experts`. None if no row can be compared.
pub(super) fn experts(floors: Floors, measured: &Measured, flips: &Flips, tap: Tap) -> Option<TapReport> {
    let routes = measured.routes.iter().find(|routes| Some(routes.layer) == tap.site.layer())?;
    let (first, router) = (first_row(floors, tap), Site::Layer(routes.layer, Part::Router));
    let differs = |row: usize| routes.differs(first + row).map_or(f32::NAN, f32::from);
    let errors: Vec<f32> = (0..floors.pair.reference.views.get(&tap)?.rows.end).map(differs).collect();
    let report = Some(TapReport::new(tap, Status::Match, errors)).filter(|report| report.rows > 0)?;
    let flipped: Vec<usize> = (0..report.errors.len()).filter(|&row| report.errors[row] == 1.0).collect();
    if flipped.is_empty() {
        return Some(report);
    }
    let word = row_word(tap);
    let other = format!("The port chooses other experts in {} of {}", flipped.len(), count(report.rows, word));
    if flipped.iter().any(|&row| routes.margin(first + row).is_nan()) {
        let detail = format!("{other}, and the reference has no margins to judge that by.");
        return Some(report.found(Status::Unclear, detail));
    }

    // The port's own logits show each row's noise. Without them, a row that has flipped before may go anywhere.
    let (seen, floor) = (flips::errors_through(floors, measured, router), floors.float_tap(router.tap(tap.decode)));
    let earlier = flips.given(tap.site, &vec![f32::NAN; first + report.errors.len()]).unwrap_or_default();
    let chance = |row: usize| {
        let floor = floor.of(floors.pair.layout().kind(tap, row)).p90;
        let earlier = earlier.get(first + row).copied().unwrap_or_default();
        match seen.get(first + row).filter(|error| error.is_finite()) {
            Some(&error) => flips::chance(routes, first + row, floor.max(error.into())),
            None => flips::chance(routes, first + row, floor.hypot(earlier.carried)).max(earlier.chance),
        }
    };
    let clear: Vec<usize> = flipped.iter().copied().filter(|&row| chance(row) < UNLIKELY).collect();
    let compared = (0..report.errors.len()).filter(|&row| !report.errors[row].is_nan());
    let most = flips.most(compared.map(|row| (first + row, chance(row))));
    let (wrong, detail) = match clear.first() {
        Some(row) => {
            (&clear, format!("{other}, {} of them against a clear margin, first in {word} {row}.", clear.len()))
        }
        None if flipped.len() > most => (&flipped, format!("{other}, where rounding explains {most}.")),
        None => return Some(TapReport { status: Status::Noise, ..report }),
    };
    let marks: Vec<f32> = (0..report.errors.len()).map(|row| wrong.binary_search(&row).is_ok().into()).collect();
    Some(TapReport { onset: floors.pair.layout().classify(tap, &marks, 0.1), ..report.found(Status::Diverged, detail) })
}
