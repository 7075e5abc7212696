//! Mistakes in how a dump was taken. They look like gross bugs, and must not be reported as the model's.

pub(crate) mod hidden_states;
mod placement;
mod storage;

use layerbisect_dump::Tap;

use crate::metrics::{sampled_error, shared_rows};
use crate::pair::View;
pub(crate) use placement::in_placement;
pub(crate) use storage::in_storage;

#[derive(Debug, Clone)]
pub(crate) struct Mistake {
    /// The taps that say nothing about the model because of it.
    pub taps: Vec<Tap>,
    pub what: String,
    pub fix: String,
}

/// Whether two tensors have no more in common than any two would.
pub(crate) fn is_unrelated(reference: &View, ours: &View) -> bool {
    distance(reference, ours) > 0.9
}

fn distance(reference: &View, ours: &View) -> f64 {
    match reference.width == ours.width {
        true => sampled_error(reference, |row| ours.piece(row, 0), shared_rows(reference, ours, usize::MAX)),
        false => f64::INFINITY,
    }
}

/// Whether another reading of a tensor brings it home: near the reference, and far nearer than it was.
fn explains(other_reading: f64, as_given: f64) -> bool {
    other_reading < 0.5 && other_reading < as_given / 3.0
}
