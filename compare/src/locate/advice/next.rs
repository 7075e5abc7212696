//! Chooses the advice that fits a report.

use layerbisect_dump::{Part, Precision, Site, Stage, Tap};

use super::{Context, looks_like_f32};
use crate::floors::Floors;
use crate::locate::pass;
use crate::{Advice, Options, PrecisionSource, Report, Status, Verdict, judge};

pub(super) fn next(report: &Report, context: &Context) -> Vec<Advice> {
    let advice = match (report.verdict, report.tap, context.mistakes.first()) {
        (Verdict::Diverged, Some(tap), _) => return after_divergence(report, tap, context),
        (_, _, Some(mistake)) => Advice::FixCapture { fix: mistake.fix.clone() },
        _ if !report.taps.iter().any(|tap| tap.tap.site.stage() == Stage::Layers) => Advice::DumpAnyLayer,
        _ if report.tap_report(Site::Ids.tap(true)).is_some_and(|fed| fed.status == Status::Unclear) => {
            Advice::DumpFedTokens
        }
        _ if pass::too_few_choices(report).is_some() => Advice::DumpMoreChoices,
        _ if context.pixel_rounding.is_some() => {
            Advice::BypassPixels { ours: context.floors.pair.ours.dump.path().to_owned() }
        }
        (Verdict::Inconclusive, ..) => Advice::DumpFloatsOrMargins,
        _ => after_pass(report, context),
    };
    vec![advice]
}

fn after_divergence(report: &Report, tap: Tap, context: &Context) -> Vec<Advice> {
    if report.tap_report(tap).is_some_and(|first| !first.unwritten.is_empty()) {
        return vec![Advice::WriteRows { tap }];
    }
    let pair = context.floors.pair;
    let hint = quantisation_hint(report, context);
    let check = Advice::Check {
        tap,
        pattern: report.pattern,
        first_row: report.first_row,
        is_non_finite: report.tap_report(tap).is_some_and(|tap| tap.first_non_finite().is_some()),
        unless_quantised: hint.is_some(),
    };
    let has_odd_ranks = report.tap_report(tap).is_some_and(|first| !first.ranks.is_empty());
    let (hint, check) = if has_odd_ranks { (None, Advice::CheckRanks { tap }) } else { (hint, check) };
    let [reference, ours] = [&pair.reference, &pair.ours].map(|side| side.dump.path().to_owned());
    let explain = Advice::Explain { reference, ours, flags: flags(context.options) };
    [hint, Some(check), narrowing(report, tap), Some(explain)].into_iter().flatten().collect()
}

/// The flags that another command needs to read and judge the dumps as this one did.
fn flags(options: &Options) -> Vec<(&'static str, String)> {
    let precision = options.precision.map(|precision| ("--precision", precision.to_string()));
    let healthy = options.floor_from.iter().map(|path| ("--floor-from", path.display().to_string()));
    let rules = options.map.iter().map(|rule| ("--map", rule.clone()));
    precision.into_iter().chain(healthy).chain(rules).collect()
}

fn after_pass(report: &Report, context: &Context) -> Advice {
    let layers = || report.taps.iter().filter(|tap| tap.tap.site.stage() == Stage::Layers);
    let has = |wanted: fn(Tap) -> bool| layers().any(|tap| wanted(tap.tap));
    if report.verdict == Verdict::Noise && looks_like_f32(report) {
        Advice::StateF32
    } else if report.parting.is_some_and(|parting| parting.step == 0) {
        Advice::FeedSameTokens { ours: context.floors.pair.ours.dump.path().to_owned() }
    } else if !has(|tap| !tap.site.is_integer()) {
        Advice::DumpMoreThanArgmax
    } else if !has(|tap| tap.site >= Site::FinalNorm) {
        Advice::DumpHead
    } else if report.verdict == Verdict::Noise && report.precision.is_quantised() {
        Advice::LookUnderQuantisation
    } else {
        Advice::TestMore { has_decoded: has(|tap| tap.decode) }
    }
}

/// Quantisation shows from the first text tap on, in every row, and stays within a quantised floor throughout.
fn quantisation_hint(report: &Report, context: &Context) -> Option<Advice> {
    let first = report.tap_report(report.tap?).filter(|tap| tap.noise.is_some() && tap.tap.site.is_per_token())?;
    let first_output = report.taps.iter().find(|tap| tap.tap.site >= Site::Layer(0, Part::Out))?;
    let opening_row = first.errors.iter().find(|error| !error.is_nan())?;
    let is_everywhere = f64::from(*opening_row) > 0.1 * first.median;
    // Against a stated precision, the advice would only pass a bug of that size.
    let is_stated = report.precision_source == PrecisionSource::Flag
        || context.floors.pair.ours.manifest().is_some_and(|manifest| manifest.precision.is_some());
    if is_stated || first.tap > first_output.tap || !is_everywhere {
        return None;
    }
    let fits = |&precision: &Precision| {
        let judged = judge::judge(Floors { precision, healthy: None, ..context.floors }, context.measured);
        precision > report.precision && judged.taps.iter().all(|tap| tap.status != Status::Diverged)
    };
    let precision = [Precision::Q8, Precision::Q4].into_iter().find(fits)?;
    Some(Advice::Quantised { precision })
}

/// The taps that would say more closely where the error starts.
fn narrowing(report: &Report, tap: Tap) -> Option<Advice> {
    let is_shared = |site: Site| report.tap_report(site.tap(tap.decode)).is_some();
    let skipped =
        |other: &&Tap| other.decode == tap.decode && matches!(other.site, Site::Layer(_, Part::Out)) && **other < tap;
    let last_good = report.taps.iter().map(|good| good.tap).rfind(|good| *good < tap);
    let between = report.unchecked.iter().filter(skipped).filter(|other| Some(**other) > last_good);
    let taps: Vec<Tap> = between.copied().collect();
    match tap.site {
        _ if !taps.is_empty() => Some(Advice::DumpLayers { taps }),
        Site::Layer(layer, Part::Out) if !is_shared(Site::Layer(layer, Part::Attn)) => {
            Some(Advice::DumpBlocks { layer })
        }
        _ => None,
    }
}
