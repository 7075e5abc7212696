//! Whether a float tap's row errors are larger than its floor allows.
//!
//! A healthy port's errors are another draw from the distribution that the floor summarises. So the two are
//! compared rank by rank: the typical row with the floor's median, the worst sixth with its 90th percentile, and the
//! worst few rows with its maximum. The fewer rows a statistic rests on, the more room it gets.

use layerbisect_dump::{Part, Site, Spread, Tap};

use super::repeats::Repeats;
use crate::floors::Floors;
use crate::measure::Measure;
use crate::metrics::quantile;
use crate::words::{self, count, row_word};
use crate::{FloorSource, Pattern, RowKind, RowLayout, Status, TapFloor, TapReport, spread};

/// Errors up to this are f32 rounding.
pub(crate) const F32_ROUNDING: f64 = 1e-4;

/// The most that the worst row of one healthy run is expected to exceed another's by.
const HEAVIEST_TAIL: f64 = 4.0;

/// This few rows among that many are judged more leniently.
const LONE_ROWS: usize = 2;
const MANY_ROWS: usize = 32;

/// One statistic of the port's errors, beside what a port exactly as noisy as the floor would show.
#[derive(Debug, Clone, Copy)]
struct Test {
    seen: f64,
    expected: f64,
    limit: f64,
    /// At least this many rows have an error of `seen`.
    rows: usize,
}

pub(super) fn judge(floors: Floors, tap: Tap, errors: &[f32], floor: TapFloor) -> TapReport {
    let layout = floors.pair.layout();
    let mut report = TapReport::new(tap, Status::Match, errors.to_vec());
    let present = || (0..errors.len()).filter(|&row| errors[row].is_finite());
    report.floor = spread(present().map(|row| floor.of(layout.kind(tap, row)).median as f32)).median;
    report.noise = Some(floor);

    // Text rows share one floor unless a picture carries error into some of them.
    let group = |row: usize| match layout.kind(tap, row) {
        RowKind::AfterImage if floor.after_image == floor.text => RowKind::Text,
        kind => kind,
    };
    let groups = [RowKind::Text, RowKind::Image, RowKind::AfterImage].map(|kind| {
        let mut rows: Vec<usize> = present().filter(|&row| group(row) == kind).collect();
        rows.sort_unstable_by(|&a, &b| errors[a].total_cmp(&errors[b]));
        (kind, rows.iter().map(|&row| errors[row]).collect::<Vec<_>>(), rows)
    });
    let repeats = Repeats::new(floors.pair, tap, floors.precision);
    let is_long = report.rows >= MANY_ROWS;
    // What a layer adds to its worst rows says little, and the whole rows' errors have it too.
    let spares_lone_rows = floors.measure == Measure::Added
        || is_long && report.floor > F32_ROUNDING && is_faint_in_stream(floors, tap, errors);
    let tests: Vec<_> = groups
        .iter()
        .flat_map(|group| {
            // A steep token may be among the few text rows beside a picture.
            let is_long = if group.0 == RowKind::Image { group.1.len() >= MANY_ROWS } else { is_long };
            tests(&group.1, floor.of(group.0), is_long, |worst| repeats.distinct(&group.2[group.2.len() - worst..]))
                .into_iter()
                .map(move |test| (test, group))
        })
        .filter(|(test, _)| test.rows > LONE_ROWS || !spares_lone_rows)
        .collect();
    report.excess = tests.iter().map(|(test, _)| test.seen / test.expected).fold(0.0, f64::max);
    let room = |(test, _): &(Test, _)| (test.limit.powi(2) - test.seen.powi(2)).max(0.0).sqrt();
    report.blind_below = tests.iter().map(room).reduce(f64::min);
    match tests.iter().filter(|(test, _)| test.seen > test.limit).max_by_key(|(test, _)| test.rows) {
        Some(&(failed, (kind, sorted, _))) => {
            let noun = match kind {
                _ if sorted.len() == present().count() => row_word(tap),
                RowKind::Text => "text row",
                RowKind::Image => "image row",
                RowKind::AfterImage => "later text row",
            };
            let by = match floor.source {
                FloorSource::HealthyDump => "the healthy dump".to_owned(),
                _ => format!("{} rounding", floors.precision_at(tap)),
            };
            report.found(Status::Diverged, describe(failed, sorted, floor.of(*kind), noun, &by))
        }
        None if report.max > F32_ROUNDING => TapReport { status: Status::Noise, ..report },
        None => report,
    }
}

/// A block's output can be small in one row, and amplifies what that row brings. So its worst rows count only by what
/// they do to the layer's `out`, which the reference's shows whether or not the port has dumped its own.
fn is_faint_in_stream(floors: Floors, tap: Tap, errors: &[f32]) -> bool {
    let Site::Layer(layer, Part::Attn | Part::Mlp) = tap.site else { return false };
    let (out, views) = (Site::Layer(layer, Part::Out).tap(tap.decode), &floors.pair.reference.views);
    let Some((block, stream)) = views.get(&tap).zip(views.get(&out)) else { return false };
    let mut worst: Vec<usize> = (0..errors.len()).filter(|&row| errors[row].is_finite()).collect();
    worst.sort_by(|&a, &b| errors[b].total_cmp(&errors[a]));
    worst.into_iter().take(LONE_ROWS).all(|row| {
        let floor = floors.float_tap(out).of(floors.pair.layout().kind(out, row));
        let limit = headroom(floor.median) * HEAVIEST_TAIL * floor.max;
        block.rows.contains(&row)
            && stream.rows.contains(&row)
            && f64::from(errors[row]) * block.norm(row) <= limit * stream.norm(row)
    })
}

/// Whether a tap that passed is far enough above its floor to be where a later failure began.
pub(crate) fn is_suspect(report: &TapReport) -> bool {
    report.noise.is_some() && report.excess > 1.0 + 0.25 * (headroom(report.floor) - 1.0)
}

/// The error above which a row of a wrong tap is counted among its wrong rows.
pub(crate) fn wrong_row(floor: Spread) -> f64 {
    headroom(floor.median) * floor.p90
}

/// The first wrong row of a tap and the pattern of all of them.
pub(crate) fn onset(report: &TapReport, layout: &RowLayout) -> Option<(usize, Pattern)> {
    let by_floor = || {
        let floor = report.noise?;
        let healthy = || (0..report.errors.len()).map(|row| floor.of(layout.kind(report.tap, row)).p90 as f32);
        let against = |times: f32| {
            let noise: Vec<f32> = healthy().map(|level| times * level).collect();
            layout.classify_against(report.tap, &report.errors, &noise)
        };
        // Beside a large error, a row that is only a little above the floor is not where the trouble starts.
        let in_floors = spread(report.errors.iter().zip(healthy()).map(|(error, level)| error / level));
        against((0.01 * in_floors.p90 as f32).clamp(1.3, 10.0)).or_else(|| against(0.5))
    };
    report.onset.or_else(by_floor)
}

/// How many times noisier than the floor a healthy engine may be. Engines differ by more in where they round to 16
/// bits than in how they quantise, and a large floor leaves less room below an error of 100%.
pub(super) fn headroom(median: f64) -> f64 {
    const SMALL: (f64, f64) = (0.01, 2.5);
    const LARGE: (f64, f64) = (0.1, 1.6);
    let along = ((median / SMALL.0).ln() / (LARGE.0 / SMALL.0).ln()).clamp(0.0, 1.0);
    SMALL.1 + along * (LARGE.1 - SMALL.1)
}

/// `sorted` is one group of a tap's rows, which may be long as a whole.
/// `distinct` says how many of the worst so many rows are no repeat of another.
fn tests(sorted: &[f32], floor: Spread, is_long: bool, distinct: impl Fn(usize) -> usize) -> Vec<Test> {
    let n = sorted.len();
    // The heavier the floor's tail, the further the worst row of another run can exceed this run's.
    let own_tail = (floor.max / floor.median).clamp(1.2, HEAVIEST_TAIL);
    let test = |seen: f64, level: f64, rows: usize, sample: usize| {
        let sample = (sample * distinct(rows) / rows).max(1);
        // A trained layer that gives some tokens huge activations is very steep for a token on the verge of them.
        // Whether rounding pushes it is luck, so the floor's one run may show nothing of a long prompt's worst rows.
        let tail = if sample <= LONE_ROWS && is_long { HEAVIEST_TAIL } else { own_tail };
        let expected = level * (floor.max * tail / level).powf((sample as f64).powf(-0.75));
        Test { seen, expected, limit: (headroom(floor.median) * expected).max(F32_ROUNDING), rows }
    };
    // Each share lies a little inside the floor's own, for errors that fall into two clusters at just that rank.
    let shares = [(0.45, floor.median, n), (0.85, floor.p90, n.div_ceil(6))];
    let by_share = shares.into_iter().filter(|_| n > 0).map(|(share, level, sample)| {
        test(quantile(sorted, share), level, (((1.0 - share) * n as f64) as usize).max(1), sample)
    });
    let worst = [1, 2, 4, 8, 16].into_iter().filter(|&rows| rows <= n);
    by_share.chain(worst.map(|rows| test(sorted[n - rows].into(), floor.max, rows, rows))).collect()
}

/// `sorted` are the errors of the rows that were tested, `noun` names one of them, and `by` is what set the floor.
fn describe(failed: Test, sorted: &[f32], floor: Spread, noun: &str, by: &str) -> String {
    let wrong = sorted.iter().filter(|&&error| f64::from(error) > failed.limit).count();
    let [median, max, floor, limit] =
        [quantile(sorted, 0.5), quantile(sorted, 1.0), floor.median, failed.limit].map(words::relative_error);
    match sorted.len() {
        1 => format!("The one {noun} is off by {max}, where {by} gives {floor}."),
        rows if 2 * wrong > rows => format!("The median {noun} is off by {median}, where {by} gives {floor}."),
        rows => format!(
            "In {wrong} of {} the error is above the {limit} that {by} allows, and it reaches {max}.",
            count(rows, noun)
        ),
    }
}
