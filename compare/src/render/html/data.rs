//! What the page's scripts draw from. Its columns are the prompt's rows, and then the decode steps.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use layerbisect_dump::{Site, Tap};
use serde_json::{Value, json};

use super::thumbnails;
use crate::report::Positions;
use crate::{Choice, Report, RowKind, Status, TapReport, Verdict};

/// The heat map's cells on one page, a byte each. Beyond it, a cell is the worst of some neighbouring rows.
const CELLS: usize = 1_100_000;
/// The errors that a cell tells apart, as powers of ten. Its 253 levels are 10% apart.
const SCALE: (f32, f32) = (-8.5, 2.0);
const NOT_COMPARED: u8 = 0;
const NOT_FINITE: u8 = 255;
const TOKEN_CHARS: usize = 40;

#[derive(Clone, Copy)]
struct Columns {
    rows: usize,
    steps: usize,
}

/// The page's size is shared by `reports` in all.
pub(super) fn of(report: &Report, reports: usize) -> Value {
    let longest = |decode: bool| {
        let taps = report.taps.iter().filter(|tap| tap.tap.decode == decode && tap.tap.site.is_per_token());
        // The tokens that were fed are compared even where no step is.
        taps.filter(|tap| tap.tap != Site::Ids.tap(true)).map(|tap| tap.errors.len()).max().unwrap_or(0)
    };
    let columns = Columns { rows: report.layout.kinds.len().max(longest(false)), steps: longest(true) };
    let sites = lane_sites(report);
    let stride = (sites.len() * (columns.rows + columns.steps)).div_ceil(CELLS / reports).max(1);
    let choices = report.argmax.as_ref().map_or(&[][..], |argmax| &argmax.choices);
    let spans = report.subject.spans.iter().filter(|span| span.prompt_rows().end <= columns.rows);
    json!({
        "rows": columns.rows,
        "steps": columns.steps,
        "kinds": report.layout.kinds.iter().map(|&kind| char::from(b'0' + kind as u8)).collect::<String>(),
        "ids": report.ids,
        "decodeIds": report.subject.decode_ids,
        "tokens": tokens(report, choices),
        "firstTap": report.tap.map(|tap| Tap::from(tap.site)),
        "firstColumn": report.tap.zip(report.first_row).and_then(|(tap, row)| columns.of(tap, row)),
        "scale": SCALE,
        "stride": stride,
        "lanes": sites.into_iter().map(|site| lane(report, site, columns, stride)).collect::<Vec<_>>(),
        "argmax": report.argmax.as_ref().map(|argmax| json!({
            "start": choices.first().map(|choice| choice.row),
            "choices": choices.iter().map(|one| choice(one, report.subject.is_far(one))).collect::<Vec<_>>(),
            "nearTie": argmax.near_tie,
            "floor": argmax.floor,
        })),
        "positions": report.subject.positions.each_ref().map(|side| planes(side, columns)),
        "spans": spans.collect::<Vec<_>>(),
        "pictures": thumbnails::of(&report.subject.pictures, reports),
    })
}

impl Columns {
    fn of(self, tap: Tap, row: usize) -> Option<usize> {
        tap.site.is_per_token().then_some(if tap.decode { self.rows + row } else { row })
    }
}

/// The float taps whose rows are rows of the prompt.
fn lane_sites(report: &Report) -> BTreeSet<Site> {
    let image_rows = report.layout.kinds.iter().filter(|&&kind| kind == RowKind::Image).count();
    let is_drawn = |tap: &&TapReport| match tap.tap.site {
        Site::Pooled | Site::Deepstack(_) => tap.errors.len() == image_rows,
        site => site.is_per_token() && !site.is_integer(),
    };
    report.taps.iter().filter(|tap| tap.rows > 0).filter(is_drawn).map(|tap| tap.tap.site).collect()
}

fn lane(report: &Report, site: Site, columns: Columns, stride: usize) -> Value {
    let taps = [false, true].map(|decode| report.tap_report(site.tap(decode)));
    let mut levels = vec![NOT_COMPARED; columns.rows + columns.steps];
    for tap in taps.into_iter().flatten() {
        let mut image_rows = (0..report.layout.kinds.len()).filter(|&row| report.layout.kinds[row] == RowKind::Image);
        for (row, &error) in tap.errors.iter().enumerate() {
            if let Some(column) = columns.of(tap.tap, row).or_else(|| image_rows.next()) {
                levels[column] = level(error);
            }
        }
    }
    let cells: Vec<u8> = levels.chunks(stride).filter_map(|levels| levels.iter().copied().max()).collect();
    let floors = |tap: &TapReport| {
        tap.noise
            .map(|floor| [RowKind::Text, RowKind::Image, RowKind::AfterImage].map(|kind| floor.of(kind).p90 as f32))
    };
    let halves = taps.map(|tap| tap.map(|tap| json!({"isWrong": is_wrong(report, tap), "floors": floors(tap)})));
    json!({"tap": Tap::from(site), "cells": BASE64_STANDARD.encode(cells), "prompt": halves[0], "decode": halves[1]})
}

/// A tenth of a healthy tap's rows are above its floor, so only a wrong tap shows them as errors. This goes by the
/// verdict, which `probe --explain` may have overruled.
fn is_wrong(report: &Report, tap: &TapReport) -> bool {
    let is_failure = matches!(report.verdict, Verdict::Diverged | Verdict::Inconclusive);
    let first_float =
        report.tap.and_then(|first| report.tap_report(first)).filter(|first| !first.tap.site.is_integer());
    is_failure && (tap.status > Status::Noise || first_float.is_some_and(|first| tap.tap >= first.tap))
}

fn level(error: f32) -> u8 {
    match error {
        _ if error.is_nan() => NOT_COMPARED,
        f32::INFINITY => NOT_FINITE,
        _ => (1.0 + 253.0 * ((error.log10() - SCALE.0) / (SCALE.1 - SCALE.0)).clamp(0.0, 1.0)).round() as u8,
    }
}

/// The reference's token and margin; for a flip also the port's token, its regret, and 1 if that is only a bound.
fn choice(choice: &Choice, is_far: bool) -> Value {
    let short = |logit: Option<f64>| logit.and_then(|logit| format!("{logit:.2e}").parse::<f64>().ok());
    match choice.agrees() {
        true => json!([choice.reference, short(choice.margin)]),
        false => json!([choice.reference, short(choice.margin), choice.ours, short(choice.regret), u8::from(is_far)]),
    }
}

fn tokens(report: &Report, choices: &[Choice]) -> BTreeMap<i64, String> {
    let chosen = choices.iter().flat_map(|choice| [choice.reference, choice.ours]);
    let ids = report.ids.iter().chain(&report.subject.decode_ids).copied().chain(chosen);
    ids.filter_map(|id| Some((id, report.tokens.get(&id)?.chars().take(TOKEN_CHARS).collect()))).collect()
}

/// One side's t, h and w by column, with null where it has none.
fn planes(side: &Positions, columns: Columns) -> Option<[Vec<Option<i64>>; 3]> {
    let at = |plane: usize, column: usize| {
        let (positions, row) = column.checked_sub(columns.rows).map_or((&side[0], column), |step| (&side[1], step));
        let positions = positions.as_ref()?;
        positions.values.get([plane, row.checked_sub(positions.present.start)?]).copied()
    };
    let plane = |plane| (0..columns.rows + columns.steps).map(|column| at(plane, column)).collect();
    side.iter().any(Option::is_some).then(|| [0, 1, 2].map(plane))
}
