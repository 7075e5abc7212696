//! What was found at one tap.

use std::fmt;

use layerbisect_dump::Tap;
use serde::Serialize;

use super::{Pattern, TapFloor};

/// How one tap fared, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Match,
    Noise,
    /// Beyond its floor, but other pixels or unknown margins may be why.
    Unclear,
    /// Not the tensor that its name says.
    Mistapped,
    Diverged,
}

/// One tap that both sides have. A row of ids, positions or argmax has an error of 0 or 1.
#[derive(Debug, Clone, Serialize)]
pub struct TapReport {
    pub tap: Tap,
    pub status: Status,
    /// Of the rows' relative errors.
    pub median: f64,
    pub max: f64,
    /// The median that rounding alone gives.
    pub floor: f64,
    /// How many rows were compared.
    pub rows: usize,
    /// What is wrong, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The rows that rounding has, or may have, sent to other experts. They are judged apart from the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rerouted: Vec<usize>,
    /// The rows that are all zeros in the port alone, as memory that was never written is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unwritten: Vec<usize>,
    /// The ranks that differ from the one that is closest to the reference, where all should agree.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<usize>,
    /// By the reference's rows. NaN marks a row that was not compared, and infinity one that holds NaN or Inf.
    #[serde(skip)]
    pub errors: Vec<f32>,
    /// The whole floor of a float tap.
    #[serde(skip)]
    pub noise: Option<TapFloor>,
    /// In a mixture of experts, `errors` without the rerouted rows and what those hand on.
    #[serde(skip)]
    pub(crate) steady_errors: Option<Vec<f32>>,
    /// The first wrong row and the pattern, where they don't follow from `errors` and `noise`.
    #[serde(skip)]
    pub(crate) onset: Option<(usize, Pattern)>,
    /// How many times its floor the error is, by the most telling statistic.
    #[serde(skip)]
    pub(crate) excess: f64,
    /// The least relative error that would fail the tap, if every row had it beside its own.
    #[serde(skip)]
    pub(crate) blind_below: Option<f64>,
}

impl TapReport {
    pub(crate) fn new(tap: Tap, status: Status, errors: Vec<f32>) -> Self {
        let spread = crate::spread(errors.iter().copied());
        let rows = errors.iter().filter(|error| !error.is_nan()).count();
        let (median, max) = (spread.median, spread.max);
        Self {
            tap,
            status,
            median,
            max,
            floor: 0.0,
            rows,
            detail: None,
            rerouted: Vec::new(),
            unwritten: Vec::new(),
            ranks: Vec::new(),
            errors,
            noise: None,
            steady_errors: None,
            onset: None,
            excess: 0.0,
            blind_below: None,
        }
    }

    pub(crate) fn found(self, status: Status, detail: String) -> Self {
        Self { status, detail: Some(detail), ..self }
    }

    /// The errors that speak for or against the port.
    pub(crate) fn telling_errors(&self) -> &[f32] {
        self.steady_errors.as_ref().unwrap_or(&self.errors)
    }

    /// Whether each of its rows was rerouted, with no floor to hold it to.
    pub(crate) fn is_all_set_aside(&self) -> bool {
        !self.rerouted.is_empty() && self.floor == 0.0
    }

    /// If so, `median` says little: it is of the finite rows alone.
    pub(crate) fn is_mostly_non_finite(&self) -> bool {
        2 * self.errors.iter().filter(|error| error.is_infinite()).count() > self.rows
    }

    /// The first row in which the port has NaN or Inf.
    pub fn first_non_finite(&self) -> Option<usize> {
        self.errors.iter().position(|error| error.is_infinite())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
