//! For our own families: the worker takes up the steps that the catalogue leaves unexplained.

use layerbisect_compare::{Report, Verdict};
use layerbisect_explain::out_of_time;

use super::{Job, Loading, explain_steps};

/// Adds the worker's causes to `report`, which holds the catalogue's. It stays as it is if the worker finds nothing.
pub fn second_look(loading: &Loading, job: Job, report: &mut Report) {
    if !job.progress.must_stop() {
        add_causes(loading, Job { repro: None, options_to_adapt: None, ..job }, report);
    }
    if job.progress.was_cut_short() {
        out_of_time(report);
    }
}

fn add_causes(loading: &Loading, job: Job, report: &mut Report) {
    let explained: Vec<_> = report.details.causes.iter().flat_map(|cause| cause.taps.clone()).collect();
    let unexplained = report.explanation.as_ref().and_then(|explanation| Some(explanation.step.as_ref()?.tap));
    let mut derived = report.clone();
    if let Err(error) =
        explain_steps(loading, job, &mut derived, &|tap| Some(tap) == unexplained || !explained.contains(&tap))
    {
        return report.notices.push(format!("Only the catalogue was searched: {error:#}."));
    }
    let (Some(own), Some(theirs)) = (&report.explanation, &mut derived.explanation) else { return };
    // The catalogue's backend has dealt with the ids and positions.
    let new =
        theirs.causes.drain(..).zip(derived.details.causes.drain(..)).filter(|(_, details)| !details.taps.is_empty());
    let mut causes: Vec<_> = own.causes.iter().cloned().zip(report.details.causes.clone()).chain(new).collect();
    if causes.len() == own.causes.len()
        && derived.details.step.site.is_none()
        && (own.step.is_some() || theirs.step.is_none())
    {
        return;
    }
    // What the error resembles says more than where it lies.
    if causes.is_empty() && own.step.is_none() && report.verdict == Verdict::Diverged {
        derived.next.clone_from(&report.next);
    }
    causes.sort_by_key(|(_, details)| details.taps.first().copied());
    (theirs.causes, derived.details.causes) = causes.into_iter().unzip();
    theirs.cause = theirs.causes.first().cloned();
    let steps = &mut derived.details.steps;
    for (all, own) in [(&mut steps.replayed, &report.details.steps.replayed), (&mut steps.wrong, &explained)] {
        all.extend(own);
        all.sort();
        all.dedup();
    }
    let mut seen = std::collections::HashSet::new();
    derived.notices.retain(|notice| seen.insert(notice.clone()));
    *report = derived;
}
