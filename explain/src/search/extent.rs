//! Carries a mistake that was proved in some steps to all the others: where it is, and its best value over them.

use std::collections::BTreeSet;

use super::fit::Fitter;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates};
use crate::proof::Claim;
use crate::proof::thresholds::{LAYER_ODDS, SPOILT, Z_SCORE};
use crate::residuals::{Noise, Residuals};

/// A mistake, and the steps that have it.
#[derive(Clone)]
pub struct Finding {
    pub candidate: Candidate,
    /// In order.
    pub steps: Vec<usize>,
}

pub struct Extent<'a> {
    pub residuals: &'a Residuals<'a>,
    /// The steps to look at.
    pub among: &'a [usize],
    /// The other mistakes that were found.
    pub others: &'a Candidates,
}

/// What one step says about a mistake in its `layers`.
struct Tested {
    step: usize,
    layers: BTreeSet<usize>,
    z_score: f64,
    log_odds: f64,
}

impl Extent<'_> {
    /// `proved` has the steps that showed the mistake.
    pub fn of(&self, proved: &Finding) -> Finding {
        let plainest = self.fitted(proved);
        self.wider_synonym(proved, &plainest).map_or(plainest, |wider| self.fitted(&wider))
    }

    /// Two mistakes can be one in some layers and differ in others: a switch that is flipped, and one that is always off.
    /// Under much noise those other layers may look healthy, so the plainest words give way to a synonym that shows there.
    fn wider_synonym(&self, proved: &Finding, plainest: &Finding) -> Option<Finding> {
        if Claim::new(self.residuals, &plainest.steps, &plainest.candidate, self.others.clone()).is_no_look_alike() {
            return None;
        }
        let has_layers = |step: &&usize| !self.residuals.step(**step).layers.is_empty();
        let others = || self.among.iter().filter(has_layers).filter(|step| !plainest.steps.contains(step));
        let synonyms = proved.candidate.synonyms.iter().filter(|synonym| synonym.layers.is_some());
        let mut findings = synonyms.map(|synonym| Finding { candidate: synonym.clone(), steps: proved.steps.clone() });
        findings.find(|finding| {
            let mut tested = others().filter_map(|&step| self.test(finding, step));
            tested.any(|test| test.z_score >= Z_SCORE && test.log_odds > LAYER_ODDS)
        })
    }

    fn fitted(&self, proved: &Finding) -> Finding {
        let (finding, clearest) = self.locate(proved);
        if !finding.candidate.has_value() && finding.candidate.hypothesis.forms.is_empty() {
            return finding;
        }
        let fitter = Fitter::new(self.residuals, &clearest, self.others);
        let needs_no_fit = !budget::is_cheap(self.residuals.step(clearest[0])) && fitter.is_settled(&finding.candidate);
        let trial = fitter.trial(finding.candidate.clone());
        let refitted = fitter.simplify(if needs_no_fit { trial } else { fitter.refine(trial) });
        if refitted.setting == finding.candidate.setting {
            return finding;
        }
        self.locate(&Finding { candidate: refitted, steps: proved.steps.clone() }).0
    }

    /// The finding, and the few steps that show it most clearly.
    fn locate(&self, proved: &Finding) -> (Finding, Vec<usize>) {
        let stage = format!("finding the layers of {}", proved.candidate.hypothesis.wording.id);
        let steps = self.residuals.replays.progress.over(stage, self.among.iter());
        let tested: Vec<Tested> = steps.filter_map(|&step| self.test(proved, step)).collect();
        let chosen = likeliest_steps(&tested.iter().map(|test| test.log_odds).collect::<Vec<_>>());
        let mut present: Vec<&Tested> =
            tested.iter().zip(chosen).filter(|(_, is_in)| *is_in).map(|(test, _)| test).collect();
        if present.is_empty() {
            return (proved.clone(), proved.steps.clone());
        }
        let mut layers: BTreeSet<usize> = present.iter().flat_map(|test| &test.layers).copied().collect();
        // A step may also run an earlier layer for what that hands on. The earlier layer's own step speaks for it.
        let own = |test: &Tested| self.residuals.step(test.step).layers.clone();
        let is_cleared =
            |layer: &usize| tested.iter().any(|test| own(test).contains(layer) && test.layers.contains(layer));
        layers.retain(|layer| present.iter().any(|test| own(test).contains(layer)) || !is_cleared(layer));
        let candidate = proved.candidate.in_layers(proved.candidate.layers.is_some().then_some(layers));
        let finding = Finding { candidate, steps: present.iter().map(|test| test.step).collect() };

        present.sort_by(|a, b| b.z_score.total_cmp(&a.z_score));
        present.truncate(budget::refitting_steps(self.residuals.step(present[0].step)));
        (finding, present.iter().map(|test| test.step).collect())
    }

    /// `None` if the mistake can't be in the step, or changes nothing there.
    fn test(&self, proved: &Finding, step: usize) -> Option<Tested> {
        let (replays, candidate) = (&self.residuals.replays, &proved.candidate);
        let mut layers = replays.scope(step, candidate)?;
        if let Some(found) = &candidate.layers {
            // Within a step that proved the mistake, the search has settled the layers already.
            let settled: BTreeSet<usize> =
                proved.steps.iter().filter_map(|&step| replays.scope(step, candidate)).flatten().collect();
            layers.retain(|layer| found.contains(layer) || !settled.contains(layer));
        }
        let with = self.others.with(&candidate.in_layers(candidate.layers.is_some().then(|| layers.clone())));
        let projection = self.residuals.project(&[step], &with, self.others, Noise::Healthy);
        if projection.is_blank() {
            return None;
        }
        // A mistake that blows up makes its own rows count for nothing, so the projection can't rule it out.
        let is_ruled_out = self.residuals.share_left(&[step], &with, self.others) > SPOILT;
        let log_odds = if is_ruled_out { f64::NEG_INFINITY } else { projection.log_odds() };
        Some(Tested { step, layers, z_score: projection.z_score(), log_odds })
    }
}

/// Given each step's odds, the likeliest of: all steps, one unbroken run of them, or just the clear ones.
fn likeliest_steps(log_odds: &[f64]) -> Vec<bool> {
    let count = log_odds.len();
    let mut best: Vec<bool> = log_odds.iter().map(|&odds| odds > LAYER_ODDS).collect();
    let mut best_odds: f64 = log_odds.iter().map(|odds| (odds - LAYER_ODDS).max(0.0)).sum();
    for first in 0..count {
        for end in first + 1..=count {
            let prior = if end - first == count { LAYER_ODDS } else { 0.0 };
            let odds = prior + log_odds[first..end].iter().sum::<f64>();
            if odds > best_odds {
                best = (0..count).map(|step| (first..end).contains(&step)).collect();
                best_odds = odds;
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::likeliest_steps;

    #[test]
    fn weak_layers_follow_the_simplest_extent() {
        assert_eq!(likeliest_steps(&[-0.5, 20.0, -1.0, 9.0]), [true; 4]);
        assert_eq!(likeliest_steps(&[-8.0, 20.0, -1.0, 9.0, -30.0]), [false, true, true, true, false]);
        assert_eq!(likeliest_steps(&[50.0, -40.0, 50.0]), [true, false, true]);
    }
}
