//! One step can pass the proof by luck, so a fault that leaves much of the error is tested again on all that it spread to.

use super::extent::Finding;
use super::lab::Lab;
use super::search::NEARLY_ALL;
use crate::faults::Faults;

/// Steps are clearly noisier than their peers from this factor on.
const CLEAR_RISE: f64 = 1.15;

/// `all` are the faults that were found, this one among them, and `peers` the steps that can have the same faults.
pub fn is_mimic(lab: &Lab, finding: &Finding, all: &Faults, peers: &[usize]) -> bool {
    let others = all.other_than(&finding.injection);
    // A step that is still loud holds another bug, and says nothing about this one.
    let steps = Vec::from_iter(finding.steps.iter().copied().filter(|&step| lab.excess(step, all) <= 1.0));
    let left = lab.energy(&steps, all) / lab.energy(&steps, &others);
    let fits_each_row = || lab.contrast(&steps[..steps.len().min(3)], all, &others).fits_each_row();
    !steps.is_empty() && left > 1.0 - NEARLY_ALL && (is_sliver(lab, &steps, all, peers, left) || !fits_each_row())
}

/// The other layers show how much of the allowed noise this port really has. A fault whose steps stay well above
/// that, by more than it took away, is only the part of an unknown bug that happens to look like it.
fn is_sliver(lab: &Lab, steps: &[usize], all: &Faults, peers: &[usize], left: f64) -> bool {
    lab.rise(steps, peers, all).is_some_and(|rise| rise > CLEAR_RISE && left * (1.0 - rise.powi(-2)) > 1.0 - left)
}
