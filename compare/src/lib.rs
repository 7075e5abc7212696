//! Says where a ported model leaves its reference, and whether that is a bug or rounding.
//!
//! Open a [`Pair`] of dumps, [`compare`] them, and [`emit`] the [`Report`]. Inside, each tap's rows are measured,
//! judged against a noise floor, cleared of capture mistakes, and the first wrong one is located.

mod advice;
mod capture;
mod choices;
mod ci;
mod command;
mod floors;
mod judge;
mod layout;
mod locate;
mod measure;
mod metrics;
mod options;
mod origin;
mod pair;
mod pattern;
mod render;
mod report;
mod scene;
#[doc(hidden)]
pub mod text;
mod words;

pub use advice::Advice;
pub use ci::CiOptions;
pub use command::run;
pub use floors::{FloorSource, TapFloor};
pub use layout::{RowKind, RowLayout};
pub use locate::compare;
pub use metrics::spread;
pub use options::Options;
pub use pair::{Pair, Rows, Side};
pub use pattern::Pattern;
pub use render::{emit, print_error};
pub use report::{
    Agreement, Cause, CauseValue, Choice, Explanation, Parting, PrecisionSource, Report, Status, Step, TapReport,
    Verdict,
};
