//! Carries a fault that was proved in some steps to all the others: where it is, and its best value over them.

use std::collections::BTreeSet;

use super::evidence::Contrast;
use super::fit::{Fitter, Trial};
use super::lab::Lab;
use crate::faults::{Faults, Injection, Values};

/// The logarithm of the odds, before any evidence, that a fault is in all layers and not in some run of them, and in a
/// run and not in one more scattered layer.
const PRIOR_ODDS: f64 = 3.0;

/// A value is refitted on as many of its clearest steps as cost this many operations together.
const REFIT_COST: f64 = 4e9;

/// A step doesn't have a fault that makes its squared error this many times as large.
const SPOILT: f64 = 100.0;

pub struct Finding {
    pub injection: Injection,
    /// The steps that have it, in order.
    pub steps: Vec<usize>,
}

/// What one step says about a fault in its `layers`.
struct Tested {
    step: usize,
    layers: BTreeSet<usize>,
    contrast: Contrast,
    odds: f64,
}

/// `among` are the steps to look at, `proved_in` those that showed the fault, and `others` the other faults.
pub fn spread(lab: &Lab, injection: Injection, proved_in: &[usize], among: &[usize], others: &Faults) -> Finding {
    let first = locate(lab, injection, proved_in, among, others);
    if matches!(first.0.injection.fault.values, Values::None) && first.0.injection.fault.forms.is_empty() {
        return first.0;
    }
    let (finding, clearest) = first;
    let fitter = Fitter::new(lab, &clearest, others);
    let refitted = tidy(&fitter, fitter.refine(fitter.trial(finding.injection.clone())));
    if refitted.setting == finding.injection.setting {
        finding
    } else {
        locate(lab, refitted, proved_in, among, others).0
    }
}

/// The finding, and the few steps that show it most clearly.
fn locate(
    lab: &Lab,
    injection: Injection,
    proved_in: &[usize],
    among: &[usize],
    others: &Faults,
) -> (Finding, Vec<usize>) {
    // Within a step that proved the fault, the search has settled the layers already.
    let settled = lab.scope(proved_in, injection.fault).unwrap_or_default();
    let layers_in = |step: usize| {
        let (scope, found) = (lab.scope(&[step], injection.fault)?, injection.layers.as_ref());
        Some(found.map_or(scope.clone(), |found| &(&scope - &settled) | &(&scope & found)))
    };
    let test = |&step: &usize| {
        let layers = layers_in(step)?;
        let here = Injection { layers: injection.layers.as_ref().map(|_| layers.clone()), ..injection.clone() };
        let with = others.with(here);
        let contrast = lab.quick_contrast(step, &with, others);
        // A fault that blows up is all noise to the contrast, which then can't rule it out of a healthy step.
        let is_ruled_out = lab.energy(&[step], &with) > SPOILT * lab.energy(&[step], others);
        let odds = if is_ruled_out { f64::NEG_INFINITY } else { contrast.odds() };
        (!contrast.is_blank()).then_some(Tested { step, layers, contrast, odds })
    };
    let tested: Vec<Tested> = among.iter().filter_map(test).collect();
    let chosen = choose(&tested.iter().map(|test| test.odds).collect::<Vec<_>>());
    let mut present: Vec<_> = tested.iter().zip(chosen).filter(|(_, is_in)| *is_in).map(|(test, _)| test).collect();
    if present.is_empty() {
        return (Finding { injection, steps: proved_in.to_vec() }, proved_in.to_vec());
    }

    let layers = injection.layers.as_ref().map(|_| present.iter().flat_map(|test| &test.layers).copied().collect());
    let finding =
        Finding { injection: Injection { layers, ..injection }, steps: present.iter().map(|test| test.step).collect() };
    present.sort_by(|a, b| b.contrast.clearance().total_cmp(&a.contrast.clearance()));
    let affordable = (REFIT_COST / lab.cost(&[present[0].step])).clamp(1.0, 4.0) as usize;
    (finding, present.iter().take(affordable).map(|test| test.step).collect())
}

/// Given each step's odds, the likeliest of: all steps, one unbroken run of them, or just the clear ones.
fn choose(odds: &[f64]) -> Vec<bool> {
    let runs = (0..odds.len()).flat_map(|first| (first..odds.len()).map(move |last| first..=last));
    let runs = runs.map(|run| {
        let prior = if run == (0..=odds.len() - 1) { PRIOR_ODDS } else { 0.0 };
        (odds[run.clone()].iter().sum::<f64>() + prior, (0..odds.len()).map(|step| run.contains(&step)).collect())
    });
    let clear: Vec<bool> = odds.iter().map(|&odds| odds > PRIOR_ODDS).collect();
    let scattered = odds.iter().map(|odds| (odds - PRIOR_ODDS).max(0.0)).sum();
    runs.fold((scattered, clear), |best, run| if run.0 > best.0 { run } else { best }).1
}

/// The roundest value and the plainest form that fit as well as the best ones: 10000 rather than 10031.
fn tidy(fitter: &Fitter, mut best: Trial) -> Injection {
    let Injection { fault, setting, .. } = best.injection;
    let fits_as_well = |best: &Trial, other: &Trial| {
        let [best, other] = [best, other].map(|trial| fitter.base.with(trial.injection.clone()));
        fitter.lab.contrast(fitter.panel, &best, &other).odds() < 2.0
    };
    if let Values::Scale(scale) = fault.values {
        let rounded = (0..7).filter_map(|decimals| format!("{:.decimals$e}", setting.number).parse().ok());
        let usual = scale.usual.iter().copied().filter(|usual| (usual / setting.number).ln().abs() < 0.2);
        let candidates = usual.chain(rounded).filter(|&number| Some(number) != (scale.healthy)(fitter.lab.model()));
        let mut trials = candidates.map(|number| fitter.with_number(&best, number));
        best = trials.find(|trial| trial.loss <= best.loss || fits_as_well(&best, trial)).unwrap_or(best);
    }
    let mut plain = best.injection.clone();
    plain.setting.form = fault.forms.first().copied().unwrap_or_default();
    let plain = fitter.trial(plain);
    if plain.loss <= best.loss || fits_as_well(&best, &plain) { plain.injection } else { best.injection }
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn weak_layers_follow_the_simplest_story() {
        assert_eq!(choose(&[-0.5, 20.0, -1.0, 9.0]), [true; 4]);
        assert_eq!(choose(&[-8.0, 20.0, -1.0, 9.0, -30.0]), [false, true, true, true, false]);
        assert_eq!(choose(&[50.0, -40.0, 50.0]), [true, false, true]);
    }
}
