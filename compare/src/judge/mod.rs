//! Gives each shared tap a status, on its own evidence.

mod argmax;
mod carried;
mod exact;
mod excerpts;
mod fed_tokens;
mod flips;
mod floats;
mod pixels;
mod ranks;
mod repeats;
mod routes;
mod rows;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use layerbisect_dump::{Part, Site, Tap};

use crate::floors::Floors;
use crate::measure::Measured;
use crate::{Agreement, Pattern, Status, TapReport, words};
use carried::Carried;
use flips::Flips;
pub(crate) use rows::{F32_ROUNDING, is_suspect, onset, wrong_row};

#[derive(Debug)]
pub(crate) struct Judged {
    /// In the order that data flows.
    pub taps: Vec<TapReport>,
    pub agreement: Option<Agreement>,
    /// By how many grey levels `pixels` differ, where that is decoder or resize rounding.
    pub pixel_rounding: Option<f64>,
}

pub(crate) fn judge(floors: Floors, measured: &Measured) -> Judged {
    let pair = floors.pair;
    let mut judged = Judged { taps: Vec::new(), agreement: None, pixel_rounding: None };
    let (flips, mut carried) = (Flips::new(floors, measured), Carried::default());
    // The top-k files stand in for `logits`.
    let taps: BTreeSet<Tap> =
        pair.ours.dump.taps().chain([false, true].map(|decode| Site::Logits.tap(decode))).collect();
    for tap in taps {
        let report = match tap.site {
            _ if measured.non_finite.contains_key(&tap) => {
                Some(TapReport::new(tap, Status::Diverged, measured.non_finite[&tap].relative.clone()))
            }
            Site::Ids if tap.decode => {
                carried.judge_choices(floors, |error| fed_tokens::judge(floors, measured, error))
            }
            Site::Ids => exact::ids(pair),
            Site::Positions => exact::positions(pair, tap, measured.comparable_rows(tap)),
            Site::Argmax => carried.judge_choices(floors, |error| {
                let (report, agreement) =
                    argmax::judge(floors, measured, &flips, tap, measured.choices.get(&tap)?, error);
                judged.agreement = judged.agreement.take().or(Some(agreement).filter(|_| !tap.decode));
                Some(report)
            }),
            Site::Layer(_, Part::Experts) => routes::experts(floors, measured, &flips, tap),
            Site::Pixels if measured.floats.contains_key(&tap) => {
                let (report, rounding) = pixels::judge(floors, &measured.floats[&tap]);
                judged.pixel_rounding = rounding.map(|rounding| rounding.levels);
                carried = rounding.map(|rounding| Carried::from_pixels(rounding.error)).unwrap_or_default();
                Some(report)
            }
            _ => floats::judge(floors, measured, &flips, &mut carried, &judged.taps, tap)
                .or_else(|| other_size(floors, tap)),
        };
        // Once the port is wrong, any row may have flipped. A tap that has no other row then says nothing.
        let is_blind = |report: &TapReport| {
            report.is_all_set_aside() && judged.taps.iter().any(|tap| tap.status == Status::Diverged)
        };
        let report = report
            .map(|report| if is_blind(&report) { TapReport { status: Status::Unclear, ..report } } else { report });
        judged.taps.extend(report.map(|report| name_non_finite(floors, ranks::with_copies(floors, report))));
    }
    judged.taps.extend(excerpts::judge(floors, measured));
    // A print-out of `logits` may stand beside the top-k files.
    judged.taps.sort_by_key(|report| (report.tap, Reverse(report.status)));
    judged.taps.dedup_by_key(|report| report.tap);
    judged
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
