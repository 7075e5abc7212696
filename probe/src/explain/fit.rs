//! Finds the value, form and layers with which one fault fits some steps best.

use std::collections::BTreeSet;

use super::lab::Lab;
use crate::faults::{Edit, Fault, Faults, Injection, Scale, Setting, Values};

/// A scale this close to the healthy one is not told from rounding, whose bias can shrink things by as much.
const LEAST_FACTOR: f64 = 1.03;

/// The factors on the healthy value that are tried first, upwards and downwards.
const FACTORS: [f64; 6] = [1.25, 2.0, 5.0, 25.0, 400.0, 1e5];

#[derive(Clone)]
pub struct Trial {
    pub injection: Injection,
    pub loss: f64,
}

/// Fits one more fault to a panel of steps, on top of the faults `base`.
#[derive(Clone, Copy)]
pub struct Fitter<'a> {
    pub lab: &'a Lab<'a>,
    pub panel: &'a [usize],
    pub base: &'a Faults,
    /// Rows at which the error jumps, which may be a chunk size or a window.
    pub edges: &'a [usize],
    /// A row that is surely wrong. A fault that spares all rows up to this one is not worth a replay.
    pub wrong_row: Option<usize>,
    /// Whether to try every whole number, and each layer alone.
    pub thorough: bool,
    /// The loss of the best other fault. A value that has no hope of reaching it is fitted only roughly.
    pub to_beat: f64,
}

impl<'a> Fitter<'a> {
    pub fn new(lab: &'a Lab<'a>, panel: &'a [usize], base: &'a Faults) -> Self {
        Self { lab, panel, base, edges: &[], wrong_row: None, thorough: false, to_beat: f64::INFINITY }
    }

    pub fn trial(&self, injection: Injection) -> Trial {
        Trial { loss: self.lab.loss(self.panel, &self.base.with(injection.clone())), injection }
    }

    /// The settings to look at first, each in all the layers that can have the fault.
    pub fn first_guesses(&self, fault: &'static Fault) -> Vec<Injection> {
        let Some(scope) = self.lab.scope(self.panel, fault) else { return Vec::new() };
        let default = fault.default_setting(self.lab.model(), 0);
        let numbered = |numbers: Vec<f64>| numbers.into_iter().map(|number| Setting { number, ..default }).collect();
        let values: Vec<Setting> = match fault.values {
            Values::None => vec![default],
            Values::Names(names) => names.iter().map(|&name| Setting { name, ..default }).collect(),
            Values::Scale(scale) => numbered(self.scales(scale)),
            Values::Rows(_) | Values::Chunk => numbered(self.sizes(fault)),
            Values::Offset(_) => numbered(self.offsets()),
        };
        // Forms that are close to each other can wait for the refinement.
        let forms = match (fault.values, fault.edit) {
            (Values::Offset(_), _) | (Values::Scale(_), Edit::Norm(_)) => &[],
            (_, Edit::Positions(_)) if !self.has_pictures() => &[],
            _ => fault.forms,
        };
        let settings = values.into_iter().flat_map(|value| {
            [value].into_iter().chain(forms.iter().skip(1).map(move |&form| Setting { form, ..value }))
        });
        let is_inside = !scope.is_empty() || matches!(fault.edit, Edit::Patches(_)) && self.starts_after_pixels();
        let in_single_layers = |setting: Setting| match fault.values {
            _ if !self.thorough || scope.len() < 2 => false,
            Values::None | Values::Names(_) => true,
            Values::Scale(scale) => scale.usual.contains(&setting.number),
            Values::Rows(_) | Values::Chunk | Values::Offset(_) => false,
        };
        let injections = |setting| {
            let singles = scope.iter().filter(move |_| in_single_layers(setting)).map(|&layer| Some([layer].into()));
            let extents = [is_inside.then(|| scope.clone())].into_iter().chain(singles);
            extents.map(move |layers| Injection { fault, setting, layers })
        };
        settings.flat_map(injections).collect()
    }

    fn starts_after_pixels(&self) -> bool {
        self.lab.replayer.port.has(layerbisect_dump::Site::Pixels) && self.lab.steps[self.panel[0]].from.is_some()
    }

    fn scales(&self, scale: Scale) -> Vec<f64> {
        let centre = (scale.healthy)(self.lab.model()).unwrap_or(scale.usual[0]);
        let around = FACTORS.into_iter().flat_map(|factor| [centre * factor, centre / factor]);
        let mut values: Vec<f64> = around.chain([centre]).filter(|&value| self.is_allowed(scale, value)).collect();
        values.extend(scale.usual.iter().filter(|&&usual| self.thorough && self.is_allowed(scale, usual)));
        values
    }

    fn is_allowed(&self, scale: Scale, value: f64) -> bool {
        let is_healthy = |healthy: f64| (value / healthy).ln().abs() < LEAST_FACTOR.ln();
        (scale.range[0]..=scale.range[1]).contains(&value) && !(scale.healthy)(self.lab.model()).is_some_and(is_healthy)
    }

    fn rows(&self) -> usize {
        let port = self.lab.replayer.port;
        port.ids.len() + if self.lab.steps[self.panel[0]].to.decode { port.decode_ids.len() } else { 0 }
    }

    fn has_pictures(&self) -> bool {
        !self.lab.replayer.scene(self.base).prompt.crops.is_empty()
    }

    fn sizes(&self, fault: &Fault) -> Vec<f64> {
        let usual = (3..16).map(|power| 1 << power).chain(self.edges.iter().copied());
        let sizes: BTreeSet<usize> = if self.thorough { (1..self.rows()).collect() } else { usual.collect() };
        // Positions that are counted anew in each chunk spoil a picture in the first one too.
        let spares_first_rows = !matches!(fault.edit, Edit::Positions(_)) || !self.has_pictures();
        let possible = 1..self.wrong_row.filter(|_| spares_first_rows).map_or(self.rows(), |row| row + 1);
        sizes.into_iter().filter(|size| possible.contains(size)).map(|size| size as f64).collect()
    }

    fn offsets(&self) -> Vec<f64> {
        let scene = self.lab.replayer.scene(self.base);
        let last = scene.prompt.ids.len() - 1;
        // What counting the picture's rows instead of its side would give.
        let counted = scene.positions.as_ref().map(|positions| last as i64 - positions[last][0]);
        let sizes: Vec<i64> = if self.thorough { (1..=last as i64).collect() } else { vec![1, 2, 3, 5, 8, 16] };
        let offsets: BTreeSet<i64> = sizes.into_iter().flat_map(|size| [size, -size]).chain(counted).collect();
        let first_crop = scene.prompt.crops.first();
        let is_possible = first_crop.is_some_and(|crop| self.wrong_row.is_none_or(|row| crop.rows().end <= row));
        offsets.into_iter().filter(|&offset| offset != 0 && is_possible).map(|offset| offset as f64).collect()
    }

    pub fn best_of(&self, injections: impl IntoIterator<Item = Injection>) -> Option<Trial> {
        injections.into_iter().map(|injection| self.trial(injection)).min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    /// Improves the form, the value and, where a step spans several, the layers.
    pub fn refine(&self, mut best: Trial) -> Trial {
        for _ in 0..2 {
            let (before, Injection { fault, setting, .. }) = (best.loss, best.injection.clone());
            best = self.improve(best, fault.forms.iter().map(|&form| Setting { form, ..setting }));
            best = match fault.values {
                Values::None => best,
                Values::Names(names) => {
                    let setting = best.injection.setting;
                    self.improve(best, names.iter().map(|&name| Setting { name, ..setting }))
                }
                Values::Scale(scale) => self.refine_scale(best, scale),
                Values::Rows(_) | Values::Chunk | Values::Offset(_) => self.refine_whole_number(best),
            };
            best = self.refine_layers(best);
            if best.loss >= before
                || fault.forms.is_empty() && best.injection.layers.as_ref().is_none_or(|layers| layers.len() < 2)
            {
                break;
            }
        }
        best
    }

    /// The best of `best` and these settings. A tie keeps `best`.
    fn improve(&self, best: Trial, settings: impl Iterator<Item = Setting>) -> Trial {
        let others = self.best_of(settings.map(|setting| Injection { setting, ..best.injection.clone() }));
        others.filter(|other| other.loss < best.loss).unwrap_or(best)
    }

    fn with_numbers(&self, best: Trial, numbers: impl IntoIterator<Item = f64>) -> Trial {
        let setting = best.injection.setting;
        self.improve(best, numbers.into_iter().map(|number| Setting { number, ..setting }))
    }

    /// Steps up and down by a factor that halves, in its logarithm, until it gains nothing worth having.
    fn refine_scale(&self, mut best: Trial, scale: Scale) -> Trial {
        let mut stride = 2.0_f64;
        while stride > 1e-6 {
            let (number, before) = (best.injection.setting.number, best.loss);
            let trials = [stride, -stride].map(|stride| number * stride.exp());
            let trials = trials.into_iter().filter(|&value| self.is_allowed(scale, value));
            let trials: Vec<Trial> = trials.map(|number| self.with_number(&best, number)).collect();
            let worth_having = (0.1 * (before - self.to_beat)).max(0.01);
            let is_flat = !trials.is_empty() && trials.iter().all(|trial| (trial.loss - before).abs() < worth_having);
            best = trials.into_iter().fold(best, |best, trial| if trial.loss < best.loss { trial } else { best });
            if is_flat && stride < 1.0 {
                break;
            }
            stride /= 2.0;
        }
        best
    }

    pub fn with_number(&self, trial: &Trial, number: f64) -> Trial {
        self.trial(Injection { setting: Setting { number, ..trial.injection.setting }, ..trial.injection.clone() })
    }

    fn refine_whole_number(&self, mut best: Trial) -> Trial {
        let values = best.injection.fault.values;
        let mut stride = (best.injection.setting.number.abs() / 4.0).floor().max(1.0);
        loop {
            let (number, before) = (best.injection.setting.number, best.loss);
            // A chunk size that is a multiple of the true one gets some of the boundaries right.
            let parts = [2.0, 3.0].map(|parts| number / parts).into_iter().filter(|_| matches!(values, Values::Chunk));
            let is_valid = |&value: &f64| {
                value.fract() == 0.0 && (value >= 1.0 || matches!(values, Values::Offset(_)) && value != 0.0)
            };
            best =
                self.with_numbers(best, [number - stride, number + stride].into_iter().chain(parts).filter(is_valid));
            if best.loss >= before {
                if stride == 1.0 {
                    return best;
                }
                stride = (stride / 2.0).floor();
            }
        }
    }

    /// Where no tap lies between two layers, only a replay can say which of them has the fault.
    fn refine_layers(&self, mut best: Trial) -> Trial {
        let spans = self.panel.iter().filter_map(|&step| self.lab.scope(&[step], best.injection.fault));
        let undivided: Vec<usize> = spans.filter(|span| span.len() > 1).flatten().collect();
        for layer in undivided {
            let Some(layers) = &best.injection.layers else { break };
            let toggled = layers ^ &BTreeSet::from([layer]);
            let (with, without) =
                (Injection { layers: Some(toggled.clone()), ..best.injection.clone() }, best.injection.clone());
            let trial = self.trial(with.clone());
            let is_clear =
                || self.lab.contrast(self.panel, &self.base.with(with), &self.base.with(without)).odds() > 3.0;
            if !toggled.is_empty() && trial.loss < best.loss && is_clear() {
                best = trial;
            }
        }
        best
    }
}

/// The rows at which a profile of errors jumps most, for a few rows and for good.
pub fn edges(errors: &[f32]) -> Vec<usize> {
    let level: Vec<f32> =
        errors.iter().map(|error| if error.is_finite() { error.powi(2).ln_1p() } else { 0.0 }).collect();
    let sums: Vec<f32> = [0.0]
        .into_iter()
        .chain(level.iter().scan(0.0, |sum, level| Some(*sum + level).inspect(|next| *sum = *next)))
        .collect();
    let mean = |from: usize, to: usize| (sums[to] - sums[from]) / (to - from) as f32;
    let rows = level.len();
    let strongest = |reach: usize, count: usize| {
        let jump = |&row: &usize| {
            let (from, to) = (row.saturating_sub(reach.max(4)), (row + reach).min(rows));
            (mean(row, to) - mean(from, row)) * (((row - from) * (to - row)) as f32 / (to - from) as f32).sqrt()
        };
        let mut candidates: Vec<usize> = (1..rows).collect();
        candidates.sort_by(|a, b| jump(b).total_cmp(&jump(a)));
        candidates.into_iter().take(count)
    };
    let first_loud = errors.iter().position(|&error| error > 4.0);
    strongest(2, 3).chain(strongest(rows, 1)).chain(first_loud).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn edges_find_a_lasting_jump_and_a_short_one() {
        let mut errors = [vec![1.0; 37], vec![1.6; 63]].concat();
        errors[80..83].fill(3.0);
        let edges = super::edges(&errors);
        assert!(edges.contains(&37) && edges.contains(&80), "{edges:?}");
    }
}
