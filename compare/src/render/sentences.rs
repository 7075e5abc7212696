//! The report in words, for any renderer. They follow the verdict's fields, which `probe --explain` may overwrite.

use layerbisect_dump::{Stage, Tap};

use crate::words::{self, count, ranges, row_word, tap_list};
use crate::{Agreement, Cause, CauseDetails, FloorSource, Parting, Pattern, Report, Status, TapReport, Verdict};

/// The verdict's word, and the rest of its sentence.
pub(crate) fn verdict(report: &Report) -> (&'static str, String) {
    let taps = count(report.taps.len(), "shared tap");
    match (report.verdict, report.tap) {
        (Verdict::Match, _) if !report.float_taps().iter().any(|tap| tap.tap.site.stage() == Stage::Layers) => (
            "Match",
            ": the next tokens are the reference's. Token ids show only a bug that changes a choice.".to_owned(),
        ),
        (Verdict::Match, _) => ("Match", format!(": {taps}, all equal within f32 rounding.")),
        (Verdict::Noise, _) => {
            let by_dump =
                report.taps.iter().any(|tap| tap.noise.is_some_and(|floor| floor.source == FloorSource::HealthyDump))
                    || report.argmax.as_ref().is_some_and(|argmax| argmax.floor_is_from_dump);
            let cause =
                if by_dump { "the healthy dump".to_owned() } else { format!("rounding at {}", report.precision) };
            ("Noise", format!(": {taps}, none further off than {cause} explains."))
        }
        (Verdict::Diverged, Some(tap)) => {
            ("Diverged", format!(" at {tap}, in the {} stage{}.", tap.site.stage(), rows(report, tap)))
        }
        (Verdict::Diverged, None) => ("Diverged", ".".to_owned()),
        (Verdict::Inconclusive, _) if report.capture.is_some() => {
            ("Inconclusive", ": the port's dump was captured wrongly, which says nothing about its model.".to_owned())
        }
        (Verdict::Inconclusive, _) => {
            ("Inconclusive", ": nothing is wrong so far, but these dumps can't decide.".to_owned())
        }
    }
}

fn rows(report: &Report, tap: Tap) -> String {
    let (Some(row), Some(pattern), true) = (report.first_row, report.pattern, tap.site.is_per_token()) else {
        return String::new();
    };
    let row = format!("{} {row}", row_word(tap));
    match pattern {
        _ if report.tap_report(tap).is_some_and(|tap| tap.first_non_finite().is_some()) => {
            format!(": NaN or Inf, first in {row}")
        }
        Pattern::Uniform => format!(": uniformly, from {row} on"),
        Pattern::GrowsWithPosition => format!(": from {row}, growing with position"),
        Pattern::FromRow => format!(": from {row} on"),
        Pattern::ImageRows => format!(": in the image rows, from {row}"),
        Pattern::AfterImage => format!(": after the picture, from {row}"),
        Pattern::ChunkBoundary => format!(": at a chunk boundary, {row}"),
        Pattern::DecodeOnly => format!(": in decoding only, from {row}"),
        Pattern::IsolatedRows => format!(": in isolated rows, first {row}"),
    }
}

/// What was seen at the tap that decides the verdict.
pub(crate) fn finding(report: &Report) -> Option<&str> {
    let tap = match report.verdict {
        Verdict::Diverged => report.tap_report(report.tap?),
        Verdict::Inconclusive => report.taps.iter().find(|tap| tap.status == Status::Unclear),
        _ => None,
    };
    tap?.detail.as_deref()
}

/// How large a bug could still hide in a pass.
pub(crate) fn blind_spot(report: &Report) -> Option<String> {
    Some(match report.blind_below? {
        1.0.. => "Even a bug that changes a step's whole output might not have shown.".to_owned(),
        error => format!(
            "A bug that moves one step's output by less than {} could still hide.",
            words::relative_error(error)
        ),
    })
}

/// A cause as `--fault` would take it, and what it means.
pub(crate) fn cause(cause: &Cause, details: &CauseDetails) -> String {
    let value = cause.value.as_ref().map(|value| format!("={}", value.brief())).unwrap_or_default();
    let is_in_tower = details.taps.first().is_some_and(|tap| !tap.site.is_per_token());
    let layer = if is_in_tower { "tower layer" } else { "layer" };
    let layers = match &cause.layers[..] {
        [] => String::new(),
        [number] => format!(" in {layer} {number}"),
        numbers => format!(" in {layer}s {}", ranges(numbers).replace(',', ", ")),
    };
    format!("{}{value}{layers}. {}", cause.id, cause.what)
}

/// A stage's worst status, and its taps. None if it has no shared tap.
pub(crate) fn stage(report: &Report, stage: Stage) -> Option<(Status, String)> {
    let taps = || report.taps.iter().filter(move |tap| tap.tap.site.stage() == stage);
    let worst = taps().map(|tap| tap.status).max()?;
    if let Some(first) = report.tap.filter(|tap| tap.site.stage() == stage) {
        let good = taps().rfind(|tap| tap.tap < first).map(|tap| format!("; the last good tap is {}", tap.tap));
        return Some((Status::Diverged, format!("at {first}{}", good.unwrap_or_default())));
    }
    Some(match taps().find(|tap| tap.status == worst) {
        Some(first) if worst > Status::Noise => (worst, format!("from {}", first.tap)),
        _ => {
            let (decode, prompt): (Vec<_>, Vec<_>) = taps().map(|tap| tap.tap).partition(|tap| tap.decode);
            match decode.len() > 2 && !prompt.is_empty() {
                true => (worst, format!("{} and {}", tap_list(prompt), count(decode.len(), "decode tap"))),
                false => (worst, tap_list(prompt.into_iter().chain(decode))),
            }
        }
    })
}

pub(crate) fn agreement(report: &Report, argmax: &Agreement) -> String {
    let mut sentence = format!("{} of {} agree", words::share(argmax.agreement), count(argmax.rows, "row"));
    if argmax.agreement < 1.0 {
        let healthy = match argmax.floor_is_from_dump {
            true => "the healthy dump".to_owned(),
            false => format!("healthy at {}", report.precision),
        };
        sentence.extend(argmax.floor.map(|floor| format!(" ({healthy}: {})", words::share(floor))));
        sentence.extend(argmax.clear_flips.map(|flips| match flips {
            0 => "; every flip is a near-tie".to_owned(),
            _ => format!("; {} against a clear margin", count(flips, "flip")),
        }));
    }
    sentence + "."
}

/// None where there is nothing to see along the prompt.
pub(crate) fn agreement_along(argmax: &Agreement) -> Option<String> {
    let stretches: Vec<_> = argmax.along.iter().map(|&share| words::share(share)).collect();
    let trend = argmax.falls_from.map_or("flat".to_owned(), |row| format!("falls from row {row}"));
    (argmax.agreement < 1.0 && stretches.len() > 1)
        .then(|| format!("Along the prompt: {} ({trend}).", stretches.join(" ")))
}

pub(crate) fn parting(report: &Report, parting: Parting) -> String {
    let [reference, ours] = [parting.reference, parting.ours].map(|id| words::token(id, &report.tokens));
    let margin = parting.margin.map(|margin| format!(" by a margin of {margin:.3}")).unwrap_or_default();
    format!(
        "Tokens part ways at step {}: the port feeds {ours}, where the reference chose {reference}{margin}. Later steps are not compared.",
        parting.step
    )
}

pub(crate) fn median(tap: &TapReport) -> String {
    if tap.is_mostly_non_finite() { "NaN/Inf".to_owned() } else { words::relative_error(tap.median) }
}

pub(crate) fn worst(tap: &TapReport) -> String {
    if tap.first_non_finite().is_some() { "NaN/Inf".to_owned() } else { words::relative_error(tap.max) }
}
