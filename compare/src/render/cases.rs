//! A suite's cases in words, for any renderer.

use super::{gate, sentences};
use crate::Status;
use crate::ci::{Case, Outcome};
use crate::words::count;

/// One word for a case, and the status whose colour it takes.
pub(super) fn result(case: &Case) -> (&'static str, Status) {
    match (&case.outcome, case.exit_code()) {
        (Outcome::Missing(_), _) => ("missing", Status::Diverged),
        (Outcome::Error(_), _) => ("error", Status::Diverged),
        (Outcome::Unchecked(_), _) => ("unchecked", Status::Unclear),
        (Outcome::Compared(_), 0) => ("passed", Status::Match),
        (Outcome::Compared(_), 1) => ("failed", Status::Diverged),
        (Outcome::Compared(_), _) => ("inconclusive", Status::Unclear),
    }
}

/// The sentence that accounts for a case's result.
pub(super) fn reason(case: &Case) -> String {
    match &case.outcome {
        Outcome::Compared(report) => {
            let (word, rest) =
                report.gate.as_ref().map_or_else(|| sentences::verdict(report), |ruled| gate::ruling(report, ruled));
            format!("{word}{rest}")
        }
        Outcome::Missing(why) | Outcome::Error(why) | Outcome::Unchecked(why) => why.clone(),
    }
}

/// Such as `3 cases: 2 passed, 1 missing.`
pub(super) fn tally(cases: &[Case]) -> String {
    let counts = ["passed", "failed", "missing", "error", "inconclusive", "unchecked"].into_iter().filter_map(|word| {
        let cases = cases.iter().filter(|case| result(case).0 == word).count();
        (cases > 0).then(|| if word == "error" { count(cases, word) } else { format!("{cases} {word}") })
    });
    format!("{}: {}.", count(cases.len(), "case"), counts.collect::<Vec<_>>().join(", "))
}
