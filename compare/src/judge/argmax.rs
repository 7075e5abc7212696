//! Whether argmax flips are rounding. Their number can't say: a healthy 4-bit run flips more rows than many bugs.
//!
//! Rounding moves each logit a little, so a healthy port chooses much as the reference would when sampling at a
//! low temperature. That temperature is fitted to the floor. The port fails if it gives up more logit than such
//! sampling would, in one row or over all of them.

use std::collections::BTreeMap;
use std::convert::identity;

use layerbisect_dump::{ArgmaxFloor, Precision, Site, Spread, Tap};

use super::flips::{FEW_ROWS, Flips, Row};
use super::routes::first_row;
use super::rows::{F32_ROUNDING, headroom};
use crate::floors::Floors;
use crate::measure::{Candidates, Measured, NextTokens};
use crate::words::{count, row_word, share};
use crate::{Agreement, Pattern, RowKind, Status, TapReport, spread};

/// A row's regret is beyond rounding at this many temperatures, plus the logarithm of the number of rows.
const ROW_TEMPERATURES: f64 = 7.0;
/// The summed regret is beyond rounding at this many standard deviations.
const TOTAL_DEVIATIONS: f64 = 4.0;
/// Sampling flips a row with a margin of this many temperatures once in twenty times.
const NEAR_TIE_TEMPERATURES: f64 = 3.0;
const STRETCHES: usize = 10;

/// How much logit a healthy port may give up.
pub(super) struct Allowance {
    /// With the headroom for other engines.
    temperature: f64,
    headroom: f64,
    floor: Option<ArgmaxFloor>,
    /// The standard deviation of a row's logits. A relative error moves each by that share of it.
    spread: f64,
}

impl Allowance {
    pub fn fit(floors: Floors, measured: &Measured, carried: Option<Spread>) -> Self {
        let rows = measured.prompt_candidates(&floors.pair.reference);
        let spread = measured.logit_spread(&floors.pair.reference);
        let head = floors.float_tap(Site::FinalNorm.into());
        let error = head.text.median.max(head.image.median);
        let of_error = |error: f64| error * spread;
        let floor = floors.argmax();
        let temperature = floor.map_or(of_error(error), |floor| {
            // Few flips pin the temperature loosely, so they only bound the estimate from the head's error.
            let flips = (1.0 - floor.agreement) * rows.len() as f64;
            let (fewest, most) = (flips - flips.sqrt(), flips + 2.0 * flips.sqrt() + 3.0);
            of_error(error)
                .min(temperature_for(rows, spread, flips_of, most))
                .max(temperature_for(rows, spread, flips_of, fewest))
        });
        let temperature = temperature.hypot(of_error(carried.map_or(0.0, |carried| carried.median)));
        let headroom = headroom(error).min(2.0);
        Self { temperature: (headroom * temperature).max(F32_ROUNDING * spread), headroom, floor, spread }
    }

    pub fn one_row(&self, rows: usize) -> f64 {
        let seen = self.floor.map_or(0.0, |floor| 1.5 * self.headroom * floor.max_regret);
        seen.max((ROW_TEMPERATURES + (rows as f64).ln()) * self.temperature)
    }

    /// How many times the floor's error these choices speak of. Without margins, no error is known to explain them.
    fn excess(&self, choices: &NextTokens) -> f64 {
        if choices.candidates.is_empty() {
            return f64::INFINITY;
        }
        let (rows, ArgmaxFloor { max_regret, mean_regret, .. }) = (choices.rows.len(), choices.as_floor());
        let temperature = temperature_for(&choices.candidates, self.spread, identity, mean_regret * rows as f64);
        self.headroom * (temperature / self.temperature).max(max_regret / self.one_row(rows))
    }

    /// The relative error of the logits that is expected to give up more than is allowed.
    fn blind_below(&self, rows: &[Candidates]) -> f64 {
        temperature_for(rows, self.spread, identity, self.all_rows(rows)) / self.spread
    }

    fn all_rows(&self, rows: &[Candidates]) -> f64 {
        // Rows with the same two best tokens, as in a plain picture, tend to flip together.
        let mut deviations: BTreeMap<(i64, i64), f64> = BTreeMap::new();
        let mut mean = 0.0;
        for best in rows {
            let moment = |power| {
                sampled(best, self.temperature).map(|(chance, regret)| chance * regret.powi(power)).sum::<f64>()
            };
            mean += moment(1);
            *deviations.entry((best[0].0, best[1].0)).or_default() += (moment(2) - moment(1).powi(2)).max(0.0).sqrt();
        }
        let deviation = deviations.values().map(|deviation| deviation * deviation).sum::<f64>().sqrt();
        let seen = self.floor.map_or(0.0, |floor| self.headroom * floor.mean_regret * rows.len() as f64);
        (mean.max(seen) + TOTAL_DEVIATIONS * deviation).max(self.one_row(rows.len()))
    }
}

/// What a mixture's flips have done to the tap's rows, if few have flipped. Where many have, the floor has them too.
fn rare_flips(
    floors: Floors,
    flips: &Flips,
    tap: Tap,
    choices: &NextTokens,
    allowance: &Allowance,
) -> Option<Vec<Row>> {
    // A row that gives up more logit than a near-tie shows an error of at least this.
    let first = first_row(floors, tap);
    let mut errors = vec![f32::NAN; first + choices.rows.last()?.row + 1];
    for choice in &choices.rows {
        let regret = choice.regret.filter(|&regret| regret > NEAR_TIE_TEMPERATURES * allowance.temperature);
        errors[first + choice.row] = (regret.unwrap_or(f64::NAN) / (NEAR_TIE_TEMPERATURES * allowance.spread)) as f32;
    }
    let rows = flips.given(tap.site, &errors)?.split_off(first);
    (rows.iter().filter(|row| row.is_flipped).count() <= FEW_ROWS.max(rows.len() / 4)).then_some(rows)
}

/// Each candidate's chance of being sampled, and its regret.
fn sampled(best: &Candidates, temperature: f64) -> impl Iterator<Item = (f64, f64)> {
    let regrets = best.iter().map(|(_, logit)| best[0].1 - logit);
    let weight = move |regret: f64| (-regret / temperature.max(f64::MIN_POSITIVE)).exp();
    let total: f64 = regrets.clone().map(weight).sum();
    regrets.map(move |regret| (weight(regret) / total, regret))
}

/// The temperature at which the `cost` of sampling each row is expected to add up to `total`, by bisection.
fn temperature_for(rows: &[Candidates], spread: f64, cost: fn(f64) -> f64, total: f64) -> f64 {
    let (mut low, mut high) = (spread * 4e-7, spread * 4.0);
    for _ in 0..16 {
        let middle = (low * high).sqrt();
        let costs =
            rows.iter().flat_map(|best| sampled(best, middle).skip(1)).map(|(chance, regret)| chance * cost(regret));
        if costs.sum::<f64>() < total { low = middle } else { high = middle }
    }
    low
}

/// Counts each flip once, whatever its regret.
fn flips_of(_regret: f64) -> f64 {
    1.0
}

pub(super) fn judge(
    floors: Floors,
    measured: &Measured,
    flips: &Flips,
    tap: Tap,
    choices: &NextTokens,
    carried: Option<Spread>,
) -> (TapReport, Agreement) {
    let mut errors = vec![f32::NAN; choices.rows.last().map_or(0, |last| last.row + 1)];
    choices.rows.iter().for_each(|choice| errors[choice.row] = (!choice.agrees()).into());
    let mut allowance = Allowance::fit(floors, measured, carried);
    let routed = rare_flips(floors, flips, tap, choices, &allowance);
    let handed_on = spread(routed.iter().flatten().map(|row| row.carried as f32)).median;
    allowance.temperature = allowance.temperature.hypot(handed_on * allowance.spread);
    let agreement = agreement(floors, choices, &allowance);
    let steady = routed.map(|rows| choices.without(|row| rows[row].is_flipped));
    let (status, why) = match choices.flips().count() {
        0 => (Status::Match, String::new()),
        _ if choices.candidates.is_empty() => by_count(floors, &agreement),
        _ => by_margins(tap, steady.as_ref().unwrap_or(choices), &allowance),
    };
    let has_rerouted_flips = steady.is_some_and(|steady| steady.flips().count() < choices.flips().count());
    let status = if has_rerouted_flips { status.max(Status::Noise) } else { status };
    let mut report = TapReport::new(tap, status, errors);
    if status == Status::Diverged {
        report.excess = allowance.excess(choices);
    } else if !choices.candidates.is_empty() {
        report.blind_below = Some(allowance.blind_below(&choices.candidates));
    }
    if status > Status::Noise {
        let agree =
            format!("The next token agrees in {} of {}", share(agreement.agreement), count(report.rows, row_word(tap)));
        report.detail = Some(format!("{agree}{why}."));
        report.onset = onset(floors, &agreement);
    }
    (report, agreement)
}

fn by_margins(tap: Tap, choices: &NextTokens, allowance: &Allowance) -> (Status, String) {
    let rows = choices.rows.len();
    let ArgmaxFloor { max_regret, mean_regret, .. } = choices.as_floor();
    let (total, allowed) = (mean_regret * rows as f64, allowance.all_rows(&choices.candidates));
    if max_regret > allowance.one_row(rows) {
        let (word, allowed) = (row_word(tap), allowance.one_row(rows));
        (
            Status::Diverged,
            format!(", and one {word} gives up {max_regret:.3} of logit where rounding explains {allowed:.3}"),
        )
    } else if total > allowed {
        (Status::Diverged, format!(", and the flips give up {total:.3} of logit where rounding explains {allowed:.3}"))
    } else if max_regret > F32_ROUNDING * 4.0 * allowance.spread {
        (Status::Noise, String::new())
    } else {
        (Status::Match, String::new())
    }
}

/// Without margins only a gross loss of agreement means anything.
fn by_count(floors: Floors, agreement: &Agreement) -> (Status, String) {
    let built_in = match floors.precision {
        Precision::F32 => 0.002,
        Precision::F16 => 0.03,
        Precision::Bf16 => 0.12,
        Precision::Q8 => 0.2,
        Precision::Int8 | Precision::Fp8 => 0.45,
        Precision::Q4 => 0.7,
    };
    let rows = agreement.rows as f64;
    let expected = rows * agreement.floor.map_or(built_in, |floor| 2.0 * (1.0 - floor));
    match (1.0 - agreement.agreement) * rows > expected + TOTAL_DEVIATIONS * expected.sqrt() + 2.0 {
        true => (Status::Diverged, format!(", which is too few for {} rounding", floors.precision)),
        false if agreement.floor.is_some() => (Status::Noise, String::new()),
        false => (Status::Unclear, ", and the reference has no logits to tell near-ties from errors".to_owned()),
    }
}

fn agreement(floors: Floors, choices: &NextTokens, allowance: &Allowance) -> Agreement {
    let agrees: Vec<bool> = choices.rows.iter().map(|choice| choice.agrees()).collect();
    let share = |rows: &[bool]| rows.iter().filter(|&&agrees| agrees).count() as f64 / rows.len() as f64;
    let (rows, near_tie) = (agrees.len(), NEAR_TIE_TEMPERATURES * allowance.temperature);
    let stretches = (rows / 8).clamp(1, STRETCHES);
    Agreement {
        agreement: share(&agrees),
        rows,
        floor: allowance.floor.map(|floor| floor.agreement),
        along: (0..stretches)
            .map(|part| share(&agrees[part * rows / stretches..(part + 1) * rows / stretches]))
            .collect(),
        falls_from: falls_from(&agrees).map(|index| choices.rows[index].row),
        clear_flips: choices.flips().map(|choice| choice.regret.map(|regret| usize::from(regret > near_tie))).sum(),
        choices: choices.rows.clone(),
        near_tie,
        floor_is_from_dump: floors.argmax_of_healthy_dump().is_some(),
    }
}

/// Where two rates of agreement, a higher and then a lower, fit far better than one.
fn falls_from(agrees: &[bool]) -> Option<usize> {
    /// A flat rate gains this much log-likelihood from its best split less than once in a hundred prompts.
    const CLEAR_GAIN: f64 = 7.0;
    let fit = |hits: f64, rows: f64| {
        [hits, rows - hits].iter().filter(|&&n| n > 0.0).map(|n| n * (n / rows).ln()).sum::<f64>()
    };
    let (hits, rows) = (agrees.iter().filter(|&&agrees| agrees).count() as f64, agrees.len() as f64);
    let mut early_hits = 0.0;
    let gains = (1..agrees.len()).map(|split| {
        early_hits += f64::from(u8::from(agrees[split - 1]));
        let early = split as f64;
        let gain = fit(early_hits, early) + fit(hits - early_hits, rows - early) - fit(hits, rows);
        (split, if early_hits / early > hits / rows { gain } else { 0.0 })
    });
    gains.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, gain)| gain > CLEAR_GAIN).map(|(split, _)| split)
}

/// Flips are sparse even where every row is wrong, so the pattern comes from their rate.
fn onset(floors: Floors, agreement: &Agreement) -> Option<(usize, Pattern)> {
    let layout = floors.pair.layout();
    let flips = || agreement.choices.iter().filter(|choice| !choice.agrees());
    let clear: Vec<usize> = flips()
        .filter(|flip| flip.regret.is_none_or(|regret| regret > agreement.near_tie))
        .map(|flip| flip.row)
        .collect();
    let first = clear.first().copied().or(flips().next().map(|flip| flip.row))?;
    let last_image = layout.kinds.iter().rposition(|&kind| kind == RowKind::Image);
    let pattern = match agreement.falls_from {
        Some(row) if last_image.is_some_and(|last| row > last) => Pattern::AfterImage,
        Some(row) if layout.chunk.is_some_and(|chunk| chunk > 1 && (chunk..chunk + 4).contains(&row)) => {
            Pattern::ChunkBoundary
        }
        Some(_) => Pattern::FromRow,
        None if flips().count() * 20 < agreement.rows => Pattern::IsolatedRows,
        None => Pattern::Uniform,
    };
    Some((first, pattern))
}
