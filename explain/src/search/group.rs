//! Looks for the mistakes that reproduce one group of steps, and hands on only those that pass the proof.

use std::rc::Rc;

use super::first_rows::{FirstRows, not_refuted};
use super::fit::{Fitter, Trial};
use super::guesses::Hints;
use super::jumps::jumps;
use super::same_function::Replayed;
use super::shortlist::shortlist;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Hypothesis, Scoped};
use crate::proof::Claim;
use crate::proof::thresholds::{LEFT_BY_NO_LOOK_ALIKE, SURELY_WRONG_ROW, Z_SCORE};
use crate::residuals::{Noise, Residuals};

pub enum Found {
    Proved(Candidates),
    /// Each of these reproduces the steps, and the dump can't tell them apart.
    Tied(Vec<Rc<Hypothesis>>),
    Nothing,
}

#[derive(Clone, Copy)]
pub struct Group<'a> {
    residuals: &'a Residuals<'a>,
    steps: &'a [usize],
    /// The mistakes that were found earlier.
    known: &'a Candidates,
    /// Whether the steps' error is known to be more than noise.
    is_wrong: bool,
    /// The same steps on ever more of their first rows, where a guess can be refuted cheaply.
    shorter: &'a [Residuals<'a>],
    tries_rare: bool,
}

impl<'a> Group<'a> {
    pub fn new(residuals: &'a Residuals<'a>, steps: &'a [usize], known: &'a Candidates, is_wrong: bool) -> Self {
        Self { residuals, steps, known, is_wrong, shorter: &[], tries_rare: false }
    }
}

impl Group<'_> {
    /// Tries the common hypotheses, then the rare ones too, then every value.
    pub fn search(&self) -> Found {
        let backends = FirstRows::ladder(self.residuals, self.steps);
        let shorter: Vec<Residuals> = backends.iter().map(FirstRows::residuals).collect();
        let common = Group { shorter: &shorter, ..*self };
        let all = Group { tries_rare: true, ..common };
        let mut found = common.climb();
        if self.is_wrong && !self.fits_closely(&found) && self.has_rare_hypotheses() {
            found = all.climb();
        }
        match found {
            Found::Nothing if self.is_wrong => all.attempt(true),
            found => found,
        }
    }

    /// A costly step is searched on ever more of its rows, until a mistake is found that holds on all of them.
    fn climb(&self) -> Found {
        for (rung, residuals) in self.shorter.iter().enumerate().filter(|_| self.is_wrong) {
            let found = Group { residuals, shorter: &self.shorter[..=rung], ..*self }.only_mistake();
            if let Some(proved) = found.and_then(|candidate| self.proved_again(candidate)) {
                return Found::Proved(Candidates::of(&proved));
            }
        }
        self.attempt(false)
    }

    fn fits_closely(&self, found: &Found) -> bool {
        matches!(found, Found::Proved(set) if self.energy(set) <= LEFT_BY_NO_LOOK_ALIKE * self.energy(Candidates::HEALTHY))
    }

    fn has_rare_hypotheses(&self) -> bool {
        self.residuals.replays.hypotheses(self.steps).iter().any(|scoped| scoped.hypothesis.traits.is_rare)
    }

    /// The one mistake that is proved on these rows, at its roundest value.
    fn only_mistake(&self) -> Option<Candidate> {
        self.shows_error(self.known).then_some(())?;
        let Found::Proved(Candidates(mut proved)) = self.best_alone(&self.rank(Candidates::HEALTHY, false)) else {
            return None;
        };
        let fitter = Fitter::new(self.residuals, self.steps, self.known);
        Some(fitter.simplify(fitter.trial(proved.pop()?)))
    }

    /// Its rivals were beaten on fewer rows. Those that were the same mistake there must be so here too.
    fn proved_again(&self, candidate: Candidate) -> Option<Candidate> {
        let replayed = Replayed { residuals: self.residuals, steps: self.steps, base: self.known };
        let stays_the_same = |synonym: &Candidate| replayed.matching(synonym, &candidate).is_some();
        (self.is_proved(&Candidates::of(&candidate)) && candidate.synonyms.iter().all(stays_the_same))
            .then_some(candidate)
    }

    fn best_alone(&self, ranked: &[Candidate]) -> Found {
        match ranked.first().map(Candidates::of).filter(|best| self.is_proved(best)) {
            Some(best) => match self.against_rivals(&best, 0, ranked) {
                Ok(plainest) => Found::Proved(Candidates::of(&plainest)),
                Err(tied) => Found::Tied(tied),
            },
            None => Found::Nothing,
        }
    }

    pub fn attempt(&self, is_thorough: bool) -> Found {
        let ranked = self.rank(Candidates::HEALTHY, is_thorough);
        if let found @ (Found::Proved(_) | Found::Tied(_)) = self.best_alone(&ranked) {
            return found;
        }
        // A step that blows up is chaotic, and any second mistake would take some of what is left.
        let blows_up = self.steps.iter().any(|&step| self.residuals.replays.first_non_finite(step).is_some());
        if !self.is_wrong || is_thorough || blows_up {
            return Found::Nothing;
        }
        for starter in ranked.iter().take(budget::SET_STARTERS).map(Candidates::of) {
            if self.energy(&starter) < budget::LEFT_BY_A_STARTER * self.energy(Candidates::HEALTHY)
                && let Some(set) = self.grow(starter)
            {
                return self.without_ties(set).map_or(Found::Nothing, Found::Proved);
            }
        }
        Found::Nothing
    }

    fn is_decoding(&self) -> bool {
        self.residuals.step(self.steps[0]).to.decode
    }

    fn finalists(&self) -> usize {
        budget::finalists(self.residuals.replays.hypotheses(self.steps).len())
    }

    /// Those that are not in `set` yet.
    fn hypotheses(&self, set: &Candidates) -> Vec<Scoped> {
        // Decode steps are searched after a healthy prompt, so under their noise only a mistake that spares it can hide.
        let must_spare_prompt = !self.is_wrong && self.is_decoding();
        let mut all = self.residuals.replays.hypotheses(self.steps);
        all.retain(|Scoped { hypothesis, .. }| {
            let traits = hypothesis.traits;
            let is_due = (self.tries_rare || !traits.is_rare) && (traits.spares_prompt || !must_spare_prompt);
            is_due && !traits.is_overflow && !set.has(&hypothesis.key)
        });
        all
    }

    fn hints(&self, set: &Candidates, is_thorough: bool) -> Hints {
        let errors = self.row_errors(&self.known.and(set));
        // Beside a mistake that is only roughly fitted, every row may look wrong.
        let rows_tell = set.0.is_empty() && !self.is_decoding();
        Hints {
            context: self.residuals.step(self.steps[0]).context,
            jumps: jumps(&errors),
            wrong_row: errors.iter().position(|&error| rows_tell && error > SURELY_WRONG_ROW),
            is_thorough,
        }
    }

    /// The root mean square of each row's errors over the steps that have as many rows as the first.
    fn row_errors(&self, mistakes: &Candidates) -> Vec<f32> {
        let all: Option<Vec<_>> =
            self.steps.iter().map(|&step| self.residuals.residual(step, mistakes, Noise::Own)).collect();
        let mut all = all.unwrap_or_default();
        let rows = all.first().map_or(0, |first| first.rows.len());
        all.retain(|residual| residual.rows.len() == rows);
        let squares = |row: usize| all.iter().map(|residual| residual.rows[row].powi(2)).sum::<f32>();
        (0..rows).map(|row| (squares(row) / all.len() as f32).sqrt()).collect()
    }

    /// Each hypothesis at its best fit on top of `set`, best first, if that is better than nothing.
    fn rank(&self, set: &Candidates, is_thorough: bool) -> Vec<Candidate> {
        let (base, hints) = (self.known.and(set), self.hints(set, is_thorough));
        let progress = &self.residuals.replays.progress;
        let hypotheses = shortlist(self.residuals, self.steps, &base, self.hypotheses(set));
        let guesses: Vec<_> = hypotheses.iter().map(|scoped| hints.guesses(scoped)).collect();
        let replays = guesses.iter().map(Vec::len).sum::<usize>() as f64;
        let cost_of_each: f64 = self.steps.iter().map(|&step| self.residuals.step(step).cost).sum();
        if is_thorough && !budget::allows_thorough_search(replays * cost_of_each) {
            return Vec::new();
        }

        let guesses = self.shorter.iter().fold(guesses, |guesses, rows| not_refuted(rows, self.steps, &base, guesses));

        let (mut fitter, before) =
            (Fitter::new(self.residuals, self.steps, &base), self.residuals.loss(self.steps, &base));
        let mut ranked: Vec<Trial> = progress
            .over(self.stage("trying hypotheses"), guesses.into_iter())
            .filter_map(|guesses| fitter.best_of(guesses))
            .collect();
        ranked.retain(|trial| trial.loss != before && trial.loss.is_finite());
        ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        if ranked.first().is_some_and(|best| self.is_worth_refining(&best.candidate, &base)) {
            for trial in progress.over(self.stage("fitting values"), ranked.iter_mut().take(self.finalists())) {
                *trial = fitter.refine(trial.clone());
                fitter.to_beat = fitter.to_beat.min(trial.loss);
            }
            ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        }
        ranked.into_iter().filter(|trial| trial.loss < before).map(|trial| trial.candidate).collect()
    }

    fn stage(&self, work: &str) -> String {
        let step = self.residuals.step(self.steps[0]);
        format!("{work} on {} rows of {}", step.context, step.to)
    }

    fn shows_error(&self, mistakes: &Candidates) -> bool {
        let left = |&step: &usize| self.residuals.residual(step, mistakes, Noise::Own);
        self.steps.iter().filter_map(left).any(|left| left.excess() > 1.0)
    }

    /// It isn't where the steps look healthy and even the best fit is chance.
    fn is_worth_refining(&self, best: &Candidate, base: &Candidates) -> bool {
        if self.shows_error(base) {
            return true;
        }
        self.residuals.project(self.steps, &base.with(best), base, Noise::Healthy).z_score()
            > budget::PROMISING_SHARE * Z_SCORE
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

    fn energy(&self, set: &Candidates) -> f64 {
        self.residuals.energy(self.steps, &self.known.and(set))
    }

    fn claim<'c>(&'c self, set: &'c Candidates, member: usize) -> Claim<'c> {
        Claim::new(self.residuals, self.steps, &set.0[member], self.known.and(&set.without(member)))
    }

    fn leaves_only_rounding(&self, set: &Candidates) -> bool {
        Claim::leaves_only_rounding(self.residuals, self.steps, self.known, &self.known.and(set))
    }

    fn is_proved(&self, set: &Candidates) -> bool {
        let each_is_there = (0..set.0.len()).all(|member| self.claim(set, member).signature_is_there());
        !set.0.is_empty() && each_is_there && self.leaves_only_rounding(set)
    }

    /// One member of a set must beat each of its `rivals`, except those that are the same mistake in other words.
    /// Gives the plainest words for it, or else the hypotheses that tie.
    fn against_rivals(
        &self,
        set: &Candidates,
        member: usize,
        rivals: &[Candidate],
    ) -> Result<Candidate, Vec<Rc<Hypothesis>>> {
        let (best, claim) = (&set.0[member], self.claim(set, member));
        let rivals = rivals.iter().filter(|rival| rival.key() != best.key()).take(self.finalists());
        let mut tied = vec![best];
        tied.extend(rivals.filter(|rival| !claim.beats(rival)));

        // One without a value goes first, since the others' values can be set to match it and not the other way round.
        let anchor = tied.iter().copied().find(|one| !one.has_value()).unwrap_or(best);
        let replayed =
            Replayed { residuals: self.residuals, steps: self.steps, base: &self.known.and(&set.without(member)) };
        let mut wordings = vec![anchor.clone()];
        for other in tied.iter().filter(|other| other.key() != anchor.key()) {
            match replayed.matching(other, anchor) {
                Some(same) => wordings.push(same),
                None => return Err(tied.iter().map(|one| one.hypothesis.clone()).collect()),
            }
        }
        wordings.sort_by_key(|same| (same.has_value(), same.hypothesis.traits.plainness));
        let plainest = wordings.remove(0);
        Ok(Candidate { synonyms: wordings, ..plainest })
    }

    /// Each member of a set must beat whatever else could stand in its place.
    fn without_ties(&self, mut set: Candidates) -> Option<Candidates> {
        for member in 0..set.0.len() {
            set.0[member] = self.against_rivals(&set, member, &self.rank(&set.without(member), false)).ok()?;
        }
        Some(set)
    }
}
