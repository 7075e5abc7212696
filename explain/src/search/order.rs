//! Decides which steps to search, and in which order.

use std::collections::BTreeSet;

use super::extent::{Extent, Finding};
use super::findings::{Findings, Tie, peers_among};
use super::group::{Found, Group};
use super::non_finite;
use crate::budget::{self, Screening};
use crate::hypothesis::Candidates;
use crate::progress::Progress;
use crate::proof::Claim;
use crate::residuals::Residuals;

pub struct Search<'a> {
    residuals: &'a Residuals<'a>,
    progress: &'a Progress,
    /// Whether the port's ids or positions are wrong.
    has_exact_bug: bool,
    found: Findings,
    /// The wrong steps for which no mistake was proved.
    failed: Vec<usize>,
    /// The best fits to steps that look healthy, where they have failed the proof.
    unproved: Vec<Finding>,
}

impl<'a> Search<'a> {
    pub fn new(residuals: &'a Residuals<'a>, has_exact_bug: bool) -> Self {
        Self {
            residuals,
            progress: &residuals.replays.progress,
            has_exact_bug,
            found: Findings::default(),
            failed: Vec::new(),
            unproved: Vec::new(),
        }
    }

    /// `suspects` are the steps to examine, in order.
    pub fn run(mut self, suspects: &[usize]) -> Findings {
        self.examine(suspects);
        self.explain_wrong_steps();
        self.break_tie();
        self.explain_non_finite();
        if self.found.unexplained(self.residuals).next().is_none() {
            self.look_under_the_noise();
            self.look_for_the_rest();
            self.found.resemblance = self.first_unknown_bug();
        }
        self.found.named.sort_by_key(|finding| finding.steps[0]);
        let faintly_wrong = self.found.resemblance.as_ref().map(|unknown| unknown.steps.clone()).unwrap_or_default();
        self.set_faint_findings_aside(&faintly_wrong);
        self.found
    }

    fn examine(&mut self, suspects: &[usize]) {
        for &step in self.progress.over("replaying each step".into(), suspects.iter()) {
            if self.progress.must_stop() {
                break;
            }
            if !self.residuals.replays.backend.reproduces_reference(step) {
                self.found.not_reproduced.push(step);
            } else if self.residuals.can_replay(step) {
                self.found.examined.push(step);
            }
            // What follows NaN or Inf says nothing.
            if self.blows_up(step) {
                break;
            }
        }
    }

    fn blows_up(&self, step: usize) -> bool {
        self.residuals.replays.first_non_finite(step).is_some()
    }

    fn explain_wrong_steps(&mut self) {
        let mut tried = BTreeSet::new();
        while self.failed.len() < budget::MOST_UNEXPLAINED && !self.progress.was_cut_short() {
            let Some(step) = self.found.unexplained(self.residuals).find(|step| !tried.contains(step)) else { break };
            tried.insert(step);
            if !self.search(&[step], true) {
                self.failed.push(step);
            }
        }
    }

    /// Several layers together may tell apart what one can't.
    fn break_tie(&mut self) {
        let Some(tie) = &self.found.tie else { return };
        let mut peers = self.found.peers(self.residuals, tie.first_step);
        peers.truncate(budget::TIE_BREAKING_STEPS);
        if peers.len() > 1 {
            self.search(&peers, false);
        }
    }

    fn explain_non_finite(&mut self) {
        let Some(&step) = self.found.examined.last().filter(|&&step| self.blows_up(step)) else { return };
        match non_finite::cause(self.residuals, step, &self.found.mistakes()) {
            _ if self.progress.was_cut_short() => {}
            Found::Proved(causes) => {
                self.found.named.extend(causes.0.into_iter().map(|candidate| Finding { candidate, steps: vec![step] }))
            }
            Found::Tied(hypotheses) => _ = self.found.tie.get_or_insert(Tie { hypotheses, first_step: step }),
            Found::Closest(_) | Found::Nothing => {}
        }
    }

    /// First for a mistake in all layers of a kind, then for one in a single step.
    fn look_under_the_noise(&mut self) {
        if self.progress.was_cut_short() {
            return;
        }
        let (residuals, mistakes) = (self.residuals, self.found.mistakes());
        let mut steps = self.found.examined.clone();
        // Where the port blows up, anything would fit.
        steps.retain(|&step| residuals.excess(step, &mistakes) > budget::NOTHING_HIDDEN && !self.blows_up(step));

        let kinds: BTreeSet<Vec<usize>> = steps.iter().map(|&step| self.found.peers(residuals, step)).collect();
        for mut group in kinds {
            group.retain(|step| steps.contains(step));
            let first = group[0];
            group.truncate(self.screening().group_size(residuals.step(first), || self.common_hypotheses(first)));
            if !group.is_empty() {
                self.search(&group, false);
            }
        }

        let mistakes = self.found.mistakes();
        let level = |step: usize| residuals.left(step, &mistakes).map_or(0.0, |left| left.level());
        steps.sort_by(|&a, &b| level(b).total_cmp(&level(a)));
        let start = residuals.replays.spent();
        for step in steps {
            let hypotheses = || self.common_hypotheses(self.found.peers(residuals, step)[0]);
            if self.screening().allows_single_step(residuals.replays.spent() - start, residuals.step(step), hypotheses)
            {
                self.search(&[step], false);
            }
        }
    }

    /// A derived edit is one operation, and a bug is often two, such as a norm that has lost its mean and its bias.
    /// Where the first leaves enough noise to hide the second, its layers are searched once more.
    fn look_for_the_rest(&mut self) {
        let [Finding { candidate, steps }] = &self.found.named[..] else { return };
        let (residuals, first) = (self.residuals, steps[0]);
        let fits_closely = || Claim::new(residuals, steps, candidate, Candidates::default()).is_no_look_alike();
        let is_one_layer = residuals.step(first).layers.len() <= 1;
        if residuals.replays.backend.derives_hypotheses() && is_one_layer && !self.blows_up(first) && !fits_closely() {
            let mut group = peers_among(steps, residuals, first);
            let as_if_clean = Screening { is_clean: true };
            group.truncate(as_if_clean.group_size(residuals.step(first), || self.common_hypotheses(first)));
            if !group.is_empty() {
                self.search(&group, false);
            }
        }
    }

    /// A bug under the noise that no hypothesis has may still be much like one of them.
    fn first_unknown_bug(&self) -> Option<Finding> {
        let mistakes = self.found.mistakes();
        let shows_a_bug = |Finding { candidate, steps }: &&Finding| {
            !self.progress.must_stop()
                && !mistakes.has(candidate.key())
                && Claim::new(self.residuals, steps, candidate, mistakes.clone()).shows_a_bug()
        };
        let located = self.unproved.iter().filter(shows_a_bug).map(|closest| self.extent(closest, &mistakes));
        located.min_by_key(|finding| finding.steps[0])
    }

    /// How many are tried on a step that seems healthy.
    fn common_hypotheses(&self, step: usize) -> usize {
        self.residuals.replays.hypotheses(&[step]).iter().filter(|scoped| !scoped.hypothesis.traits.is_rare).count()
    }

    fn screening(&self) -> Screening {
        Screening { is_clean: !self.has_exact_bug && self.found.named.is_empty() }
    }

    /// Returns whether it found anything.
    fn search(&mut self, steps: &[usize], is_wrong: bool) -> bool {
        let known = self.found.mistakes();
        if self.progress.must_stop() {
            return false;
        }
        let group = Group::new(self.residuals, steps, &known, is_wrong);
        let is_first_of_kind = peers_among(&self.failed, self.residuals, steps[0]).is_empty();
        let found = if is_first_of_kind || self.found.tie.is_some() { group.search() } else { group.brief().search() };
        let proved = match found {
            // Some rivals were never tried.
            _ if self.progress.was_cut_short() => return false,
            Found::Proved(proved) => proved,
            Found::Tied(hypotheses) => {
                self.found.tie.get_or_insert(Tie { hypotheses, first_step: steps[0] });
                return false;
            }
            Found::Closest(candidate) => {
                self.unproved.push(Finding { candidate, steps: steps.to_vec() });
                return false;
            }
            Found::Nothing => return false,
        };
        for (member, candidate) in proved.0.iter().enumerate() {
            let others = self.found.mistakes().and(&Candidates(proved.0[member + 1..].to_vec()));
            let finding = self.extent(&Finding { candidate: candidate.clone(), steps: steps.to_vec() }, &others);
            if proved.0.len() == 1 {
                let peers = self.found.peers(self.residuals, finding.steps[0]);
                if !Claim::new(self.residuals, &finding.steps, &finding.candidate, others).holds_throughout(&peers) {
                    self.unproved.push(finding);
                    return false;
                }
            }
            self.found.named.push(finding);
        }
        self.found.tie.take_if(|tie| tie.hypotheses.iter().any(|hypothesis| proved.has(&hypothesis.key)));
        // Where two mistakes share layers, the first was placed without knowing the second's extent.
        for index in 0..self.found.named.len() - 1 {
            let earlier = self.found.named.remove(index);
            let finding = self.extent(&earlier, &self.found.mistakes());
            self.found.named.insert(index, finding);
        }
        true
    }

    fn extent(&self, proved: &Finding, others: &Candidates) -> Finding {
        Extent { residuals: self.residuals, among: &self.found.examined, others }.of(proved)
    }

    /// This comes last: until then the mistake is taken out like any other, or the search would find it over and over.
    /// Those that are left may have fitted only beside a faint one, so they are judged again without it.
    fn set_faint_findings_aside(&mut self, faintly_wrong: &[usize]) {
        let (residuals, all, examined) = (self.residuals, self.found.mistakes(), self.found.examined.clone());
        let stands = |Finding { candidate, steps }: &Finding| {
            let claim = Claim::new(residuals, steps, candidate, all.other_than(candidate)).where_explained();
            let peers = peers_among(&examined, residuals, steps[0]);
            claim.fitted_value_explains_enough() && claim.is_apart_from_unknown_bugs(&peers, faintly_wrong)
        };
        if !self.found.keep_as_named(stands) {
            self.set_faint_findings_aside(faintly_wrong);
        }
    }
}
