//! Names the bug in a port by reproducing it. `docs/explain.md` gives the method.
//!
//! A [`Backend`] cuts the forward into steps and replays them. From there data flows one way: the replays give
//! `residuals`, the `search` fits hypotheses to them, the `proof` decides which may be named, and the `report` puts
//! that into words. What the search may cost is in `budget`.

mod backend;
mod budget;
mod exact;
mod hypothesis;
mod port;
mod progress;
mod proof;
mod report;
mod residuals;
mod search;
#[cfg(test)]
mod synthetic;
mod worded;

pub use backend::{Backend, Draw, Gains, Matrix, NearTie, Observed, Pattern, Step, StepInputs, TOP_LOGITS};
pub use exact::ExactCauses;
pub use hypothesis::{
    Candidate, Candidates, Hypothesis, Offset, Parameter, RowCount, Scale, Scoped, Setting, Traits, Wording,
};
pub use port::Port;
pub use progress::Progress;
pub use report::{Repro, exact_cause, needs_replays, out_of_time};
pub use search::{Diagnosis, diagnose, is_rounding};
pub use worded::Worded;
