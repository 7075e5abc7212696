//! What the CI gate adds to a report.

use serde::Serialize;

use crate::Choice;

/// The gate's ruling on one case.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Gate {
    pub passed: bool,
    /// Why not, in words.
    pub failures: Vec<String>,
    pub min_agreement: Option<f64>,
    pub baseline: Option<Changes>,
    /// Whether today's rows were written to the baseline.
    pub recorded: bool,
}

/// How the rows differ from the baseline's.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Changes {
    /// Rows that agreed, and now differ by more than a near-tie.
    pub lost: Vec<Choice>,
    /// Rows that agreed, and now differ by a near-tie.
    pub near_ties: Vec<usize>,
    /// Rows that differed, and now agree.
    pub gained: Vec<usize>,
    /// The most logit that a near-tie gives up.
    pub near_tie: f64,
}
