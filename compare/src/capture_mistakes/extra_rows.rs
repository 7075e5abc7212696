//! Rows beyond the prompt's that are not padding at its end: another run, or padding at its start.

use std::ops::Range;

use layerbisect_dump::{Dump, Site, Tap, Tensor};

use super::storage::PLAUSIBLE;
use super::{Mistake, explains};
use crate::align::{Aligned, Shapes};
use crate::metrics::View;
use crate::words::{count, tap_list};

/// Fewer rows say too little about whether they follow others.
const FEWEST_ROWS: usize = 4;
const SAMPLES: usize = 32;
/// One distance is clearly smaller than another below this share of it.
const CLEARLY: f64 = 0.7;
const UNRELATED: f64 = 0.9;
/// Bounds the searches for where a run or the prompt starts.
const MOST_RUNS: usize = 64;
const MOST_STARTS: usize = 1024;

/// A tap that has more rows than it should.
struct Longer {
    tap: Tap,
    /// Every stored row.
    view: View,
    rows: usize,
}

/// Either mistake moves the rows of every tap, so it covers all but the `misstored` ones.
pub(crate) fn in_extra_rows(ours: &Dump, misstored: &[Tap], reference: &Aligned, shapes: &Shapes) -> Option<Mistake> {
    let taps: Vec<Tap> = ours.taps().filter(|tap| !misstored.contains(tap)).collect();
    let ids = ours.tensor(Site::Ids).filter(|_| taps.contains(&Site::Ids.into())).map(Tensor::to_i64);
    let expected = reference.ids(Site::Ids.into()).map(|ids| ids.values);
    let both = ids.as_deref().zip(expected.as_deref());
    // Where the ids differ otherwise, they are the finding.
    let has_same_prompt = both.is_none_or(|(ids, expected)| ids.starts_with(expected));
    let rows = ids.as_ref().map_or(reference.rows, Vec::len);
    let longer = taps.iter().filter(|_| has_same_prompt).filter_map(|&tap| longer(tap, ours, rows, reference, shapes));
    let longer: Vec<Longer> = longer.collect();

    let mut rerun: Vec<Tap> = longer.iter().filter(|tap| tap.holds_another_run()).map(|tap| tap.tap).collect();
    if both.is_some_and(|(ids, expected)| start_over(ids, expected)) {
        rerun.insert(0, Site::Ids.into());
    }
    let padding = both.and_then(|(ids, expected)| leading_filler(ids, expected, reference));
    if let Some(padding) = padding.or_else(|| late_start(&longer, reference)) {
        let unless = if ids.is_some() { "" } else { " If the engine feeds them as tokens, dump ids to see which." };
        return Some(Mistake {
            taps,
            what: format!("Left padding: the prompt starts after {} of the port's dump.", count(padding, "row")),
            fix: format!("Leave those rows out of every tap, or run the request alone; then compare again.{unless}"),
        });
    }
    (!rerun.is_empty()).then(|| Mistake {
        taps,
        what: format!("More than one run: the rows past the end of {} are another run or request.", tap_list(rerun)),
        fix: "Empty the folder before each run, and dump one request without any warm-up; then compare again."
            .to_owned(),
    })
}

fn longer(tap: Tap, ours: &Dump, prompt_rows: usize, reference: &Aligned, shapes: &Shapes) -> Option<Longer> {
    let rows = match tap.site {
        Site::Ids | Site::Positions | Site::Pixels => return None,
        _ if tap.decode => ours.tensor(Site::Ids.tap(true))?.len(),
        site if site.is_per_token() => prompt_rows,
        _ => reference.views.get(&tap)?.rows.len(),
    };
    let tensor = ours.tensor(tap)?;
    let width = shapes.width(tap, tensor).filter(|&width| tensor.len().is_multiple_of(width))?;
    let view = View { tensor: tensor.clone(), width, rows: 0..tensor.len() / width };
    // A wider model's rows look like more rows, and are refused as such later.
    let is_wider = tensor.shape().is_some_and(|shape| shape.len() > 1 && shape.last() > Some(&width))
        || !tap.site.is_integer() && view.rows.len() > rows && starts_unrelated(tap, &view, rows, reference);
    (rows > 0 && view.rows.len() > rows && !is_wider).then_some(Longer { tap, view, rows })
}

/// Whether it has whole copies of the prompt's length, of which neither the first nor the last is the reference's.
fn starts_unrelated(tap: Tap, view: &View, rows: usize, reference: &Aligned) -> bool {
    let Some(expected) = reference.views.get(&tap).filter(|_| view.rows.len().is_multiple_of(rows)) else {
        return false;
    };
    [0, view.rows.len() - rows].iter().all(|&start| gap(expected, view, start) > UNRELATED)
}

impl Longer {
    /// Padding is one value, or one token's rows and so much alike. A run's rows differ from one another as the
    /// first run's do, and unless it is broken throughout, each is like the same row of the first run.
    fn holds_another_run(&self) -> bool {
        let (rows, stored) = (self.rows, self.view.rows.len());
        let repeats_from = |start: usize| {
            let length = rows.min(stored - start) - 1;
            length + 1 >= FEWEST_ROWS.min(rows)
                && self.between(0, start, length + 1) < CLEARLY * self.between(1, start, length)
        };
        // Each run may have padding of its own.
        let equal_runs = (2..=MOST_RUNS).filter(|&runs| stored.is_multiple_of(runs)).map(|runs| stored / runs);
        stored.is_multiple_of(rows) && rows >= FEWEST_ROWS && self.varies_like(stored - rows, 0)
            || equal_runs.filter(|&start| start > rows).chain([rows]).any(repeats_from)
    }

    /// Whether neighbours differ about as much in the run of rows from `start` as in that from `other`.
    fn varies_like(&self, start: usize, other: usize) -> bool {
        let variety = |start: usize| self.between(start, start + 1, self.rows - 1);
        variety(start) > CLEARLY * variety(other)
    }

    fn between(&self, first: usize, second: usize, length: usize) -> f64 {
        sampled(0..length, |row| difference(&self.view, first + row, &self.view, second + row))
    }
}

/// Whether `ids` are one prompt several times, or the right prompt and then another that opens as it does.
fn start_over(ids: &[i64], expected: &[i64]) -> bool {
    let is_repeated = |ids: &[i64]| {
        let mut lengths = (2..=MOST_RUNS).filter(|&runs| ids.len().is_multiple_of(runs)).map(|runs| ids.len() / runs);
        lengths.any(|length| ids[length..] == ids[..ids.len() - length])
    };
    let goes_on = ids.strip_prefix(expected).is_some_and(|rest| {
        2 * rest.len() > expected.len() && rest.first() == expected.first() && rest.iter().any(|id| *id != rest[0])
    });
    goes_on || ids.len() > expected.len() && is_repeated(ids) && !is_repeated(expected)
}

/// One more token, or more whitespace, is a template bug.
fn leading_filler(ids: &[i64], expected: &[i64], reference: &Aligned) -> Option<usize> {
    let filler = *ids.first().filter(|&&id| !reference.is_whitespace(id))?;
    let run = |ids: &[i64]| ids.iter().take_while(|&&id| id == filler).count();
    let padding = run(ids).checked_sub(run(expected)).filter(|&padding| padding > 1)?;
    (ids[padding..].starts_with(expected) && !ids.starts_with(expected)).then_some(padding)
}

/// The row of the first longer tap at which the reference's rows begin, if that is not row 0.
fn late_start(longer: &[Longer], reference: &Aligned) -> Option<usize> {
    let prompt = longer.iter().filter(|longer| longer.tap.site.is_per_token() && !longer.tap.decode);
    let (longer, expected) = prompt.filter_map(|longer| Some((longer, reference.views.get(&longer.tap)?))).next()?;
    let as_given = Some(gap(expected, &longer.view, 0)).filter(|&gap| gap >= PLAUSIBLE)?;
    let extra = longer.view.rows.len() - longer.rows;
    let starts = (1..extra.min(MOST_STARTS)).chain([extra]).map(|start| (start, gap(expected, &longer.view, start)));
    let (start, error) = starts.min_by(|a, b| a.1.total_cmp(&b.1))?;
    // Whole copies whose rows vary are earlier runs.
    let is_later_run = start.is_multiple_of(longer.rows) && longer.varies_like(0, start);
    (explains(error, as_given) && !is_later_run).then_some(start)
}

/// How far the rows of `view` from `start` on are from the reference's.
fn gap(expected: &View, view: &View, start: usize) -> f64 {
    let rows = expected.rows.start..expected.rows.end.min(view.rows.end - start);
    sampled(rows, |row| difference(expected, row, view, start + row))
}

/// The distance of two rows over the longer one's length; for ids, whether they differ. NaN is unlike anything but NaN.
fn difference(a: &View, a_row: usize, b: &View, b_row: usize) -> f64 {
    let (x, y) = (a.piece(a_row, 0), b.piece(b_row, 0));
    let length = |values: &mut dyn Iterator<Item = f32>| values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt();
    let [apart, first, second] = [
        length(&mut x.iter().zip(&y).map(|(x, y)| x - y)),
        length(&mut x.iter().copied()),
        length(&mut y.iter().copied()),
    ];
    match apart {
        0.0 => 0.0,
        _ if !apart.is_finite() => f64::from(first.is_finite() || second.is_finite()),
        _ if a.width == 1 => 1.0,
        _ => apart / first.max(second),
    }
}

/// The mean over some evenly spaced rows, which is NaN if there are none.
fn sampled(rows: Range<usize>, value: impl Fn(usize) -> f64) -> f64 {
    let rows = rows.clone().step_by(rows.len().div_ceil(SAMPLES).max(1));
    rows.clone().map(value).sum::<f64>() / rows.len() as f64
}
