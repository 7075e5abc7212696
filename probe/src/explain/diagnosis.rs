//! Decides which steps to search, in which order, and keeps what is found.

use std::collections::BTreeSet;

use indicatif::ProgressBar;
use layerbisect_dump::Site;

use super::extent::{Finding, spread};
use super::lab::Lab;
use super::mimic::{is_mimic, is_too_faint};
use super::non_finite::{self, OVERFLOW, first_non_finite};
use super::search::{Outcome, Search};
use crate::faults::{self, Faults};

/// Operations to spend on looking under the noise of steps that seem healthy. Some of each kind always get a look.
const SCREENING_COST: f64 = 2e11;

/// About how many replays one search of one step takes.
const REPLAYS_PER_SEARCH: f64 = 100.0;

/// After this many loud steps that nothing explains, more would only be the same unknown bug again.
const MOST_UNEXPLAINED: usize = 2;

#[derive(Default)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// Faults that fit some steps equally well, and those steps.
    pub tie: Option<(Vec<&'static str>, Vec<usize>)>,
    /// A fault whose signature is surely there, but too faintly to tell it from a look-alike.
    pub likeness: Option<Finding>,
    /// The steps that were replayed, in order.
    pub examined: Vec<usize>,
}

impl Diagnosis {
    /// `suspects` are the steps to examine, in order. `has_bug` says that the port's ids or positions are wrong.
    pub fn make(lab: &Lab, suspects: &[usize], has_bug: bool, progress: &ProgressBar) -> Self {
        let mut diagnosis = Self::default();
        for &step in suspects {
            progress.set_message(lab.steps[step].to.to_string());
            diagnosis.examined.extend(lab.can_replay(step).then_some(step));
            progress.inc(1);
            // What follows NaN or Inf says nothing.
            if first_non_finite(lab, step).is_some() {
                break;
            }
        }
        diagnosis.explain_loud_steps(lab, progress);
        diagnosis.explain_non_finite(lab);
        if diagnosis.first_unexplained(lab).is_none() {
            diagnosis.screen(lab, has_bug, progress);
        }
        diagnosis.findings.sort_by_key(|finding| finding.steps[0]);
        diagnosis.set_faint_finding_aside(lab);
        diagnosis
    }

    /// The faults that can be replayed.
    pub fn faults(&self) -> Faults {
        let injections = self.findings.iter().map(|finding| finding.injection.clone());
        Faults(injections.filter(|injection| injection.fault.id != OVERFLOW).collect())
    }

    pub fn excess(&self, lab: &Lab, step: usize) -> f64 {
        lab.excess(step, &self.faults())
    }

    /// The first step whose own error is too large even with the faults that were found.
    pub fn first_unexplained(&self, lab: &Lab) -> Option<usize> {
        self.loud(lab).next()
    }

    fn loud(&self, lab: &Lab) -> impl Iterator<Item = usize> {
        // A fault can make its step chaotic, so that no replay reproduces it closely. It still explains the step.
        let is_mostly_explained = |step: usize| {
            let energy = |faults: &Faults| lab.energy(&[step], faults);
            self.excess(lab, step) < 2.0 && energy(&self.faults()) < 0.02 * energy(&Faults::default())
        };
        self.examined.iter().copied().filter(move |&step| self.excess(lab, step) > 1.0 && !is_mostly_explained(step))
    }

    /// This comes last: until then the fault is taken out like any other, or the search would find it over and over.
    fn set_faint_finding_aside(&mut self, lab: &Lab) {
        let all = self.faults();
        let faint: Vec<Finding> = self.findings.extract_if(.., |finding| is_too_faint(lab, finding, &all)).collect();
        self.likeness = faint.into_iter().next();
    }

    /// The first step that is wrong by a fault's signature, whether or not that fault is named.
    pub fn first_marked(&self) -> Option<usize> {
        let tied = self.tie.as_ref().map(|(_, steps)| steps[0]);
        self.findings.iter().chain(&self.likeness).map(|finding| finding.steps[0]).chain(tied).min()
    }

    fn explain_non_finite(&mut self, lab: &Lab) {
        let Some(&step) = self.examined.last().filter(|&&step| first_non_finite(lab, step).is_some()) else { return };
        match non_finite::cause(lab, step, &self.faults()) {
            Outcome::Proved(causes) => {
                self.findings.extend(causes.into_iter().map(|injection| Finding { injection, steps: vec![step] }))
            }
            Outcome::Tied(ids) => _ = self.tie.get_or_insert((ids, vec![step])),
            Outcome::Nothing => {}
        }
    }

    fn explain_loud_steps(&mut self, lab: &Lab, progress: &ProgressBar) {
        let (mut tried, mut failures) = (BTreeSet::new(), 0);
        while failures < MOST_UNEXPLAINED {
            let loud: Vec<usize> = self.loud(lab).filter(|step| !tried.contains(step)).collect();
            let Some(&step) = loud.first() else { break };
            tried.insert(step);
            progress.set_message(format!("trying faults on {}", lab.steps[step].to));
            failures += usize::from(!self.search(lab, &[step], true));
        }
        // Several layers together may tell apart what one can't.
        if let Some((_, steps)) = self.tie.clone() {
            let panel = self.alike(lab, steps[0]);
            if panel.len() > 1 {
                self.search(lab, &panel[..panel.len().min(4)], false);
            }
        }
    }

    /// Returns whether it found anything.
    fn search(&mut self, lab: &Lab, panel: &[usize], is_loud: bool) -> bool {
        let proved = match (Search { lab, panel, known: &self.faults(), is_loud }).run() {
            Outcome::Proved(proved) => Faults(proved),
            Outcome::Tied(ids) => {
                self.tie.get_or_insert((ids, panel.to_vec()));
                return false;
            }
            Outcome::Nothing => return false,
        };
        for (member, injection) in proved.0.iter().enumerate() {
            let waiting = Faults(proved.0[member + 1..].to_vec());
            self.findings.push(spread(lab, injection.clone(), panel, &self.examined, &self.faults().and(&waiting)));
        }
        let is_mimic = |found: &Finding| is_mimic(lab, found, &self.faults(), &self.alike(lab, found.steps[0]));
        if proved.0.len() == 1 && self.findings.last().is_some_and(is_mimic) {
            self.findings.pop();
            return false;
        }
        self.tie.take_if(|(ids, _)| proved.0.iter().any(|injection| ids.contains(&injection.fault.id)));
        // Where two faults share layers, the first was placed without knowing the second's extent.
        for index in (0..self.findings.len() - 1).filter(|_| self.findings.len() > 1).collect::<Vec<_>>() {
            let Finding { injection, steps } = self.findings.remove(index);
            let finding = spread(lab, injection, &steps, &self.examined, &self.faults());
            self.findings.insert(index, finding);
        }
        true
    }

    /// The examined steps that can have the same faults as this one.
    pub fn alike(&self, lab: &Lab, step: usize) -> Vec<usize> {
        let kind = |step: usize| {
            let part = if let Site::Layer(_, part) = lab.steps[step].to.site { Some(part) } else { None };
            let possible = faults::all().filter(|fault| !matches!(fault.edit, faults::Edit::Deepstack(_)));
            (part, possible.map(|fault| lab.scope(&[step], fault).is_some()).collect::<Vec<_>>())
        };
        let own = kind(step);
        self.examined.iter().copied().filter(|&other| kind(other) == own).collect()
    }

    /// Looks under the noise: first for a fault in all layers of a kind, then for one in a single step.
    fn screen(&mut self, lab: &Lab, has_bug: bool, progress: &ProgressBar) {
        progress.set_message("looking under the noise");
        let level =
            |diagnosis: &Self, step| lab.quick_remainder(step, &diagnosis.faults()).map_or(0.0, |left| left.level);
        // Where the port is far more exact than its precision, nothing is hidden. Where it blows up, anything would fit.
        let mut steps: Vec<usize> =
            self.examined.iter().copied().filter(|&step| self.excess(lab, step) > 0.1).collect();
        // A port that has one proved fault will be dumped again, and a faint second one can wait for that.
        let is_clean = |diagnosis: &Self| !has_bug && diagnosis.findings.is_empty();
        let budget = |diagnosis: &Self| if is_clean(diagnosis) { SCREENING_COST } else { SCREENING_COST / 20.0 };
        steps.retain(|&step| first_non_finite(lab, step).is_none());
        let kinds: BTreeSet<Vec<usize>> = steps.iter().map(|&step| self.alike(lab, step)).collect();
        for mut panel in kinds {
            panel.retain(|step| steps.contains(step));
            let affordable = (budget(self) / (REPLAYS_PER_SEARCH * lab.cost(&panel[..1]))) as usize;
            if affordable > 0 || lab.steps[panel[0]].is_text() && is_clean(self) {
                panel.truncate(affordable.clamp(1, 6));
                self.search(lab, &panel, false);
            }
        }
        steps.sort_by(|&a, &b| level(self, b).total_cmp(&level(self, a)));
        let start = lab.replayer.spent.get();
        for step in steps {
            if lab.replayer.spent.get() - start + REPLAYS_PER_SEARCH * lab.cost(&[step]) <= budget(self) / 2.0 {
                self.search(lab, &[step], false);
            }
        }
    }
}
