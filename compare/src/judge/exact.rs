//! Ids and positions, which are either equal or wrong.

use std::collections::BTreeMap;

use layerbisect_dump::{Site, Tap};

use crate::words::{count, row_word, token};
use crate::{Pair, Pattern, Status, TapReport};

/// Runs of equal tokens shown before and after the first difference.
const CONTEXT: usize = 5;

pub(super) fn ids(pair: &Pair) -> Option<TapReport> {
    let tap = Site::Ids.into();
    let (reference, ours) = (pair.reference.ids(tap)?.values, pair.ours.ids(tap)?.values);
    let differs = |row: usize| reference.get(row) != ours.get(row);
    let report = TapReport::new(tap, Status::Match, (0..reference.len()).map(|row| differs(row).into()).collect());
    let Some(first) = (0..reference.len().max(ours.len())).find(|&row| differs(row)) else { return Some(report) };
    let tokens = pair.tokens();
    let lengths = match ours.len() == reference.len() {
        true => format!("Both have {}", count(ours.len(), "id")),
        false => format!("The port has {} and the reference {}", count(ours.len(), "id"), reference.len()),
    };
    let runs_before: Vec<_> = reference[..first].chunk_by(i64::eq).collect();
    let before =
        as_text(runs_before[runs_before.len().saturating_sub(CONTEXT)..].iter().copied(), &tokens, "(the start)");
    let [expected, found] =
        [&reference, &ours].map(|ids| as_text(ids[first..].chunk_by(i64::eq).take(CONTEXT), &tokens, "(the end)"));
    let detail = format!(
        "{lengths}; they first differ at row {first}.\nafter:     {before}\nreference: {expected}\nport:      {found}"
    );
    let onset = match ours.len() == reference.len() {
        true => pair.layout().classify(tap, &report.errors, 0.1),
        false => Some((first, Pattern::FromRow)),
    };
    Some(TapReport { onset, ..report.found(Status::Diverged, detail) })
}

/// Runs of one token, each written once.
fn as_text<'a>(runs: impl Iterator<Item = &'a [i64]>, tokens: &BTreeMap<i64, String>, if_none: &str) -> String {
    let words = runs.map(|run| match run.len() {
        1 => token(run[0], tokens),
        times => format!("{}x{times}", token(run[0], tokens)),
    });
    words.reduce(|line, word| format!("{line} {word}")).unwrap_or_else(|| if_none.to_owned())
}

pub(super) fn positions(pair: &Pair, tap: Tap, end: usize) -> Option<TapReport> {
    let (reference, ours) = (pair.reference.positions.get(&tap)?, pair.ours.positions.get(&tap)?);
    let rows = reference.present.start.max(ours.present.start)..reference.present.end.min(ours.present.end).min(end);
    let at = |row: usize| [reference, ours].map(|side| side.values.column(row - side.present.start).to_vec());
    let error = |row| if rows.contains(&row) { at(row)[0].ne(&at(row)[1]).into() } else { f32::NAN };
    let report = TapReport::new(tap, Status::Match, (0..reference.present.end).map(error).collect());
    let Some(first) = report.errors.iter().position(|&error| error > 0.0) else {
        return Some(report).filter(|_| !rows.is_empty());
    };
    let [expected, found] = at(first);
    let planes: Vec<_> =
        (0..3).filter(|&plane| expected[plane] != found[plane]).map(|plane| ["t", "h", "w"][plane]).collect();
    let (word, wrong) = (row_word(tap), report.errors.iter().filter(|&&error| error > 0.0).count());
    let detail = format!(
        "At {word} {first} the port has (t, h, w) = {found:?} and the reference {expected:?}: {} {} wrong. In all, {wrong} of {} differ.",
        planes.join(", "),
        if planes.len() == 1 { "plane is" } else { "planes are" },
        count(rows.len(), word)
    );
    let restarts =
        first > 1 && found == [0, 0, 0] && rows.clone().skip(first + 1).take(1).all(|row| at(row)[1] != found);
    let onset =
        if restarts { Some((first, Pattern::ChunkBoundary)) } else { pair.layout().classify(tap, &report.errors, 0.1) };
    Some(TapReport { onset, ..report.found(Status::Diverged, detail) })
}
