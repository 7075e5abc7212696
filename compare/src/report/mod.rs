//! The one result that every renderer reads. What the JSON leaves out is marked `serde(skip)`.

mod advice;
mod details;
mod experts;
mod floor;
mod gate;
mod layout;
mod pattern;
mod served;
mod subject;
mod tap;

use std::collections::BTreeMap;
use std::fmt;

use layerbisect_dump::{Precision, Stage, Tap};
use serde::Serialize;

pub use advice::Advice;
pub use details::{CauseDetails, Details, SourceLine, StepDetails, Steps, Tested};
pub(crate) use experts::RoutedRow;
pub use experts::{ByExpert, ExpertRows};
pub use floor::{FloorSource, TapFloor};
pub(crate) use gate::{Changes, Gate};
pub use layout::{RowKind, RowLayout};
pub use pattern::Pattern;
pub use served::{Served, Trigger, TriggerKind};
pub(crate) use subject::{Positions, Subject};
pub use tap::{Status, TapReport};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Equal within f32 rounding.
    Match,
    /// Differs by no more than the precision explains.
    Noise,
    Diverged,
    /// Nothing is wrong so far, but the dumps can't decide.
    Inconclusive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PrecisionSource {
    Flag,
    Manifest,
    Assumed,
}

#[derive(Debug, Clone, Serialize)]
#[serde(remote = "Self")] // `details` adds the explanation's keys to the derived ones
pub struct Report {
    pub verdict: Verdict,
    pub stage: Option<Stage>,
    /// The first wrong tap.
    pub tap: Option<Tap>,
    pub layer: Option<usize>,
    pub first_row: Option<usize>,
    pub pattern: Option<Pattern>,
    pub precision: Precision,
    pub precision_source: PrecisionSource,
    /// On a pass, the relative error of one step below which a bug would not have shown.
    pub blind_below: Option<f64>,
    pub argmax: Option<Agreement>,
    pub parting: Option<Parting>,
    /// The first wrong tap's errors by expert, if it is the output of a mixture of experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ByExpert>,
    /// Taps that only one side has, or whose rows don't correspond.
    pub unchecked: Vec<Tap>,
    /// A mistake in how the port's dump was taken.
    pub capture: Option<String>,
    pub taps: Vec<TapReport>,
    pub notices: Vec<String>,
    /// Files and archive entries that were not understood.
    pub ignored: Vec<String>,
    /// [`advice`](Self::advice) in words, unless `probe --explain` has replaced it.
    pub next: String,
    #[serde(skip)]
    pub(crate) advice: Vec<Advice>,
    #[serde(skip)]
    pub explanation: Option<Explanation>,
    #[serde(skip)]
    pub details: Details,
    /// Where there is one, it sets the exit code in place of the verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) gate: Option<Gate>,
    #[serde(skip)]
    pub(crate) subject: Subject,
    /// The reference's prompt ids.
    #[serde(skip)]
    pub ids: Vec<i64>,
    /// The text of the token ids that either manifest knows.
    #[serde(skip)]
    pub tokens: BTreeMap<i64, String>,
    #[serde(skip)]
    pub layout: RowLayout,
}

/// How often the two sides choose the same next token.
#[derive(Debug, Clone, Serialize)]
pub struct Agreement {
    pub agreement: f64,
    pub rows: usize,
    /// What the healthy dump scores, or else the reference itself at this precision, where that was measured.
    pub floor: Option<f64>,
    /// The agreement in equal stretches of the prompt.
    pub along: Vec<f64>,
    /// The row from which agreement is clearly lower. None means flat.
    pub falls_from: Option<usize>,
    /// How many flips give up more logit than rounding explains. None without the reference's margins.
    pub clear_flips: Option<usize>,
    #[serde(skip)]
    pub choices: Vec<Choice>,
    /// A flip whose regret is at most this is a near-tie at this precision.
    #[serde(skip)]
    pub near_tie: f64,
    #[serde(skip)]
    pub(crate) floor_is_from_dump: bool,
}

/// Both sides' next token at one row.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Choice {
    pub row: usize,
    pub reference: i64,
    pub ours: i64,
    /// How far the reference's best logit is above its second.
    pub margin: Option<f64>,
    /// The reference's logit that the port's choice gives up; a lower bound if that is not among its best tokens.
    pub regret: Option<f64>,
}

/// The decode step at which the two sides first feed different tokens. Later steps are not comparable.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Parting {
    pub step: usize,
    pub reference: i64,
    pub ours: i64,
    pub margin: Option<f64>,
    pub regret: Option<f64>,
}

/// What `probe --explain` adds.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Explanation {
    pub cause: Option<Cause>,
    pub causes: Vec<Cause>,
    pub step: Option<Step>,
}

/// A mistake that reproduces the port's error.
#[derive(Debug, Clone, Serialize)]
pub struct Cause {
    pub id: String,
    pub value: Option<CauseValue>,
    pub layers: Vec<usize>,
    /// The share of the error that it reproduces.
    pub explained: f64,
    pub what: String,
    pub evidence: String,
    pub fix: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum CauseValue {
    Integer(i64),
    Number(f64),
    Text(String),
}

/// The first step whose own error is too large.
#[derive(Debug, Clone, Serialize)]
pub struct Step {
    pub tap: Tap,
    pub block: Option<String>,
    pub error: f64,
    pub noise: f64,
    pub rows: Vec<usize>,
    pub channels: Vec<usize>,
    pub summary: String,
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Match | Self::Noise => 0,
            Self::Diverged => 1,
            Self::Inconclusive => 3,
        }
    }

    /// The status whose colour it takes.
    pub(crate) fn status(self) -> Status {
        match self {
            Self::Match | Self::Noise => Status::Match,
            Self::Inconclusive => Status::Unclear,
            Self::Diverged => Status::Diverged,
        }
    }
}

impl Choice {
    pub(crate) fn agrees(&self) -> bool {
        self.ours == self.reference
    }
}

impl Explanation {
    /// `causes`, or `cause` where only that is set.
    pub(crate) fn all_causes(&self) -> &[Cause] {
        if self.causes.is_empty() { self.cause.as_slice() } else { &self.causes }
    }
}

impl Report {
    /// The float taps that were compared in some row.
    pub(crate) fn float_taps(&self) -> Vec<&TapReport> {
        self.taps.iter().filter(|tap| !tap.tap.site.is_integer() && tap.rows > 0).collect()
    }

    pub(crate) fn exit_code(&self) -> u8 {
        self.gate.as_ref().map_or(self.verdict.exit_code(), |gate| u8::from(!gate.passed))
    }

    /// What the comparison suggests doing next.
    pub fn advice(&self) -> &[Advice] {
        &self.advice
    }

    pub fn tap_report(&self, tap: impl Into<Tap>) -> Option<&TapReport> {
        let tap = tap.into();
        self.taps.iter().find(|report| report.tap == tap)
    }

    /// Sets the verdict to `diverged` at `tap`, with the stage and layer that go with it.
    pub fn diverge_at(&mut self, tap: Tap, onset: Option<(usize, Pattern)>) {
        (self.verdict, self.blind_below) = (Verdict::Diverged, None);
        (self.stage, self.tap, self.layer) = (Some(tap.site.stage()), Some(tap), tap.site.layer());
        self.experts.take_if(|experts| experts.tap != tap);
        self.first_row = onset.map(|(row, _)| row);
        self.pattern = if tap.decode { Some(Pattern::DecodeOnly) } else { onset.map(|(_, pattern)| pattern) };
    }

    /// Sets a verdict that has no place.
    pub fn conclude(&mut self, verdict: Verdict) {
        (self.verdict, self.experts) = (verdict, None);
        self.blind_below.take_if(|_| verdict.exit_code() != 0);
        (self.stage, self.tap, self.layer, self.first_row, self.pattern) = (None, None, None, None, None);
    }
}

impl CauseValue {
    /// To six significant digits.
    pub fn brief(&self) -> String {
        match self {
            Self::Number(value) => format!("{value:.5e}").parse().unwrap_or(*value).to_string(),
            Self::Text(list) if list.split(',').count() > 8 => {
                list.split_inclusive(',').take(3).chain(["..."]).collect()
            }
            other => other.to_string(),
        }
    }
}

impl fmt::Display for CauseValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}
