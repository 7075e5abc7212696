//! The gate's ruling in words, for any renderer.

use layerbisect_dump::TOP_K;

use crate::report::Gate;
use crate::words::{self, count};
use crate::{Choice, Report};

/// More lost rows than this are counted, not listed. The JSON has them all.
const LISTED_ROWS: usize = 20;
/// How many tokens of the prompt show where a row is.
const CONTEXT: usize = 4;

pub(super) const FLIP_COLUMNS: [&str; 6] = ["row", "after", "reference", "port", "margin", "gives up"];

/// The ruling's first words, and the rest of its sentence.
pub(super) fn ruling(report: &Report, gate: &Gate) -> (&'static str, String) {
    (if gate.passed { "Gate passed" } else { "Gate failed" }, format!(": {}.", grounds(report, gate)))
}

fn grounds(report: &Report, gate: &Gate) -> String {
    let Some(argmax) = report.argmax.as_ref().filter(|_| gate.passed) else { return gate.failures.join("; ") };
    let least = gate.min_agreement.map(|least| format!(" (--min-agreement {least})")).unwrap_or_default();
    let mut parts = vec![format!("{} of {} agree{least}", words::share(argmax.agreement), count(argmax.rows, "row"))];
    if let Some(changes) = &gate.baseline {
        parts.push(match changes.near_ties.len() {
            0 => "none lost since the baseline".to_owned(),
            ties => format!("none lost since the baseline but {}", count(ties, "near-tie")),
        });
        let gained = Some(changes.gained.len()).filter(|&gained| gained > 0);
        parts.extend(gained.map(|gained| format!("{gained} gained, which --update-baseline would keep")));
    }
    parts.extend(gate.recorded.then(|| "recorded in the baseline".to_owned()));
    parts.extend(report.tap.map(|tap| format!("the divergence at {tap} does not count")));
    parts.join("; ")
}

/// The first rows lost since the baseline under [`FLIP_COLUMNS`], and a line to put below them.
pub(super) fn lost_rows(report: &Report) -> Option<(Vec<[String; 6]>, String)> {
    let changes = report.gate.as_ref()?.baseline.as_ref().filter(|changes| !changes.lost.is_empty())?;
    let rows = changes.lost.iter().take(LISTED_ROWS).map(|choice| flip(report, choice)).collect();
    let more = changes.lost.len().saturating_sub(LISTED_ROWS);
    let more = if more > 0 { format!("And {more} more. ") } else { String::new() };
    let limit = match changes.lost[0].regret {
        Some(_) => format!(
            "At {}, a near-tie is one of the reference's best {TOP_K} tokens that gives up at most {} of logit.",
            report.precision,
            logit(changes.near_tie)
        ),
        None => "The reference has no logits, so no flip counts as a near-tie.".to_owned(),
    };
    Some((rows, more + &limit))
}

pub(super) fn flip(report: &Report, choice: &Choice) -> [String; 6] {
    let before = report.ids.get(choice.row.saturating_sub(CONTEXT - 1)..=choice.row).unwrap_or_default();
    let runs = before.chunk_by(i64::eq).map(|run| match report.tokens.get(&run[0]) {
        Some(text) if run.len() > 2 => format!("…{text}"),
        Some(text) => text.repeat(run.len()),
        None => format!(" #{}", run[0]).repeat(run.len()),
    });
    let token = |id| words::token(id, &report.tokens);
    let logit = |value: Option<f64>| value.map_or("?".to_owned(), logit);
    let after = format!("{:?}", runs.collect::<String>());
    [
        choice.row.to_string(),
        after,
        token(choice.reference),
        token(choice.ours),
        logit(choice.margin),
        if report.subject.is_far(choice) { format!(">{}", logit(choice.regret)) } else { logit(choice.regret) },
    ]
}

fn logit(value: f64) -> String {
    if value > 0.0 && value < 1e-3 { format!("{value:.1e}") } else { format!("{value:.3}") }
}
