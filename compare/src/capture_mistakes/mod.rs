//! Mistakes in how a dump was taken. They look like gross bugs, and must not be reported as the model's.

mod before_the_add;
mod extra_rows;
pub(crate) mod hidden_states;
mod placement;
mod storage;

use layerbisect_dump::Tap;

pub(crate) use extra_rows::in_extra_rows;
pub(crate) use placement::{Dumps, in_placement};
pub(crate) use storage::in_storage;

#[derive(Debug, Clone)]
pub(crate) struct Mistake {
    /// The taps that say nothing about the model because of it.
    pub taps: Vec<Tap>,
    pub what: String,
    pub fix: String,
}

/// Whether another reading of a tensor brings it home: near the reference, and far nearer than it was.
fn explains(other_reading: f64, as_given: f64) -> bool {
    other_reading < 0.5 && other_reading < as_given / 3.0
}
