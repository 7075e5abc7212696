//! A suite's cases in words, for any renderer.

use super::{gate, sentences};
use crate::Status;
use crate::ci::{Case, CaseResult};
use crate::words::count;

/// One word for a case, and the status whose colour it takes.
pub(super) fn result(case: &Case) -> (&'static str, Status) {
    match (&case.result, case.exit_code()) {
        (CaseResult::Missing(_), _) => ("missing", Status::Diverged),
        (CaseResult::Error(_), _) => ("error", Status::Diverged),
        (CaseResult::Unchecked(_), _) => ("unchecked", Status::Unclear),
        (CaseResult::Compared(_), 0) => ("passed", Status::Match),
        (CaseResult::Compared(_), 1) => ("failed", Status::Diverged),
        (CaseResult::Compared(_), _) => ("inconclusive", Status::Unclear),
    }
}

/// The sentence that accounts for a case's result.
pub(super) fn reason(case: &Case) -> String {
    match &case.result {
        CaseResult::Compared(report) => {
            let (word, rest) =
                report.gate.as_ref().map_or_else(|| sentences::verdict(report), |ruled| gate::ruling(report, ruled));
            format!("{word}{rest}")
        }
        CaseResult::Missing(why) | CaseResult::Error(why) | CaseResult::Unchecked(why) => why.clone(),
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
