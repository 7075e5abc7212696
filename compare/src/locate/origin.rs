//! A small fault crosses the limit some layers after it began. This follows the raised error back to its start.

use layerbisect_dump::{Precision, Site, Spread};

use super::advice;
use crate::floors::Floors;
use crate::measure::Measured;
use crate::{Report, RowLayout, Status, TapReport, judge, spread};

/// A failure began at the tap before it only if that already had this share of its excess over the floor.
const CONTINUOUS: f64 = 0.25;
/// The head adds no error of its own to a fault, so wrong choices began earlier only if nearly all of theirs was there.
const EXPLAINS_CHOICES: f64 = 0.6;

/// The median of fewer rows than this is too unsteady to set against another.
const ENOUGH_ROWS: usize = 8;

/// The tap at which the failure of `report.taps[failed]` began.
pub(crate) fn of(report: &Report, floors: Floors, measured: &Measured, failed: usize) -> TapReport {
    at_f32(report, floors, measured, failed)
        .unwrap_or_else(|| follow_back(&report.taps, failed, &report.layout).clone())
}

/// A port that was only assumed to round to bf16, but whose first layer is exact, is placed by f32's floors.
fn at_f32(report: &Report, floors: Floors, measured: &Measured, failed: usize) -> Option<TapReport> {
    if !advice::looks_like_f32(report) || floors.healthy.is_some() {
        return None;
    }
    let mut strict = judge::judge(Floors { precision: Precision::F32, ..floors }, measured).taps;
    strict.retain(|tap| report.tap_report(tap.tap).is_some_and(|tap| tap.status != Status::Mistapped));
    let first = strict.iter().position(|tap| tap.status == Status::Diverged)?;
    Some(follow_back(&strict, first, &report.layout).clone()).filter(|origin| origin.tap <= report.taps[failed].tap)
}

fn follow_back<'a>(taps: &'a [TapReport], failed: usize, layout: &RowLayout) -> &'a TapReport {
    let (upstream, failed) = (&taps[..failed], &taps[failed]);
    let is_sudden = failed.first_non_finite().is_some() || !failed.unwritten.is_empty() || !failed.ranks.is_empty();
    if failed.noise.is_none() && failed.tap.site != Site::Argmax || is_sudden {
        return failed;
    }
    let (mut origin, rows) = (failed, SplitRows::of(failed, layout));
    for earlier in upstream.iter().rev().filter(|tap| tap.noise.is_some() && tap.tap.decode == failed.tap.decode) {
        let share = if origin.tap.site == Site::Argmax { EXPLAINS_CHOICES } else { CONTINUOUS };
        let is_raised = judge::is_suspect(earlier) && beyond_floor(earlier) > share * beyond_floor(origin)
            || rows.as_ref().is_some_and(|rows| rows.are_apart_in(earlier, layout));
        if earlier.status <= Status::Unclear && is_raised {
            origin = earlier;
        } else if !earlier.tap.site.is_branch() {
            break;
        }
    }
    origin
}

/// The error that is not rounding, in floors. Independent errors add in squares.
fn beyond_floor(tap: &TapReport) -> f64 {
    (tap.excess.powi(2) - 1.0).max(0.0).sqrt()
}

/// A failure that spares the first rows. They show how noisy this very port is, which is a finer rule than the floor.
struct SplitRows {
    spared: Vec<usize>,
    /// The worse half of the others.
    wrong: Vec<usize>,
}

impl SplitRows {
    fn of(failed: &TapReport, layout: &RowLayout) -> Option<Self> {
        let (first, _) = judge::onset(failed, layout).filter(|_| failed.noise.is_some())?;
        let errors = failed.telling_errors();
        let present = (0..errors.len()).filter(|&row| errors[row].is_finite());
        let (spared, mut wrong): (Vec<usize>, Vec<usize>) = present.partition(|&row| row < first);
        wrong.sort_by(|&a, &b| errors[b].total_cmp(&errors[a]));
        wrong.truncate(wrong.len() / 2);
        (failed.tap.site.is_per_token() && spared.len().min(wrong.len()) >= ENOUGH_ROWS)
            .then_some(Self { spared, wrong })
    }

    /// Whether the typical wrong row is already beyond nearly all rows of a port as noisy as the spared ones.
    fn are_apart_in(&self, earlier: &TapReport, layout: &RowLayout) -> bool {
        const CLEARLY: f64 = 1.25;
        let Some(floor) = earlier.noise.filter(|_| earlier.tap.site.is_per_token()) else { return false };
        let typical = |rows: &[usize], level: fn(Spread) -> f64| {
            let in_floors = |&row: &usize| {
                Some(earlier.telling_errors().get(row)? / level(floor.of(layout.kind(earlier.tap, row))) as f32)
            };
            spread(rows.iter().filter_map(in_floors)).median
        };
        typical(&self.wrong, |floor| floor.p90) > CLEARLY * typical(&self.spared, |floor| floor.median).max(1.0)
    }
}
