//! What the port's output of a step can say about a replay. `floats` and `tokens` are the two kinds of output.

use std::rc::Rc;

use super::Projection;
use crate::backend::{Matrix, NearTie};

/// A replay in f32, and what some draws of the port's kind of rounding add to it.
pub struct Replay {
    pub exact: Rc<Matrix>,
    pub noise: Vec<Rc<Matrix>>,
    /// One for each row, or none.
    pub near_ties: Rc<[NearTie]>,
}

/// What the port's output of one step says about a replay of it.
pub trait Evidence {
    /// How badly the replay fits each of the port's rows. Only differences mean anything.
    fn losses(&self, replay: &Matrix) -> Vec<f64>;

    fn loss(&self, replay: &Matrix) -> f64 {
        self.losses(replay).into_iter().sum()
    }

    /// The least difference of two losses that says anything about a value.
    fn least_gain(&self) -> f64;

    /// The sum of the squared errors, with each row weighed alike for every replay.
    fn energy(&self, replay: &Matrix) -> f64;

    fn residual(&self, replay: &Replay) -> Residual;

    /// How much of the error beside `without` some multiple of the way from there to `with` would take away.
    fn promise(&self, with: &Matrix, without: &Matrix) -> f64;

    /// The residual beside `without`, projected on the way from there to `with`.
    fn project(&self, with: &Replay, without: &Matrix) -> Projection;
}

pub struct Residual {
    /// Each row's error in units of its noise. NaN where the port has no such row, and infinite where it isn't finite.
    pub rows: Vec<f32>,
    /// Only for a step that ends in `argmax`.
    pub surprise: Option<Surprise>,
}

impl Residual {
    /// As if the port had only these rows of a float tap.
    pub fn of_rows(&self, rows: &[usize]) -> Self {
        Self { rows: rows.iter().filter_map(|&row| self.rows.get(row).copied()).collect(), surprise: None }
    }
}

/// The negative log-likelihood of the port's choices, and what a healthy port's would be.
#[derive(Clone, Copy)]
pub struct Surprise {
    pub of_port: f64,
    pub expected: f64,
}
