//! From each tap's status to one verdict: the earliest step that the later taps bear out.

mod advice;
mod origin;
mod pass;

use std::collections::BTreeSet;

use anyhow::Result;
use layerbisect_dump::{Precision, Site, Tap};

use crate::align::Aligned;
use crate::capture_mistakes::{self, Dumps, Mistake};
use crate::floors::Floors;
use crate::judge::{self, Judged};
use crate::measure::Measured;
use crate::{ByExpert, Options, Pair, PrecisionSource, Report, Status, TapReport, Verdict, words};

/// Compares every tap that both dumps have. Fails if the reference holds NaN or Inf.
pub fn compare(pair: &Pair, options: &Options) -> Result<Report> {
    let measured = Measured::take(&pair.reference, &pair.ours)?;
    let healthy = pair.healthy.as_ref().map(|healthy| Measured::take_healthy(&pair.reference, healthy)).transpose()?;
    let floors = Floors::new(pair, &measured, healthy.as_ref(), precision(pair, options));

    let Judged { mut taps, agreement, pixel_rounding } = judge::judge(floors, &measured);
    let mistakes = set_aside_mistakes(pair, &measured, &mut taps);
    let mut report = Report {
        verdict: Verdict::Inconclusive,
        stage: None,
        tap: None,
        layer: None,
        first_row: None,
        pattern: None,
        precision: floors.precision,
        precision_source: floors.source,
        blind_below: None,
        argmax: agreement,
        parting: measured.parting,
        unchecked: unchecked(pair, &taps),
        experts: None,
        capture: mistakes.iter().map(|mistake| mistake.what.clone()).reduce(|all, what| format!("{all} {what}")),
        taps,
        ignored: pair.sides().flat_map(|side| side.dump.ignored()).collect(),
        notices: Vec::new(),
        next: String::new(),
        advice: Vec::new(),
        explanation: None,
        details: Default::default(),
        gate: None,
        subject: pair.subject(),
        ids: pair.reference.ids(Site::Ids.into()).map(|ids| ids.values).unwrap_or_default(),
        tokens: pair.tokens(),
        layout: pair.layout().clone(),
    };
    decide(&mut report, floors, &measured);
    report.experts = by_expert(&report, pair);
    let context = advice::Context { options, floors, measured: &measured, mistakes: &mistakes, pixel_rounding };
    advice::advise(&mut report, &context);
    Ok(report)
}

fn precision(pair: &Pair, options: &Options) -> (Precision, PrecisionSource) {
    let stated = |side: &Aligned| side.manifest().and_then(|manifest| manifest.precision);
    let (precision, source) = match (options.precision, stated(&pair.ours)) {
        (Some(precision), _) => return (precision, PrecisionSource::Flag),
        (None, Some(precision)) => (precision, PrecisionSource::Manifest),
        (None, None) => (Precision::Bf16, PrecisionSource::Assumed),
    };
    // A reference that itself ran at a lower precision differs from any port by that much.
    match stated(&pair.reference) {
        Some(coarser) if coarser > precision => (coarser, PrecisionSource::Manifest),
        _ => (precision, source),
    }
}

fn set_aside_mistakes(pair: &Pair, measured: &Measured, taps: &mut Vec<TapReport>) -> Vec<Mistake> {
    let mut mistakes = pair.storage_mistakes.clone();
    let unread = pair.ours.unread.iter();
    let unread: Vec<_> = unread.map(|&tap| TapReport::new(tap, Status::Mistapped, Vec::new())).collect();
    let dumps = Dumps { reference: &pair.reference, ours: &pair.ours, layout: pair.layout() };
    // All ranks are captured alike, so what only some have wrong was not taken wrongly.
    let has_odd_ranks = |tap: &Tap| taps.iter().any(|report| report.tap == *tap && !report.ranks.is_empty());
    let misplaced = capture_mistakes::in_placement(dumps, measured, taps);
    mistakes.extend(misplaced.into_iter().filter(|mistake| !mistake.taps.iter().any(has_odd_ranks)));
    for report in taps.iter_mut().filter(|report| report.first_non_finite().is_none()) {
        if mistakes.iter().any(|mistake| mistake.taps.contains(&report.tap)) {
            (report.status, report.detail) = (Status::Mistapped, None);
        }
    }
    taps.extend(unread);
    taps.sort_by_key(|report| report.tap);
    mistakes
}

fn unchecked(pair: &Pair, taps: &[TapReport]) -> Vec<Tap> {
    let dumps = [&pair.reference.dump, &pair.ours.dump];
    let all = dumps.into_iter().flat_map(|dump| dump.taps().chain(dump.excerpts().map(|(tap, _)| tap)));
    let all: BTreeSet<Tap> = all.collect();
    all.into_iter().filter(|tap| taps.binary_search_by_key(tap, |report| report.tap).is_err()).collect()
}

fn decide(report: &mut Report, floors: Floors, measured: &Measured) {
    let taps = &report.taps;
    let first = |status| taps.iter().position(|tap| tap.status == status);
    let non_finite = taps.iter().position(|tap| tap.first_non_finite().is_some());
    // After a tap that was taken wrongly, a failure can't be placed, and may be the same mistake again.
    let is_placeable = |&failed: &usize| first(Status::Mistapped).is_none_or(|mistapped| failed < mistapped);
    // Positions are made from no other tap.
    let positions = taps.iter().position(|tap| tap.tap == Site::Positions.into() && tap.status == Status::Diverged);
    let Some(failed) = first(Status::Diverged).filter(is_placeable).or(positions).or(non_finite) else {
        return pass::conclude(report);
    };
    let origin = origin::of(report, floors, measured, failed);
    let onset = judge::onset(&origin, &report.layout);
    let failed = report.taps[failed].tap;
    for tap in report.taps.iter_mut().filter(|tap| tap.tap == origin.tap && tap.tap != failed) {
        let (median, floor) = (words::relative_error(tap.median), words::relative_error(origin.floor));
        tap.status = Status::Diverged;
        tap.detail = Some(format!(
            "The error starts here ({median} in the median row, against a floor of {floor}) and is beyond doubt at {failed}."
        ));
    }
    report.diverge_at(origin.tap, onset);
}

/// The first wrong tap's rows by expert. Those that rounding may have rerouted say nothing about any.
fn by_expert(report: &Report, pair: &Pair) -> Option<ByExpert> {
    let first = report.tap_report(report.tap?)?;
    let (floor, errors) = (first.noise?, first.telling_errors());
    let is_wrong = |row: usize| f64::from(errors[row]) > judge::wrong_row(floor.of(report.layout.kind(first.tap, row)));
    pair.by_expert(first.tap, errors, is_wrong)
}
