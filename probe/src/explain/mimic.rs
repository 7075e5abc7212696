//! One step can pass the proof by luck, so a fault that leaves much of the error is tested again on all that it spread to.

use layerbisect_dump::Site;

use super::extent::Finding;
use super::lab::Lab;
use super::search::NEARLY_ALL;
use crate::faults::{Faults, Values};

/// Steps are clearly noisier than their peers from this factor on.
const CLEAR_RISE: f64 = 1.15;

/// The share of the error that a fitted value must take away: more than the noise that it leaves.
const MOST: f64 = 0.5;

/// `all` are the faults that were found, this one among them, and `peers` the steps that can have the same faults.
pub fn is_mimic(lab: &Lab, finding: &Finding, all: &Faults, peers: &[usize]) -> bool {
    let others = all.other_than(&finding.injection);
    let steps = quiet_steps(lab, finding, all);
    let left = lab.energy(&steps, all) / lab.energy(&steps, &others);
    let fits_each_row = || lab.contrast(&steps[..steps.len().min(3)], all, &others).fits_each_row();
    !steps.is_empty() && left > 1.0 - NEARLY_ALL && (is_sliver(lab, &steps, all, peers, left) || !fits_each_row())
}

/// The other layers show how much of the allowed noise this port really has. A fault whose steps stay well above
/// that, by more than it took away, is only the part of an unknown bug that happens to look like it.
fn is_sliver(lab: &Lab, steps: &[usize], all: &Faults, peers: &[usize], left: f64) -> bool {
    lab.rise(steps, peers, all).is_some_and(|rise| rise > CLEAR_RISE && left * (1.0 - rise.powi(-2)) > 1.0 - left)
}

/// A value that was fitted has the right size whatever the bug is, so only its shape speaks for the fault. That shows
/// poorly under noise, and not at all in the few rows of decode steps. A usual value was not free to fit.
pub fn is_too_faint(lab: &Lab, finding: &Finding, all: &Faults) -> bool {
    let (injection, to) = (&finding.injection, lab.steps[finding.steps[0]].to);
    let needed = match injection.fault.values {
        Values::Scale(_) if to.site == Site::Argmax => return false,
        Values::Scale(_) if to.decode => NEARLY_ALL,
        Values::Scale(scale) if !scale.usual.contains(&injection.setting.number) => MOST,
        _ => return false,
    };
    let steps = quiet_steps(lab, finding, all);
    lab.energy(&steps, all) > (1.0 - needed) * lab.energy(&steps, &all.other_than(injection))
}

/// A step that is still loud holds another bug, and says nothing about this one.
fn quiet_steps(lab: &Lab, finding: &Finding, all: &Faults) -> Vec<usize> {
    finding.steps.iter().copied().filter(|&step| lab.excess(step, all) <= 1.0).collect()
}
