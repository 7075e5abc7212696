//! The taps of a mixture of experts: routes are judged by their margins, and rows that flipped apart from the others.

use layerbisect_dump::{Part, Site, Spread, Tap};

use super::flips::{self, FEW_ROWS, Flips, UNLIKELY};
use super::rows;
use crate::floors::Floors;
use crate::measure::Measured;
use crate::words::{count, row_word};
use crate::{Status, TapFloor, TapReport};

/// A flipped row is held to the floor of such rows where that was measured, and otherwise set aside.
pub(super) fn float_tap(floors: Floors, measured: &Measured, tap: Tap, errors: &[f32], floor: TapFloor) -> TapReport {
    let Some(flips) = Flips::at(floors, measured, tap, errors) else { return rows::judge(floors, tap, errors, floor) };
    let only = |flipped: bool| -> Vec<f32> {
        let kept = |(&error, &is_flipped): (&f32, &bool)| if is_flipped == flipped { error } else { f32::NAN };
        errors.iter().zip(&flips.is_flipped).map(kept).collect()
    };
    let (all, flipped) = (TapReport::new(tap, Status::Match, errors.to_vec()), only(true));
    let rerouted = flipped.iter().filter(|error| !error.is_nan()).count();

    let mut decisive = rows::judge(floors, tap, &only(false), floor.adding(flips.carried));
    if let Some(of_flipped) = floors.rerouted(tap) {
        // Rows may have been picked for being worse than this, so their floor is no lower.
        let least = flips::telling_error(floor.text).max(flips::telling_error(floor.image));
        let floor = TapFloor::new(of_flipped, of_flipped, floor.source).adding(Spread {
            median: least,
            p90: least,
            max: least,
        });
        let other = rows::judge(floors, tap, &flipped, floor.adding(flips.carried));
        let weight = |report: &TapReport| (report.status == Status::Diverged, report.rows);
        decisive = std::cmp::max_by_key(other, decisive, weight);
    } else if decisive.status != Status::Diverged && rerouted > decisive.rows.max(FEW_ROWS) {
        let detail = format!(
            "Rounding may have sent {} of {} to other experts, and no floor says how far that moves them.",
            rerouted,
            count(all.rows, row_word(tap))
        );
        decisive = decisive.found(Status::Unclear, detail);
    }
    TapReport {
        status: decisive.status.max(if all.max > rows::F32_ROUNDING { Status::Noise } else { Status::Match }),
        onset: rows::onset(&decisive, floors.pair.layout()),
        rerouted: (0..flipped.len()).filter(|&row| !flipped[row].is_nan()).collect(),
        floor: decisive.floor,
        noise: decisive.noise,
        excess: decisive.excess,
        detail: decisive.detail,
        ..all
    }
}

/// `layer.N.experts`. None if no row can be compared.
pub(super) fn experts(floors: Floors, measured: &Measured, layer: usize, decode: bool) -> Option<TapReport> {
    let (tap, router) = (Site::Layer(layer, Part::Experts).tap(decode), Site::Layer(layer, Part::Router));
    let routes = measured.routes.iter().find(|routes| routes.layer == layer)?;
    let first = if decode { floors.pair.reference.rows } else { 0 };
    let differs = |row: usize| routes.differs(first + row).map_or(f32::NAN, f32::from);
    let errors: Vec<f32> = (0..floors.pair.reference.views.get(&tap)?.rows.end).map(differs).collect();
    let report = Some(TapReport::new(tap, Status::Match, errors)).filter(|report| report.rows > 0)?;
    let flipped: Vec<usize> = (0..report.errors.len()).filter(|&row| report.errors[row] == 1.0).collect();
    if flipped.is_empty() {
        return Some(report);
    }
    let (word, other) = (row_word(tap), format!("The port chooses other experts in {} of", flipped.len()));
    let other = format!("{other} {}", count(report.rows, word));
    if flipped.iter().any(|&row| routes.margin(first + row).is_nan()) {
        return Some(
            report.found(Status::Unclear, format!("{other}, and the reference has no margins to judge that by.")),
        );
    }

    // The port's own logits show each row's noise. Without them, a row that has flipped before may go anywhere.
    let seen = flips::errors_through(floors, measured, router);
    let (floor, earlier) =
        (floors.float_tap(router.tap(decode)), Flips::at(floors, measured, tap, &vec![f32::NAN; report.errors.len()]));
    let chance = |row: usize| {
        let (margin, floor) = (routes.margin(first + row), floor.of(floors.pair.layout().kind(tap, row)).p90);
        match (seen.get(first + row).filter(|error| error.is_finite()), &earlier) {
            (Some(&error), _) => flips::chance(margin, floor.max(error.into())),
            (None, Some(earlier)) => flips::chance(margin, floor.hypot(earlier.carried.max)).max(earlier.chances[row]),
            (None, None) => flips::chance(margin, floor),
        }
    };
    let clear: Vec<usize> = flipped.iter().copied().filter(|&row| chance(row) < UNLIKELY).collect();
    let compared = (0..report.errors.len()).filter(|&row| !report.errors[row].is_nan());
    let most = flips::most_flips(floors, compared.map(|row| (first + row, chance(row))));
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
