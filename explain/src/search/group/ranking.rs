//! Fits each hypothesis to a group of steps, and ranks them.

use super::Group;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Scoped};
use crate::proof::thresholds::{SURELY_WRONG_ROW, Z_SCORE};
use crate::residuals::Noise;
use crate::search::first_rows::not_refuted;
use crate::search::fit::{Fitter, Trial};
use crate::search::guesses::Hints;
use crate::search::jumps::jumps;
use crate::search::shortlist::shortlist;

impl Group<'_> {
    fn is_decoding(&self) -> bool {
        self.residuals.step(self.steps[0]).to.decode
    }

    pub(super) fn finalists(&self) -> usize {
        budget::finalists(self.residuals.replays.hypotheses(self.steps).len())
    }

    /// Those that are not in `set` yet.
    pub(super) fn hypotheses(&self, set: &Candidates) -> Vec<Scoped> {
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
    pub(super) fn rank(&self, set: &Candidates, is_thorough: bool) -> Vec<Candidate> {
        let (base, hints) = (self.known.and(set), self.hints(set, is_thorough));
        let progress = &self.residuals.replays.progress;
        // Beside another mistake, the error that is left may lie in later rows alone.
        let glance = self.glance.filter(|_| set.0.is_empty());
        let hypotheses = shortlist(glance.unwrap_or(self.residuals), self.steps, &base, self.hypotheses(set));
        let guesses: Vec<_> = hypotheses.iter().map(|scoped| hints.guesses(scoped)).collect();
        let replays = guesses.iter().map(Vec::len).sum::<usize>() as f64;
        let cost_of_each: f64 = self.steps.iter().map(|&step| self.residuals.step(step).cost).sum();
        if is_thorough && !budget::allows_thorough_search(replays * cost_of_each) {
            return Vec::new();
        }

        let sieves = glance.into_iter().chain(self.shorter);
        let guesses = sieves.fold(guesses, |guesses, rows| not_refuted(rows, self.steps, &base, guesses));

        let (mut fitter, before) =
            (Fitter::new(self.residuals, self.steps, &base), self.residuals.loss(self.steps, &base));
        let mut ranked: Vec<Trial> = progress
            .over(self.stage("trying hypotheses"), guesses.into_iter())
            .filter_map(|guesses| match is_thorough {
                true => fitter.best_of(guesses),
                false => fitter.first_trials(guesses).into_iter().min_by(|a, b| a.loss.total_cmp(&b.loss)),
            })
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

    /// It isn't where the steps look healthy and even the best fit is chance.
    fn is_worth_refining(&self, best: &Candidate, base: &Candidates) -> bool {
        if self.shows_error(base) {
            return true;
        }
        self.residuals.project(self.steps, &base.with(best), base, Noise::Healthy).z_score()
            > budget::PROMISING_SHARE * Z_SCORE
    }
}
