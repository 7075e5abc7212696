//! Looks for the faults that reproduce a panel of steps, and names none unless it has proved them.

use super::evidence::{Contrast, Remainder};
use super::fit::{Fitter, Trial, edges};
use super::lab::Lab;
use super::non_finite::{OVERFLOW, first_non_finite};
use crate::faults::{self, Fault, Faults, Injection, Values};

/// How many standard deviations a new fault must stand clear of the noise. Hundreds are tried, and some are fitted.
const CLEARANCE: f64 = 6.0;

/// The logarithm of the odds by which a fault must beat every other one.
const RIVAL_ODDS: f64 = 4.0;

/// How many faults get their values refined, and how many may share one step.
const FINALISTS: usize = 4;
const MOST_FAULTS: usize = 3;

/// What may be left after a fault that only explains part of the error, in units of the noise.
const PLAIN_NOISE: f64 = 1.5;

/// A fault that takes away this share of the error is no mere likeness of the bug.
pub const NEARLY_ALL: f64 = 0.95;

/// No rounding makes a row's error this many times its noise.
const SURELY_WRONG: f32 = 15.0;

/// A thorough search is skipped if it would take more operations than this.
const THOROUGH_COST: f64 = 1e12;

const DECODE_ONLY: &str = "decode-delta-lost";

pub enum Outcome {
    Proved(Vec<Injection>),
    /// Each of these reproduces the steps, and the dump can't tell them apart.
    Tied(Vec<&'static str>),
    Nothing,
}

pub struct Search<'a> {
    pub lab: &'a Lab<'a>,
    pub panel: &'a [usize],
    /// The faults that are known already.
    pub known: &'a Faults,
    /// Whether the panel's error is known to be more than noise.
    pub is_loud: bool,
}

impl Search<'_> {
    pub fn run(&self) -> Outcome {
        match self.attempt(false) {
            Outcome::Nothing if self.is_loud => self.attempt(true),
            outcome => outcome,
        }
    }

    fn attempt(&self, thorough: bool) -> Outcome {
        let ranked = self.rank(&Faults::default(), thorough);
        let Some(best) = ranked.first() else { return Outcome::Nothing };
        let alone = Faults(vec![best.injection.clone()]);
        if self.is_proved(&alone) {
            return self.against_rivals(alone, &ranked);
        }
        // Beside a larger fault, the one that gains most may only be a stand-in, so the second best gets a turn too.
        // A step that blows up is chaotic, and any second fault would take some of what is left.
        let is_steady = self.panel.iter().all(|&step| first_non_finite(self.lab, step).is_none());
        let openings = ranked.iter().take(if self.is_loud && is_steady && !thorough { 2 } else { 0 });
        let worth_building_on = 0.8 * self.energy(&Faults::default());
        let openings = openings.map(|opening| Faults(vec![opening.injection.clone()]));
        let mut sets = openings.filter(|set| self.energy(set) < worth_building_on).filter_map(|set| self.extend(set));
        sets.next().map_or(Outcome::Nothing, |set| self.check_members(set))
    }

    fn remainders(&self, set: &Faults) -> Option<Vec<Remainder>> {
        self.panel.iter().map(|&step| self.lab.remainder(step, &self.known.and(set))).collect()
    }

    /// Decode steps are searched after a healthy prompt, so under their noise only a fault that spares it can hide.
    fn candidates(&self) -> impl Iterator<Item = &'static Fault> {
        let is_quiet_decode = !self.is_loud && self.lab.steps[self.panel[0]].to.decode;
        faults::all().filter(move |fault| fault.id != OVERFLOW && (!is_quiet_decode || fault.id == DECODE_ONLY))
    }

    /// Each fault's best fit on top of `set`, best first.
    fn rank(&self, set: &Faults, thorough: bool) -> Vec<Trial> {
        let base = self.known.and(set);
        let errors = mean_rows(&self.remainders(set).unwrap_or_default());
        // Beside a fault that is only roughly fitted, every row may look wrong.
        let is_telling = set.0.is_empty() && !self.lab.steps[self.panel[0]].to.decode;
        let wrong_row = errors.iter().position(|&error| is_telling && error > SURELY_WRONG);
        let mut fitter =
            Fitter { edges: &edges(&errors), wrong_row, thorough, ..Fitter::new(self.lab, self.panel, &base) };
        let untried = self.candidates().filter(|fault| set.0.iter().all(|had| had.fault.id != fault.id));
        let guesses: Vec<_> = untried.map(|fault| fitter.first_guesses(fault)).collect();
        if thorough && guesses.iter().map(Vec::len).sum::<usize>() as f64 * self.lab.cost(self.panel) > THOROUGH_COST {
            return Vec::new();
        }
        let before = self.lab.loss(self.panel, &base);
        let mut ranked: Vec<Trial> = guesses.into_iter().filter_map(|guesses| fitter.best_of(guesses)).collect();
        ranked.retain(|trial| trial.loss != before && trial.loss.is_finite());
        ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        if self.is_promising(ranked.first(), &base) {
            for trial in ranked.iter_mut().take(FINALISTS) {
                *trial = fitter.refine(trial.clone());
                fitter.to_beat = fitter.to_beat.min(trial.loss);
            }
            ranked.sort_by(|a, b| a.loss.total_cmp(&b.loss));
        }
        ranked.retain(|trial| trial.loss < before);
        ranked
    }

    /// Refining costs as much as the first look, and is wasted on a quiet panel where even the best fit is chance.
    fn is_promising(&self, best: Option<&Trial>, base: &Faults) -> bool {
        let is_loud = |&step: &usize| self.lab.remainder(step, base).is_some_and(|left| left.excess > 1.0);
        let clearance = |best: &Trial| {
            let with = base.with(best.injection.clone());
            self.panel.iter().map(|&step| self.lab.quick_contrast(step, &with, base)).sum::<Contrast>().clearance()
        };
        self.panel.iter().any(is_loud) || best.is_some_and(|best| clearance(best) > 0.6 * CLEARANCE)
    }

    /// Adds the best further fault until the panel is reproduced, refitting the earlier ones beside it.
    fn extend(&self, mut set: Faults) -> Option<Faults> {
        while set.0.len() < MOST_FAULTS {
            let before = self.energy(&set);
            set.0.push(self.rank(&set, false).first()?.injection.clone());
            for member in (0..set.0.len()).cycle().take(2 * set.0.len()) {
                set.0[member] = self.refit(&set, member);
            }
            if self.reproduces(&set) {
                return Some(self.without_idle(set)).filter(|set| self.is_proved(set));
            }
            if self.energy(&set) > 0.6 * before {
                break;
            }
        }
        None
    }

    fn refit(&self, set: &Faults, member: usize) -> Injection {
        let base = self.known.and(&set.without(member));
        let fitter = Fitter::new(self.lab, self.panel, &base);
        fitter.refine(fitter.trial(set.0[member].clone())).injection
    }

    fn without_idle(&self, mut set: Faults) -> Faults {
        while let Some(idle) = (0..set.0.len()).find(|&member| !self.is_needed(&set, member)) {
            set = set.without(idle);
        }
        set
    }

    fn energy(&self, set: &Faults) -> f64 {
        self.lab.energy(self.panel, &self.known.and(set))
    }

    fn is_proved(&self, set: &Faults) -> bool {
        !set.0.is_empty() && (0..set.0.len()).all(|member| self.is_needed(set, member)) && self.reproduces(set)
    }

    /// Whether the port has this member's signature, at full size and clear of the noise.
    fn is_needed(&self, set: &Faults, member: usize) -> bool {
        let contrast = self.lab.contrast(self.panel, &self.known.and(set), &self.known.and(&set.without(member)));
        let explains_nearly_all = || self.energy(set) <= (1.0 - NEARLY_ALL) * self.energy(&set.without(member));
        contrast.clearance() >= CLEARANCE
            && (contrast.ratio() - 1.0).abs() <= 0.1 + 2.5 * contrast.uncertainty()
            && (contrast.fits_each_row() || explains_nearly_all())
    }

    /// Whether only noise is left. An unknown bug can be half mimicked by a known one, so a remainder that is merely
    /// not loud will do only if nearly all of the error went.
    fn reproduces(&self, set: &Faults) -> bool {
        let Some((before, after)) = self.remainders(&Faults::default()).zip(self.remainders(set)) else { return false };
        let is_noise = |(before, after): (&Remainder, &Remainder)| {
            let is_plain = after.level <= PLAIN_NOISE && after.excess <= 0.8;
            is_plain || after.excess <= 1.0 && after.energy <= 0.02 * before.energy
        };
        before.iter().zip(&after).all(is_noise)
    }

    fn against_rivals(&self, winner: Faults, ranked: &[Trial]) -> Outcome {
        let tied = [winner.0.clone(), self.ties(&winner, 0, &ranked[1..])].concat();
        // A free value can be set so as to do exactly what a plainer fault does, which is no rival story.
        let is_plainest = |plain: &&Injection| {
            let alone = self.known.with((*plain).clone());
            let is_mimic = |other: &Injection| {
                !matches!(other.fault.values, Values::None)
                    && self.lab.contrast(self.panel, &self.known.with(other.clone()), &alone).is_blank()
            };
            tied.iter().filter(|other| other.fault.id != plain.fault.id).all(is_mimic)
        };
        match tied.iter().find(|one| (tied.len() == 1 || matches!(one.fault.values, Values::None)) && is_plainest(one))
        {
            Some(plainest) => Outcome::Proved(vec![plainest.clone()]),
            None => Outcome::Tied(tied.iter().map(|one| one.fault.id).collect()),
        }
    }

    /// Each member of a set must beat whatever else could stand in its place.
    fn check_members(&self, set: Faults) -> Outcome {
        let has_tie = |member: usize| !self.ties(&set, member, &self.rank(&set.without(member), false)).is_empty();
        if (0..set.0.len()).any(has_tie) { Outcome::Nothing } else { Outcome::Proved(set.0) }
    }

    fn ties(&self, set: &Faults, member: usize, rivals: &[Trial]) -> Vec<Injection> {
        let (with, others) = (self.known.and(set), self.known.and(&set.without(member)));
        let rivals = rivals.iter().filter(|rival| rival.injection.fault.id != set.0[member].fault.id).take(FINALISTS);
        let is_close = |rival: &&Trial| {
            self.lab.contrast(self.panel, &with, &others.with(rival.injection.clone())).odds() < RIVAL_ODDS
        };
        rivals.filter(is_close).map(|rival| rival.injection.clone()).collect()
    }
}

/// The root mean square of each row's errors over the steps that have as many rows as the first.
fn mean_rows(remainders: &[Remainder]) -> Vec<f32> {
    let rows = remainders.first().map_or(0, |first| first.rows.len());
    let alike: Vec<_> = remainders.iter().filter(|left| left.rows.len() == rows).collect();
    (0..rows)
        .map(|row| (alike.iter().map(|left| left.rows[row].powi(2)).sum::<f32>() / alike.len() as f32).sqrt())
        .collect()
}
