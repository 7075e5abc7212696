//! Whether two hypotheses are one mistake in other words, as scaling the keys and scaling the scores are.

use std::rc::Rc;

use crate::backend::Matrix;
use crate::hypothesis::{Candidate, Candidates, Parameter};
use crate::proof::thresholds::SAME_FUNCTION;
use crate::residuals::Residuals;

/// The secant method gains digits fast on a value that is nearly right already.
const ITERATIONS: usize = 4;

/// The relative change of the value from which the first slope is taken.
const FIRST_STEP: f64 = 0.01;

pub struct Replayed<'a> {
    pub residuals: &'a Residuals<'a>,
    pub steps: &'a [usize],
    /// The other mistakes.
    pub base: &'a Candidates,
}

impl Replayed<'_> {
    /// `candidate` at the value with which it computes what `target` does, if there is one. This compares two replays
    /// and not a replay with the port, so no noise blurs the answer.
    pub fn matching(&self, candidate: &Candidate, target: &Candidate) -> Option<Candidate> {
        let wanted = self.outputs(&self.base.with(target))?;
        let signature = difference(&self.outputs(self.base)?, &wanted)?;
        let miss = |candidate: &Candidate| difference(&self.outputs(&self.base.with(candidate))?, &wanted);
        let is_nothing = |miss: &[f64]| dot(miss, miss) <= SAME_FUNCTION.powi(2) * dot(&signature, &signature);

        let (mut last, mut last_miss) = (candidate.clone(), miss(candidate)?);
        let mut number = last.setting.number * (1.0 + FIRST_STEP);
        for _ in 0..ITERATIONS {
            if is_nothing(&last_miss) || !matches!(candidate.parameter(), Parameter::Scale(_)) || !number.is_normal() {
                break;
            }
            let (next, next_miss) = (last.at_number(number), miss(&last.at_number(number))?);
            let change: Vec<f64> = next_miss.iter().zip(&last_miss).map(|(next, last)| next - last).collect();
            number -= (number - last.setting.number) * dot(&next_miss, &change) / dot(&change, &change);
            (last, last_miss) = (next, next_miss);
        }
        is_nothing(&last_miss).then_some(last)
    }

    fn outputs(&self, mistakes: &Candidates) -> Option<Vec<Rc<Matrix>>> {
        self.steps.iter().map(|&step| self.residuals.replays.exact(step, mistakes)).collect()
    }
}

fn difference(a: &[Rc<Matrix>], b: &[Rc<Matrix>]) -> Option<Vec<f64>> {
    let pairs = a.iter().zip(b).flat_map(|(a, b)| a.iter().zip(b.iter()));
    a.iter().zip(b).all(|(a, b)| a.dim() == b.dim()).then(|| pairs.map(|(a, b)| f64::from(a - b)).collect())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
