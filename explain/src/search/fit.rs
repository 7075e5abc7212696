//! Finds the value, form and layers with which one hypothesis fits some steps best.

use std::collections::BTreeSet;

use super::guesses::is_allowed;
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Parameter, Scale, Setting};
use crate::proof::thresholds::{LAYER_ODDS, LEAST_FACTOR, PLAINNESS_ODDS};
use crate::residuals::{Noise, Residuals};

/// The range of a scale's first stride, in its logarithm.
const FIRST_STRIDES: [f64; 2] = [0.5, 2.0];
const FINEST_STRIDE: f64 = 1e-6;

/// A change of the loss by less than this share of the way to the best other hypothesis is not worth a finer stride.
const LEAST_SHARE_OF_GAP: f64 = 0.1;

/// A usual value is tried in place of a fitted one if their logarithms are this near.
const NEAR_USUAL: f64 = 0.2;

#[derive(Clone)]
pub struct Trial {
    pub candidate: Candidate,
    pub loss: f64,
}

/// Fits one more mistake to some steps, on top of the mistakes `base`.
pub struct Fitter<'a> {
    residuals: &'a Residuals<'a>,
    steps: &'a [usize],
    base: &'a Candidates,
    /// The loss of the best other hypothesis. A value that has no hope of reaching it is fitted only roughly.
    pub to_beat: f64,
}

impl<'a> Fitter<'a> {
    pub fn new(residuals: &'a Residuals<'a>, steps: &'a [usize], base: &'a Candidates) -> Self {
        Self { residuals, steps, base, to_beat: f64::INFINITY }
    }

    /// Once the time is up nothing fits, which ends every loop of the search.
    pub fn trial(&self, candidate: Candidate) -> Trial {
        if self.residuals.replays.progress.must_stop() {
            return Trial { loss: f64::INFINITY, candidate };
        }
        Trial { loss: self.residuals.loss(self.steps, &self.base.with(&candidate)), candidate }
    }

    pub fn best_of(&self, candidates: impl IntoIterator<Item = Candidate>) -> Option<Trial> {
        candidates.into_iter().map(|candidate| self.trial(candidate)).min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    /// One hypothesis's first guesses, which for a scale lead away from its healthy value. Those beyond one that fits
    /// far worse than no mistake are left out.
    pub fn first_trials(&self, guesses: Vec<Candidate>) -> Vec<Trial> {
        let rows = self.steps.iter().map(|&step| self.residuals.rows_of_port(step)).sum();
        let hopeless = self.residuals.loss(self.steps, self.base) + budget::refuting_loss(rows);
        let mut trials: Vec<Trial> = Vec::new();
        for guess in guesses {
            let is_beyond = |nearer: &Trial| nearer.loss.is_finite() && lies_beyond(&guess, &nearer.candidate);
            if !trials.iter().any(|nearer| nearer.loss > hopeless && is_beyond(nearer)) {
                trials.push(self.trial(guess));
            }
        }
        trials
    }

    /// Improves the form, the value and, where a step spans several, the layers. Each can change the others' best.
    pub fn refine(&self, mut best: Trial) -> Trial {
        let hypothesis = best.candidate.hypothesis.clone();
        let mut fitted_for = None;
        for _ in 0..2 {
            best = self.vary(best, 0..hypothesis.forms.len(), |setting, form| Setting { form, ..setting });
            let form_and_layers = Some((best.candidate.setting.form, best.candidate.layers.clone()));
            if fitted_for == form_and_layers {
                break;
            }
            fitted_for = form_and_layers;
            best = match &hypothesis.parameter {
                Parameter::None | Parameter::Fitted => best,
                Parameter::Choice(names) => {
                    self.vary(best, 0..names.len(), |setting, choice| Setting { choice, ..setting })
                }
                Parameter::Scale(scale) => self.refine_scale(best, scale),
                Parameter::Rows(_) | Parameter::Offset(_) => self.refine_whole_number(best),
            };
            best = self.refine_layers(best);
        }
        best
    }

    /// Whether a scale fits as well as one a little larger and one a little smaller do, and so needs no new fit.
    pub fn is_settled(&self, candidate: &Candidate) -> bool {
        let own = self.trial(candidate.clone());
        let neighbour = |factor: f64| self.trial(candidate.at_number(candidate.setting.number * factor));
        matches!(candidate.parameter(), Parameter::Scale(_))
            && [LEAST_FACTOR, LEAST_FACTOR.recip()]
                .into_iter()
                .all(|factor| self.fits_as_well(&own, &neighbour(factor)))
    }

    /// The roundest value and the usual form, if they fit as well as the best ones: 10000 rather than 10031.
    pub fn simplify(&self, mut best: Trial) -> Candidate {
        if let Parameter::Scale(scale) = &best.candidate.hypothesis.clone().parameter {
            // A value that was fitted on a few rows is rough, and on all rows a usual one may fit better.
            let distance = |usual: &f64| (usual / best.candidate.setting.number).ln().abs();
            let others = scale.usual.iter().copied().filter(|&usual| is_allowed(scale, usual));
            let nearest = others.min_by(|a, b| distance(a).total_cmp(&distance(b)));
            best = self.vary(best, nearest.into_iter(), |setting, number| Setting { number, ..setting });
            let fitted = best.candidate.setting.number;
            let usual = scale.usual.iter().copied().filter(|usual| (usual / fitted).ln().abs() < NEAR_USUAL);
            let rounded = (0..7).filter_map(|decimals| format!("{fitted:.decimals$e}").parse().ok());
            let numbers = usual.chain(rounded).filter(|&number| Some(number) != scale.healthy);
            let mut trials = numbers.map(|number| self.trial(best.candidate.at_number(number)));
            if let Some(round) = trials.find(|trial| self.fits_as_well(trial, &best)) {
                best = round;
            }
        }
        let usual_form = self.trial(best.candidate.at(Setting { form: 0, ..best.candidate.setting }));
        if self.fits_as_well(&usual_form, &best) { usual_form.candidate } else { best.candidate }
    }

    fn fits_as_well(&self, plain: &Trial, best: &Trial) -> bool {
        plain.loss.is_finite()
            && (plain.loss <= best.loss || self.log_odds(&best.candidate, &plain.candidate) < PLAINNESS_ODDS)
    }

    fn log_odds(&self, with: &Candidate, instead_of: &Candidate) -> f64 {
        self.residuals.project(self.steps, &self.base.with(with), &self.base.with(instead_of), Noise::Own).log_odds()
    }

    /// The best of `best` and the settings that `change` makes of it. A tie keeps `best`.
    fn vary<T>(&self, best: Trial, values: impl Iterator<Item = T>, change: fn(Setting, T) -> Setting) -> Trial {
        let other = self.best_of(values.map(|value| best.candidate.at(change(best.candidate.setting, value))));
        other.filter(|other| other.loss < best.loss).unwrap_or(best)
    }

    /// Steps up and down by a factor that halves, in its logarithm, until it gains nothing worth having.
    fn refine_scale(&self, mut best: Trial, scale: &Scale) -> Trial {
        // The first guesses lie the closer together, the nearer they are to the healthy value.
        let from_healthy = scale.healthy.map(|healthy| (best.candidate.setting.number / healthy).ln().abs());
        let mut stride = from_healthy.unwrap_or(f64::INFINITY).clamp(FIRST_STRIDES[0], FIRST_STRIDES[1]);
        while stride > FINEST_STRIDE {
            let Trial { candidate: centre, loss: before } = best.clone();
            let least_gain = self.residuals.least_gain(self.steps[0]);
            let worth_having = (LEAST_SHARE_OF_GAP * (before - self.to_beat)).max(least_gain);
            let numbers = [stride, -stride].map(|stride| centre.setting.number * stride.exp());
            let mut changes = Vec::new();
            for number in numbers.into_iter().filter(|&number| is_allowed(scale, number)) {
                let trial = self.trial(centre.at_number(number));
                changes.push((trial.loss - before).abs());
                if trial.loss < best.loss {
                    best = trial;
                }
                if before - best.loss > worth_having {
                    break;
                }
            }
            let is_flat = !changes.is_empty() && changes.iter().all(|&change| change < worth_having);
            if is_flat && stride < 1.0 {
                break;
            }
            stride /= 2.0;
        }
        best
    }

    fn refine_whole_number(&self, mut best: Trial) -> Trial {
        let is_period = matches!(best.candidate.parameter(), Parameter::Rows(count) if count.is_period);
        let can_be_negative = matches!(best.candidate.parameter(), Parameter::Offset(_));
        let mut stride = (best.candidate.setting.number.abs() / 4.0).floor().max(1.0);
        loop {
            let (number, before) = (best.candidate.setting.number, best.loss);
            let mut numbers = vec![number - stride, number + stride];
            if is_period {
                // A multiple of the true period gets some of the boundaries right.
                numbers.extend([number / 2.0, number / 3.0]);
            }
            numbers.retain(|&number| number.fract() == 0.0 && (number >= 1.0 || can_be_negative && number != 0.0));
            best = self.vary(best, numbers.into_iter(), |setting, number| Setting { number, ..setting });
            if best.loss >= before {
                if stride == 1.0 {
                    return best;
                }
                stride = (stride / 2.0).floor();
            }
        }
    }

    /// In a costly step, only for the best hypothesis so far, and only while it leaves more than rounding.
    fn is_worth_each_layer(&self, trial: &Trial) -> bool {
        let mistakes = self.base.with(&trial.candidate);
        let is_plain = |&step: &usize| {
            self.residuals.residual(step, &mistakes, Noise::Healthy).is_some_and(|left| left.is_plain_rounding())
        };
        budget::is_cheap(self.residuals.step(self.steps[0]))
            || trial.loss < self.to_beat.min(self.residuals.loss(self.steps, self.base))
                && !self.steps.iter().all(is_plain)
    }

    /// Where no tap lies between two layers, only a replay can say which of them has the mistake.
    fn refine_layers(&self, mut best: Trial) -> Trial {
        let scopes = self.steps.iter().filter_map(|&step| self.residuals.replays.scope(step, &best.candidate));
        let undivided: Vec<usize> = scopes.filter(|scope| scope.len() > 1).flatten().collect();
        if undivided.is_empty() || !self.is_worth_each_layer(&best) {
            return best;
        }
        for layer in undivided {
            let Some(layers) = &best.candidate.layers else { break };
            let toggled = layers ^ &BTreeSet::from([layer]);
            if toggled.is_empty() {
                continue;
            }
            let trial = self.trial(best.candidate.in_layers(Some(toggled)));
            if trial.loss < best.loss && self.log_odds(&trial.candidate, &best.candidate) > LAYER_ODDS {
                best = trial;
            }
        }
        best
    }
}

/// Whether one guess at a scale is further from its healthy value than another, on the same side.
pub fn lies_beyond(guess: &Candidate, nearer: &Candidate) -> bool {
    let Parameter::Scale(Scale { healthy: Some(healthy), .. }) = guess.parameter() else { return false };
    let [far, near] = [guess, nearer].map(|candidate| (candidate.setting.number / healthy).ln());
    (guess.setting.form, &guess.layers) == (nearer.setting.form, &nearer.layers) && far / near > 1.0
}
