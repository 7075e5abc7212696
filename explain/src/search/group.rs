//! Looks for the mistakes that reproduce one group of steps, and hands on only those that pass the proof.

use std::rc::Rc;

use super::fit::{Fitter, Trial};
use super::guesses::Hints;
use super::jumps::jumps;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Hypothesis, Scoped};
use crate::proof::Claim;
use crate::proof::thresholds::{SURELY_WRONG_ROW, Z_SCORE};
use crate::residuals::{Noise, Residuals};

pub enum Found {
    Proved(Candidates),
    /// Each of these reproduces the steps, and the dump can't tell them apart.
    Tied(Vec<Rc<Hypothesis>>),
    Nothing,
}

pub struct Group<'a> {
    pub residuals: &'a Residuals<'a>,
    pub steps: &'a [usize],
    /// The mistakes that were found earlier.
    pub known: &'a Candidates,
    /// Whether the steps' error is known to be more than noise.
    pub is_wrong: bool,
}

impl Group<'_> {
    pub fn search(&self) -> Found {
        match self.attempt(false) {
            Found::Nothing if self.is_wrong => self.attempt(true),
            found => found,
        }
    }

    fn attempt(&self, is_thorough: bool) -> Found {
        let ranked = self.rank(Candidates::HEALTHY, is_thorough);
        let Some(best) = ranked.first() else { return Found::Nothing };
        if self.is_proved(&Candidates::of(best)) {
            return self.against_rivals(best, &ranked[1..]);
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
                return if self.has_tied_member(&set) { Found::Nothing } else { Found::Proved(set) };
            }
        }
        Found::Nothing
    }

    fn is_decoding(&self) -> bool {
        self.residuals.step(self.steps[0]).to.decode
    }

    /// Those that are not in `set` yet.
    fn hypotheses(&self, set: &Candidates) -> Vec<Scoped> {
        // Decode steps are searched after a healthy prompt, so under their noise only a mistake that spares it can hide.
        let must_spare_prompt = !self.is_wrong && self.is_decoding();
        let mut all = self.residuals.replays.hypotheses(self.steps);
        all.retain(|Scoped { hypothesis, .. }| {
            let traits = hypothesis.traits;
            !traits.is_overflow && (traits.spares_prompt || !must_spare_prompt) && !set.has(&hypothesis.key)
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
        let guesses: Vec<_> = self.hypotheses(set).iter().map(|scoped| hints.guesses(scoped)).collect();
        let replays = guesses.iter().map(Vec::len).sum::<usize>() as f64;
        let cost_of_each: f64 = self.steps.iter().map(|&step| self.residuals.step(step).cost).sum();
        if is_thorough && !budget::allows_thorough_search(replays * cost_of_each) {
            return Vec::new();
        }

        let (mut fitter, before) =
            (Fitter::new(self.residuals, self.steps, &base), self.residuals.loss(self.steps, &base));
        let mut ranked: Vec<Trial> = guesses.into_iter().filter_map(|guesses| fitter.best_of(guesses)).collect();
        ranked.retain(|trial| trial.loss != before && trial.loss.is_finite());
        ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        if ranked.first().is_some_and(|best| self.is_worth_refining(&best.candidate, &base)) {
            for trial in ranked.iter_mut().take(budget::FINALISTS) {
                *trial = fitter.refine(trial.clone());
                fitter.to_beat = fitter.to_beat.min(trial.loss);
            }
            ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        }
        ranked.into_iter().filter(|trial| trial.loss < before).map(|trial| trial.candidate).collect()
    }

    /// It isn't where the steps look healthy and even the best fit is chance.
    fn is_worth_refining(&self, best: &Candidate, base: &Candidates) -> bool {
        let is_wrong =
            |&step: &usize| self.residuals.residual(step, base, Noise::Own).is_some_and(|left| left.excess() > 1.0);
        if self.steps.iter().any(is_wrong) {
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

    fn against_rivals(&self, best: &Candidate, rivals: &[Candidate]) -> Found {
        let tied = [vec![best.clone()], self.unbeaten(&Candidates::of(best), 0, rivals)].concat();
        if tied.len() == 1 {
            return Found::Proved(Candidates(tied));
        }
        // A free value can be set so as to do exactly what a plainer mistake does, and is then no rival.
        for plain in tied.iter().filter(|plain| !plain.has_value()) {
            let mut others = tied.iter().filter(|other| other.key() != plain.key());
            if others.all(|other| other.has_value() && self.is_the_same_function(other, plain)) {
                return Found::Proved(Candidates::of(plain));
            }
        }
        Found::Tied(tied.into_iter().map(|one| one.hypothesis).collect())
    }

    fn is_the_same_function(&self, one: &Candidate, other: &Candidate) -> bool {
        self.residuals.project(self.steps, &self.known.with(one), &self.known.with(other), Noise::Own).is_blank()
    }

    /// Each member of a set must beat whatever else could stand in its place.
    fn has_tied_member(&self, set: &Candidates) -> bool {
        (0..set.0.len()).any(|member| !self.unbeaten(set, member, &self.rank(&set.without(member), false)).is_empty())
    }

    fn unbeaten(&self, set: &Candidates, member: usize, rivals: &[Candidate]) -> Vec<Candidate> {
        let claim = self.claim(set, member);
        let rivals = rivals.iter().filter(|rival| rival.key() != set.0[member].key()).take(budget::FINALISTS);
        rivals.filter(|rival| !claim.beats(rival)).cloned().collect()
    }
}
