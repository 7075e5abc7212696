//! Says where a ported model leaves its reference, and whether that is a bug or rounding.
//!
//! Open a [`Pair`] of dumps, [`compare`] them, and [`emit`] the [`Report`]. Inside, each tap's rows are measured,
//! judged against a noise floor, cleared of capture mistakes, and the first wrong one is located.

mod align;
mod capture_mistakes;
mod ci;
mod command;
mod completions;
mod floors;
mod judge;
mod locate;
mod measure;
mod metrics;
#[doc(hidden)]
pub mod near_ties;
mod options;
mod overwrites;
mod pair;
mod render;
mod report;
#[doc(hidden)]
pub mod text;
mod words;

pub use ci::CiOptions;
pub use command::run;
pub use completions::Completions;
pub use locate::compare;
pub use metrics::{Rows, spread};
pub use options::Options;
pub use pair::{Pair, Side};
pub use render::{emit, print_error};
pub use report::{
    Advice, Agreement, ByExpert, Cause, CauseDetails, CauseValue, Choice, Details, ExpertRows, Explanation,
    FloorSource, Parting, Pattern, PrecisionSource, Report, RowKind, RowLayout, Served, SourceLine, Status, Step,
    StepDetails, Steps, TapFloor, TapReport, Tested, Trigger, TriggerKind, Verdict,
};
