//! Looks for the mistakes that reproduce one group of steps, and hands on only those that pass the proof.

mod ranking;
mod sets;

use std::rc::Rc;

use super::first_rows::FirstRows;
use super::fit::Fitter;
use super::same_function::Replayed;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Hypothesis, Parameter, Scoped, Setting};
use crate::proof::Claim;
use crate::proof::thresholds::LEFT_BY_NO_LOOK_ALIKE;
use crate::residuals::{Noise, Residuals};

pub enum Found {
    Proved(Candidates),
    /// Each of these reproduces the steps, and the dump can't tell them apart.
    Tied(Vec<Rc<Hypothesis>>),
    /// The best fit to steps that look healthy, which has failed the proof.
    Closest(Candidate),
    Nothing,
}

impl Found {
    fn is_rare(&self) -> bool {
        match self {
            Self::Proved(set) => set.0.iter().all(|candidate| candidate.hypothesis.traits.is_rare),
            Self::Tied(hypotheses) => hypotheses.iter().all(|hypothesis| hypothesis.traits.is_rare),
            Self::Closest(_) | Self::Nothing => false,
        }
    }

    fn or_else(self, search: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::Nothing) { search() } else { self }
    }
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
    /// Fewer rows still, on which most of many hypotheses can be dropped.
    glance: Option<&'a Residuals<'a>>,
    tries_rare: bool,
    /// Whether sets of mistakes and every value are left untried.
    is_brief: bool,
}

impl<'a> Group<'a> {
    pub fn new(residuals: &'a Residuals<'a>, steps: &'a [usize], known: &'a Candidates, is_wrong: bool) -> Self {
        Self { residuals, steps, known, is_wrong, shorter: &[], glance: None, tries_rare: false, is_brief: false }
    }

    /// For a step of a kind on which a whole search has failed. Only a faint mistake may show better here.
    pub fn brief(self) -> Self {
        Self { is_brief: self.has_many_hypotheses(), ..self }
    }
}

impl Group<'_> {
    /// Tries one mistake, then sets of them, then every value, and last the hypotheses with many values.
    pub fn search(&self) -> Found {
        let backends = FirstRows::ladder(self.residuals, self.steps);
        let shorter: Vec<Residuals> = backends.iter().map(FirstRows::residuals).collect();
        let is_worth_a_glance = !shorter.is_empty() && self.is_wrong && self.has_many_hypotheses();
        let fewest = is_worth_a_glance.then(|| FirstRows::glance(self.residuals, self.steps, self.known)).flatten();
        let glance = fewest.as_ref().map(FirstRows::residuals);
        let common = Group { shorter: &shorter, glance: glance.as_ref(), ..*self };
        let found = common.then_with_rare(Group::climb);
        if !self.is_wrong {
            let closest = || common.rank(Candidates::HEALTHY, false).into_iter().next();
            return found.or_else(|| closest().map_or(Found::Nothing, Found::Closest));
        }
        if self.is_brief {
            return found;
        }
        // Two common mistakes that fit closely are likelier than a rare one that doesn't.
        if found.is_rare() && !self.fits_closely(&found) {
            return Some(common.set()).filter(|set| self.fits_closely(set)).unwrap_or(found);
        }
        found
            .or_else(|| common.then_with_rare(Group::set))
            .or_else(|| Group { tries_rare: true, ..common }.alone(true))
            .or_else(|| self.fitted_by_backend().unwrap_or(Found::Nothing))
    }

    /// A common mistake that fits loosely may be a part of a rare one, even in steps that had looked healthy.
    fn then_with_rare(&self, search: impl Fn(&Self) -> Found) -> Found {
        match search(self) {
            Found::Nothing if !self.is_wrong => Found::Nothing,
            found if self.fits_closely(&found) || !self.has_rare_hypotheses() => found,
            _ => search(&Group { tries_rare: true, ..*self }),
        }
    }

    /// With so many values, a hypothesis has no rivals and can mimic much. So it must fit closely.
    fn fitted_by_backend(&self) -> Option<Found> {
        let (replays, step) = (&self.residuals.replays, self.steps[0]);
        let rows = self.residuals.residual(step, self.known, Noise::Own)?.wrong_rows();
        if rows.is_empty() || replays.progress.must_stop() {
            return None;
        }
        let fitted = |Scoped { hypothesis, layers }: Scoped| {
            replays.progress.begin(self.stage(&format!("fitting {}", hypothesis.wording.id)), 1);
            let known = replays.acting_in(step, self.known);
            let fitted = replays.backend.fit_values(step, &known, &hypothesis.key, &rows)?;
            let set = Candidates::of(&Candidate::new(fitted.into(), Setting::default(), layers));
            self.is_proved(&set).then_some(Found::Proved(set)).filter(|found| self.fits_closely(found))
        };
        let all = self.hypotheses(Candidates::HEALTHY).into_iter();
        all.filter(|scoped| matches!(scoped.hypothesis.parameter, Parameter::Fitted)).find_map(fitted)
    }

    /// A costly step is searched on ever more of its rows, until a mistake is found that holds on all of them.
    fn climb(&self) -> Found {
        for (rung, residuals) in self.shorter.iter().enumerate().filter(|_| self.is_wrong) {
            let found = Group { residuals, shorter: &self.shorter[..=rung], ..*self }.only_mistake();
            if let Some(proved) = found.and_then(|candidate| self.proved_again(candidate)) {
                return Found::Proved(Candidates::of(&proved));
            }
        }
        self.alone(false)
    }

    fn fits_closely(&self, found: &Found) -> bool {
        matches!(found, Found::Proved(set) if self.leaves_little(set))
    }

    fn leaves_little(&self, set: &Candidates) -> bool {
        self.energy(set) <= LEFT_BY_NO_LOOK_ALIKE * self.energy(Candidates::HEALTHY)
    }

    fn has_many_hypotheses(&self) -> bool {
        self.residuals.replays.hypotheses(self.steps).len() > budget::FEW_HYPOTHESES
    }

    fn has_rare_hypotheses(&self) -> bool {
        self.residuals.replays.hypotheses(self.steps).iter().any(|scoped| scoped.hypothesis.traits.is_rare)
    }

    /// The one mistake that is proved on these rows, at its roundest value.
    fn only_mistake(&self) -> Option<Candidate> {
        self.shows_error(self.known).then_some(())?;
        let Found::Proved(Candidates(mut proved)) = self.alone(false) else {
            return None;
        };
        let fitter = Fitter::new(self.residuals, self.steps, self.known);
        Some(fitter.simplify(fitter.trial(proved.pop()?)))
    }

    /// Its rivals were beaten on fewer rows. Those that were the same mistake there must be so here too.
    fn proved_again(&self, candidate: Candidate) -> Option<Candidate> {
        let stays_the_same = |synonym: &Candidate| self.reworded(synonym, &candidate).is_some();
        (self.is_proved(&Candidates::of(&candidate)) && candidate.synonyms.iter().all(stays_the_same))
            .then_some(candidate)
    }

    /// One mistake that reproduces the steps.
    pub fn alone(&self, is_thorough: bool) -> Found {
        let ranked = self.rank(Candidates::HEALTHY, is_thorough);
        match self.proved_wording(&ranked) {
            Some(best) => match self.against_rivals(&best, 0, &ranked) {
                Ok(plainest) => Found::Proved(Candidates::of(&plainest)),
                // A tie fails the port as a name does, but is not tested again.
                Err(tied) if self.is_wrong || self.claim(&best, 0).is_no_chance() => Found::Tied(tied),
                Err(_) => Found::Nothing,
            },
            None => Found::Nothing,
        }
    }

    /// The best mistake, in words that pass the proof. Those that compute the same may round otherwise: a weight that
    /// is stored with 1 taken off loses bits, and one to which no 1 is added does not.
    fn proved_wording(&self, ranked: &[Candidate]) -> Option<Candidates> {
        let (best, others) = ranked.split_first()?;
        let worth_trying = if self.leaves_little(&Candidates::of(best)) { self.finalists() } else { 0 };
        let synonyms = others.iter().take(worth_trying).filter_map(|other| self.reworded(other, best));
        std::iter::once(best.clone()).chain(synonyms).map(|same| Candidates::of(&same)).find(|set| self.is_proved(set))
    }

    /// `other` at the value with which it computes what `mistake` does, if there is one.
    fn reworded(&self, other: &Candidate, mistake: &Candidate) -> Option<Candidate> {
        Replayed { residuals: self.residuals, steps: self.steps, base: self.known }.matching(other, mistake)
    }

    fn stage(&self, work: &str) -> String {
        let step = self.residuals.step(self.steps[0]);
        format!("{work} on {} rows of {}", step.context, step.to)
    }

    fn shows_error(&self, mistakes: &Candidates) -> bool {
        let left = |&step: &usize| self.residuals.residual(step, mistakes, Noise::Own);
        self.steps.iter().filter_map(left).any(|left| left.excess() > 1.0)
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
        wordings.sort_by_key(|same| {
            let traits = same.hypothesis.traits;
            (traits.is_rare, same.has_value(), traits.plainness)
        });
        let rounds_as_port = |same: &Candidate| {
            self.steps.iter().all(|&step| !self.residuals.is_unexplained(step, &replayed.base.with(same)))
        };
        let plainest = wordings.remove(wordings.iter().position(rounds_as_port).unwrap_or(0));
        Ok(Candidate { synonyms: wordings, ..plainest })
    }
}
