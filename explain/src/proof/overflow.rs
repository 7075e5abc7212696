//! Whether a port's NaN and Inf come from an overflow. An empty mask row or a division by zero makes them too.

use std::rc::Rc;

use layerbisect_dump::Precision;
use ndarray::{Array2, Axis, s};

use super::thresholds::{NEAR_OVERFLOW, OVERFLOW_ODDS};
use crate::backend::{Matrix, Observed};
use crate::hypothesis::{Candidate, Candidates, Parameter, Setting};
use crate::residuals::Residuals;

const F16_MAX: f64 = 65_504.0;

/// Halvings of the range of ceilings, which leave it a fraction of a per cent wide.
const BISECTIONS: usize = 14;

pub struct Overflow<'a> {
    pub residuals: &'a Residuals<'a>,
    pub step: usize,
    pub known: &'a Candidates,
    pub overflow: &'a Candidate,
}

impl Overflow<'_> {
    pub fn is_proved(&self) -> bool {
        let mut forms = 0..self.overflow.hypothesis.forms.len().max(1);
        forms.any(|form| self.nears_the_end_of_f16(form) || self.odds_of_a_ceiling(form) >= Some(OVERFLOW_ODDS))
    }

    fn nears_the_end_of_f16(&self, form: usize) -> bool {
        let is_near = |value: &f32| value.is_nan() || f64::from(value.abs()) * NEAR_OVERFLOW >= F16_MAX;
        self.residuals.precision == Precision::F16
            && self.replay(form, NEAR_OVERFLOW).is_some_and(|rows| rows.iter().any(is_near))
    }

    /// How much better than chance the largest values of the replay lie where the port's are lost.
    fn odds_of_a_ceiling(&self, form: usize) -> Option<f64> {
        let Observed::Floats { rows, first_row } = &**self.residuals.replays.observed(self.step)? else { return None };
        let Parameter::Scale(scale) = self.overflow.parameter() else { return None };
        let values = rows.mapv(|value| !value.is_finite());
        let by_row =
            |values: &Array2<bool>| values.map_axis(Axis(1), |row| row.iter().any(|&is_lost| is_lost)).to_vec();
        // The values of a row that is lost whole are one piece of evidence, not many.
        let is_by_value = values.outer_iter().all(|row| !row.iter().all(|&is_lost| is_lost));
        let units = |values: &Array2<bool>| if is_by_value { values.iter().copied().collect() } else { by_row(values) };
        let ports = units(&values);
        // One run of rows is what a mask or padding loses, and what attention makes of any first NaN.
        if !is_by_value && ports.chunk_by(|a, b| a == b).filter(|run| run[0]).count() < 2 {
            return None;
        }

        let count = |lost: &[bool]| lost.iter().filter(|&&is_lost| is_lost).count();
        let ([mut low, mut high], mut best) = (scale.range, 0.0_f64);
        for _ in 0..BISECTIONS {
            let middle = (low * high).sqrt();
            let replay = self.replay(form, middle).filter(|replay| replay.nrows() >= first_row + rows.nrows())?;
            let replays =
                units(&replay.slice(s![*first_row..first_row + rows.nrows(), ..]).mapv(|value| !value.is_finite()));
            best = best.max(log_odds_of_agreement(&ports, &replays));
            (low, high) = if count(&replays) < count(&ports) { (middle, high) } else { (low, middle) };
        }
        Some(best)
    }

    fn replay(&self, form: usize, number: f64) -> Option<Rc<Matrix>> {
        let overflow = self.overflow.at(Setting { number, form, choice: 0 });
        self.residuals.replays.exact(self.step, &self.known.with(&overflow))
    }
}

/// The log-likelihood ratio of two markings against independent ones. It is 0 unless the rarer marks mostly agree.
fn log_odds_of_agreement(first: &[bool], second: &[bool]) -> f64 {
    let mut table = [[0.0_f64; 2]; 2];
    for (&a, &b) in first.iter().zip(second) {
        table[usize::from(a)][usize::from(b)] += 1.0;
    }
    if table[0][1] + table[1][0] > table[0][0].min(table[1][1]) {
        return 0.0;
    }
    let expected = |a: usize, b: usize| (table[a][0] + table[a][1]) * (table[0][b] + table[1][b]) / first.len() as f64;
    let cells = [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|&(a, b)| table[a][b] > 0.0);
    cells.map(|(a, b)| table[a][b] * (table[a][b] / expected(a, b)).ln()).sum()
}
