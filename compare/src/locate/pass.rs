//! Whether a port in which no tap failed has earned a pass, and what that pass is worth.

use layerbisect_dump::{Site, Stage};

use crate::judge::F32_ROUNDING;
use crate::words::count;
use crate::{Report, Status, TapReport, Verdict};

/// A port that loses a quarter of its next tokens keeps this many in a row once in a hundred prompts.
const ENOUGH_CHOICES: usize = 16;

pub(super) fn conclude(report: &mut Report) {
    if let Some(choices) = too_few_choices(report) {
        let detail =
            format!("Only {} could be compared, and a pass needs {ENOUGH_CHOICES}.", count(choices, "next token"));
        for tap in report.taps.iter_mut().filter(|tap| tap.tap.site == Site::Argmax && tap.status <= Status::Noise) {
            (tap.status, tap.detail) = (Status::Unclear, Some(detail.clone()));
        }
    }
    let has_floats = has_floats(report);
    // Flips without margins are harmless beside hidden states that can be judged. With other pixels, they may be a bug.
    let has_same_pixels = report.tap_report(Site::Pixels).is_none_or(|pixels| pixels.status == Status::Match);
    let is_harmless = |site: Site| has_floats && site.is_integer() && site != Site::Ids && has_same_pixels;
    let status = |tap: &TapReport| match tap.status {
        Status::Unclear if is_harmless(tap.tap.site) => Status::Noise,
        status => status,
    };
    let verdict = match report.taps.iter().map(status).max() {
        _ if evidence(report).next().is_none() => Verdict::Inconclusive,
        Some(Status::Match) => Verdict::Match,
        Some(Status::Noise) => Verdict::Noise,
        _ => Verdict::Inconclusive,
    };
    report.blind_below = if verdict == Verdict::Match && has_floats { Some(F32_ROUNDING) } else { blind_below(report) };
    report.conclude(verdict);
}

/// How many next tokens were compared, if a pass would rest on them alone and they are too few.
pub(super) fn too_few_choices(report: &Report) -> Option<usize> {
    let choices = evidence(report).filter(|tap| tap.tap.site == Site::Argmax).map(|tap| tap.rows).sum();
    Some(choices).filter(|choices| (1..ENOUGH_CHOICES).contains(choices) && !has_floats(report))
}

/// The taps that say something about the text layers.
fn evidence(report: &Report) -> impl Iterator<Item = &TapReport> {
    report.taps.iter().filter(|tap| tap.tap.site.stage() == Stage::Layers && tap.rows > 0 && !tap.is_all_set_aside())
}

fn has_floats(report: &Report) -> bool {
    evidence(report).any(|tap| !tap.tap.site.is_integer())
}

/// A bug may be in any step, so this is of the least sensitive one. Taps of a weaker kind only look at the same steps again.
fn blind_below(report: &Report) -> Option<f64> {
    let strength = |tap: &TapReport| (!tap.tap.site.is_integer(), !tap.tap.decode, !tap.tap.site.is_branch());
    let strongest = evidence(report).map(strength).max()?;
    let taps = report.taps.iter().filter(|tap| strength(tap) == strongest);
    taps.filter_map(|tap| tap.blind_below).reduce(f64::max)
}
