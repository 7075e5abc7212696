//! Looks for several mistakes in one step.

use super::{Found, Group};
use crate::budget;
use crate::hypothesis::Candidates;
use crate::search::fit::Fitter;

impl Group<'_> {
    /// Several mistakes that reproduce the steps together.
    pub(super) fn set(&self) -> Found {
        // A step that blows up is chaotic, and any second mistake would take some of what is left.
        if self.steps.iter().any(|&step| self.residuals.replays.first_non_finite(step).is_some()) {
            return Found::Nothing;
        }
        let ranked = self.rank(Candidates::HEALTHY, false);
        for (place, starter) in ranked.iter().take(budget::SET_STARTERS).enumerate() {
            // The same mistake in other words would grow into the same set.
            if ranked[..place].iter().any(|earlier| self.reworded(starter, earlier).is_some()) {
                continue;
            }
            let starter = Candidates::of(starter);
            if self.energy(&starter) < budget::LEFT_BY_A_STARTER * self.energy(Candidates::HEALTHY)
                && let Some(set) = self.grow(starter)
            {
                return self.without_ties(set).map_or(Found::Nothing, Found::Proved);
            }
        }
        Found::Nothing
    }

    /// Adds the best further mistake until the steps are reproduced, fitting the earlier ones again beside it.
    fn grow(&self, mut set: Candidates) -> Option<Candidates> {
        while set.0.len() < budget::MOST_MISTAKES {
            let before = self.energy(&set);
            set.0.push(self.rank(&set, false).into_iter().next()?);
            for member in (0..set.0.len()).cycle().take(2 * set.0.len()) {
                let others = self.known.and(&set.without(member));
                let fitter = Fitter::new(self.residuals, self.steps, &others);
                set.0[member] = fitter.refine(fitter.trial(set.0[member].clone())).candidate;
            }
            if self.leaves_only_rounding(&set) {
                while let Some(idle) = (0..set.0.len()).find(|&member| !self.claim(&set, member).signature_is_there()) {
                    set = set.without(idle);
                }
                return self.is_proved(&set).then_some(set);
            }
            if self.energy(&set) > budget::LEFT_BY_A_MEMBER * before {
                break;
            }
        }
        None
    }

    /// Each member of a set must beat whatever else could stand in its place.
    fn without_ties(&self, mut set: Candidates) -> Option<Candidates> {
        for member in 0..set.0.len() {
            set.0[member] = self.against_rivals(&set, member, &self.rank(&set.without(member), false)).ok()?;
        }
        Some(set)
    }
}
