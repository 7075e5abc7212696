//! Gives each shared tap a status, on its own evidence.

mod argmax;
mod exact;
mod excerpts;
mod flips;
mod pixels;
mod routes;
mod rows;

use layerbisect_dump::{Part, Site, Spread, Tap};

use crate::floors::{Floors, scaled};
use crate::measure::Measured;
use crate::{Agreement, Pattern, RowKind, Status, TapReport, spread, words};
use flips::Flips;
pub(crate) use rows::{is_suspect, onset, wrong_row};

/// How much larger than at its source a healthy model may make an error that came in with the pictures.
const CARRIED_GAIN: f64 = 2.0;
/// No rounding of pixels makes half of a tap wrong.
const GROSS: f64 = 0.5;

#[derive(Debug)]
pub(crate) struct Judged {
    /// In the order that data flows.
    pub taps: Vec<TapReport>,
    pub agreement: Option<Agreement>,
    /// By how many grey levels `pixels` differ, where that is decoder or resize rounding.
    pub pixel_rounding: Option<f64>,
}

/// Error that other rounding of the pixels has put into the picture's rows.
#[derive(Clone, Copy)]
struct Carried {
    error: Spread,
    /// Whether `error` was seen where it enters the text model. The tower's own gain is unknown.
    is_bounded: bool,
}

pub(crate) fn judge(floors: Floors, measured: &Measured) -> Judged {
    let pair = floors.pair;
    let mut judged = Judged { taps: Vec::new(), agreement: None, pixel_rounding: None };
    let (flips, mut carried) = (Flips::new(floors, measured), None::<Carried>);
    for tap in pair.ours.dump.taps() {
        let report = match tap.site {
            _ if measured.non_finite.contains_key(&tap) => {
                Some(TapReport::new(tap, Status::Diverged, measured.non_finite[&tap].relative.clone()))
            }
            Site::Ids if tap.decode => argmax::fed_tokens(floors, measured, carried.map(|carried| carried.error)),
            Site::Ids => exact::ids(pair),
            Site::Positions => exact::positions(pair, tap, measured.comparable_rows(tap)),
            Site::Argmax => measured.choices.get(&tap).map(|choices| {
                let (report, agreement) =
                    argmax::judge(floors, measured, &flips, tap, choices, carried.map(|carried| carried.error));
                judged.agreement = judged.agreement.take().or(Some(agreement).filter(|_| !tap.decode));
                report
            }),
            Site::Layer(_, Part::Experts) => routes::experts(floors, measured, &flips, tap),
            _ if !measured.floats.contains_key(&tap) => other_size(floors, tap),
            Site::Pixels => {
                let (report, rounding) = pixels::judge(floors, &measured.floats[&tap]);
                judged.pixel_rounding = rounding.map(|rounding| rounding.levels);
                carried = rounding.map(|rounding| Carried { error: rounding.error, is_bounded: false });
                Some(report)
            }
            _ => Some(float_tap(floors, &flips, tap, &measured.floats[&tap].relative, &mut carried)),
        };
        // Once the port is wrong, any row may have flipped. A tap that has no other row then says nothing.
        let is_blind = |report: &TapReport| {
            report.is_all_set_aside() && judged.taps.iter().any(|tap| tap.status == Status::Diverged)
        };
        let report = report
            .map(|report| if is_blind(&report) { TapReport { status: Status::Unclear, ..report } } else { report });
        judged.taps.extend(report.map(|report| name_non_finite(floors, report)));
    }
    judged.taps.extend(excerpts::judge(floors, measured));
    judged.taps.sort_by_key(|report| report.tap);
    judged
}

fn float_tap(floors: Floors, flips: &Flips, tap: Tap, errors: &[f32], carried: &mut Option<Carried>) -> TapReport {
    let (layout, floor) = (floors.pair.layout(), floors.float_tap(tap));
    let Some(incoming) = *carried else { return routes::float_tap(floors, flips, tap, errors, floor) };
    let floor = floor.carrying(scaled(incoming.error, CARRIED_GAIN));
    let mut report = routes::float_tap(floors, flips, tap, errors, floor);
    let of_kind = |wanted: RowKind| {
        (0..errors.len()).map(move |row| if layout.kind(tap, row) == wanted { errors[row] } else { f32::NAN })
    };
    let image = spread(of_kind(RowKind::Image));
    if report.status == Status::Diverged && !incoming.is_bounded && image.median < GROSS {
        let before_pictures: Vec<f32> = of_kind(RowKind::Text).collect();
        if routes::float_tap(floors, flips, tap, &before_pictures, floor).status != Status::Diverged {
            report.status = Status::Unclear;
        }
    }
    if matches!(tap.site, Site::Pooled | Site::Embed) && !tap.decode && image.median > incoming.error.median / 100.0 {
        let error = if image.median > incoming.error.median { image } else { incoming.error };
        *carried = Some(Carried { error, is_bounded: true });
    }
    report
}

/// A picture tap that both sides have, in different sizes.
fn other_size(floors: Floors, tap: Tap) -> Option<TapReport> {
    let (reference, ours) = (floors.pair.reference.views.get(&tap)?, floors.pair.ours.views.get(&tap)?);
    let sizes = match ours.width == reference.width && tap.site != Site::Pixels {
        true => format!("{}, and the reference {}", words::count(ours.rows.len(), "row"), reference.rows.len()),
        false => format!("{} values, and the reference {}", ours.tensor.len(), reference.tensor.len()),
    };
    let detail = format!("The port has {sizes}: it resizes or slices the picture differently.");
    let report = TapReport::new(tap, Status::Diverged, Vec::new()).found(Status::Diverged, detail);
    (!tap.site.is_per_token()).then_some(TapReport { onset: Some((0, Pattern::ImageRows)), ..report })
}

fn name_non_finite(floors: Floors, report: TapReport) -> TapReport {
    let Some(row) = report.first_non_finite() else { return report };
    let marks: Vec<f32> = report.errors.iter().map(|error| f32::from(error.is_infinite())).collect();
    let (word, rows) = (words::row_word(report.tap), marks.iter().sum::<f32>() as usize);
    let detail =
        format!("The port has NaN or Inf in {} of {}, first in {word} {row}.", words::count(rows, word), report.tap);
    TapReport {
        onset: floors.pair.layout().classify(report.tap, &marks, 0.1),
        ..report.found(Status::Diverged, detail)
    }
}
