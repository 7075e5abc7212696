//! What a search has found, and what it has left unexplained.

use std::rc::Rc;

use super::extent::Finding;
use crate::hypothesis::{Candidates, Hypothesis};
use crate::residuals::{Noise, Residuals};

#[derive(Default)]
pub struct Findings {
    /// In the order of their first steps.
    pub named: Vec<Finding>,
    pub tie: Option<Tie>,
    /// A mistake whose signature is surely there, but too faintly to tell it from a look-alike.
    pub resemblance: Option<Finding>,
    /// The steps that were replayed, in order.
    pub examined: Vec<usize>,
    /// Those that were not, because the backend gets them wrong even for the reference.
    pub not_reproduced: Vec<usize>,
}

/// Hypotheses that fit some steps equally well.
#[derive(Clone)]
pub struct Tie {
    pub hypotheses: Vec<Rc<Hypothesis>>,
    pub first_step: usize,
}

impl Findings {
    /// The mistakes that can be replayed.
    pub fn mistakes(&self) -> Candidates {
        let candidates = self.named.iter().map(|finding| &finding.candidate);
        Candidates(candidates.filter(|candidate| !candidate.hypothesis.traits.is_overflow).cloned().collect())
    }

    /// The steps whose own error is too large even with the mistakes that were found.
    pub fn unexplained(&self, residuals: &Residuals) -> impl Iterator<Item = usize> {
        let mistakes = self.mistakes();
        self.examined.iter().copied().filter(move |&step| residuals.is_unexplained(step, &mistakes))
    }

    /// Where the error that they leave begins. Most bugs are in every layer of a kind, and the first one need not show
    /// it best. So the earlier ones are judged once more, on just the rows that are wrong in the one that does.
    pub fn start_of_unexplained(&self, residuals: &Residuals) -> Option<usize> {
        let (clear, mistakes) = (self.unexplained(residuals).next()?, self.mistakes());
        let rows = residuals.residual(clear, &mistakes, Noise::Own).map(|left| left.wrong_rows()).unwrap_or_default();
        let has_it_too = |&peer: &usize| {
            peer < clear && residuals.left(peer, &mistakes).is_some_and(|left| left.of_rows(&rows).excess() > 1.0)
        };
        Some(self.peers(residuals, clear).into_iter().find(has_it_too).unwrap_or(clear))
    }

    /// The first step that is wrong by a signature, whether or not its mistake is named.
    pub fn first_marked(&self) -> Option<usize> {
        let tied = self.tie.as_ref().map(|tie| tie.first_step);
        self.named.iter().chain(&self.resemblance).map(|finding| finding.steps[0]).chain(tied).min()
    }

    /// Sets aside the mistakes that don't stand, and keeps the first as a resemblance. Returns whether all stand.
    pub fn keep_as_named(&mut self, stands: impl Fn(&Finding) -> bool) -> bool {
        let is_faint = |finding: &mut Finding| !finding.candidate.hypothesis.traits.is_overflow && !stands(finding);
        let faint: Vec<Finding> = self.named.extract_if(.., is_faint).collect();
        let do_all_stand = faint.is_empty();
        self.resemblance = self.resemblance.take().into_iter().chain(faint).min_by_key(|finding| finding.steps[0]);
        do_all_stand
    }

    /// The examined steps of this one's kind.
    pub fn peers(&self, residuals: &Residuals, step: usize) -> Vec<usize> {
        peers_among(&self.examined, residuals, step)
    }
}

pub fn peers_among(steps: &[usize], residuals: &Residuals, step: usize) -> Vec<usize> {
    let kind = residuals.step(step).kind;
    steps.iter().copied().filter(|&other| residuals.step(other).kind == kind).collect()
}
