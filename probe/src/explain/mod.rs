//! Names the bug in a port by reproducing it. `docs/explain.md` gives the method.

mod diagnosis;
mod evidence;
mod exact;
mod extent;
mod fit;
mod lab;
mod mimic;
mod non_finite;
mod port;
mod precision;
mod replay;
mod repro;
mod search;
mod step;
mod verdict;
mod wording;

use std::path::Path;

use anyhow::Result;
use layerbisect_compare::{Explanation, Pair, PrecisionSource, Report, Side, Status, Verdict};
use layerbisect_dump::{Precision, Site};

use crate::faults::{Edit, Faults};
use crate::models::Model;
use crate::progress;
use diagnosis::Diagnosis;
use exact::Recognised;
use lab::Lab;
use port::Port;
use replay::{Replayer, shapes_pictures};
use step::Step;

/// A tower step that compare finds within its floor is replayed only if it costs fewer operations than this.
const CHEAP_STEP: f64 = 5e9;

/// Adds the explanation to compare's report, and overrules its verdict where the replays know better.
pub fn explain(model: &Model, pair: &Pair, report: &mut Report, repro: Option<&Path>) -> Result<()> {
    repro.map(|folder| repro::check_folder(folder, pair)).transpose()?;
    report.explanation = Some(Explanation::default());
    if report.verdict == Verdict::Match || report.verdict == Verdict::Inconclusive && report.capture.is_some() {
        report.notices.extend(repro.map(|_| verdict::NO_REPRO.to_owned()));
        return Ok(());
    }
    let port = Port::new(model, pair, Side::Ours, report)?;
    let replayer = Replayer::new(&port);
    let mut stories = if port.ids == port.reference_ids { vec![Vec::new()] } else { exact::tokens::stories(&port) };
    // Right pixels clear the picture itself, whatever the ids suggest.
    let has_right_pixels = report.tap_report(Site::Pixels).is_some_and(|pixels| pixels.status <= Status::Noise);
    if has_right_pixels {
        stories.retain(|story| !story.iter().any(|found| matches!(found.injection.fault.edit, Edit::Picture(_))));
    }
    let mut recognised = likeliest_story(&replayer, &stories, report.precision);
    // A wrong grid with right pixels is in the markers alone.
    let given = if has_right_pixels { Faults::default() } else { picture_faults(&recognised) };

    let steps = steps_with(&replayer, &given);
    let (lab, diagnosis) = diagnose(&replayer, &steps, &given, report);
    recognised.extend(explain_positions(&replayer, &given.and(&diagnosis.faults())));

    let conclusion =
        verdict::Conclusion { lab: &lab, diagnosis: &diagnosis, recognised: &recognised, stories: &stories };
    let first_wrong = conclusion.write_into(report);
    if diagnosis.first_unexplained(&lab).is_some() {
        report.notices.extend(doubt_about_the_model(model, pair, report)?);
    }
    if let Some(folder) = repro {
        let written = first_wrong.map(|step| repro::write(&lab, step, folder)).transpose()?;
        report.notices.push(written.unwrap_or(verdict::NO_REPRO.into()));
    }
    Ok(())
}

fn picture_faults(story: &[Recognised]) -> Faults {
    Faults(story.iter().map(|found| found.injection.clone()).collect()).those(shapes_pictures)
}

fn steps_with(replayer: &Replayer, given: &Faults) -> Vec<Step> {
    let scene = replayer.scene(given);
    step::steps(replayer.port, scene.has_pictures.then(|| scene.prompt.grids()).as_deref())
}

/// Where the ids allow several stories, the first step after the pictures may bear out just one of them.
fn likeliest_story(replayer: &Replayer, stories: &[Vec<Recognised>], precision: Precision) -> Vec<Recognised> {
    let is_borne_out = |story: &&Vec<Recognised>| {
        let given = picture_faults(story);
        let steps = steps_with(replayer, &given);
        let lab = Lab::new(replayer, &steps, &given, precision);
        let sees_pictures = |&step: &usize| !steps[step].is_text() || !steps[step].borrowed.is_empty();
        let first = (0..steps.len()).find(sees_pictures).and_then(|step| lab.remainder(step, &Faults::default()));
        first.is_some_and(|left| left.excess <= 1.0)
    };
    let left: Vec<_> = stories.iter().filter(|story| stories.len() == 1 || is_borne_out(story)).collect();
    if let [story] = left[..] { story.clone() } else { Vec::new() }
}

fn diagnose<'a>(replayer: &'a Replayer, steps: &'a [Step], given: &'a Faults, report: &Report) -> (Lab<'a>, Diagnosis) {
    let at = |precision| {
        let lab = Lab::new(replayer, steps, given, precision);
        let diagnosis = diagnose_prompt_then_decode(&lab, report);
        (lab, diagnosis)
    };
    match report.precision_source {
        PrecisionSource::Assumed => {
            precision::diagnose_at_likeliest(&Lab::new(replayer, steps, given, report.precision), at)
        }
        _ => at(report.precision),
    }
}

/// A fault in the prompt also shows in the decode steps, so those are examined only after a healthy prompt.
fn diagnose_prompt_then_decode(lab: &Lab, report: &Report) -> Diagnosis {
    let has_bug = report.tap.is_some_and(|tap| matches!(tap.site, Site::Ids | Site::Positions));
    let examine = |decode: bool| {
        let is_suspect = |&index: &usize| {
            let step = &lab.steps[index];
            let is_fine = report.tap_report(step.to).is_some_and(|tap| tap.status <= Status::Noise);
            step.to.decode == decode && (step.is_text() || !is_fine || step.cost < CHEAP_STEP)
        };
        let suspects: Vec<usize> = (0..lab.steps.len()).filter(is_suspect).collect();
        Diagnosis::make(lab, &suspects, has_bug, &progress::bar("replay", suspects.len()))
    };
    let prompt = examine(false);
    if prompt.first_marked().is_some() || prompt.first_unexplained(lab).is_some() {
        return prompt;
    }
    let decode = examine(true);
    Diagnosis { examined: [prompt.examined, decode.examined].concat(), ..decode }
}

fn explain_positions(replayer: &Replayer, faults: &Faults) -> Vec<Recognised> {
    let (port, scene) = (replayer.port, replayer.scene(faults));
    let expected = port.own_positions().and_then(|_| port.expected_positions(&faults.those(shapes_pictures)));
    let Some((ours, expected)) = port.own_positions().zip(expected) else { return Vec::new() };
    let dumped = if port.has(Site::Positions.tap(true)) { ours.len() } else { port.ids.len() };
    exact::positions::Case {
        model: port.model,
        prompt: &scene.prompt,
        expected: &expected[..dumped],
        ours: &ours[..dumped],
    }
    .explain()
}

/// An error that nothing explains may come from replaying another checkpoint than the reference's.
fn doubt_about_the_model(model: &Model, pair: &Pair, report: &Report) -> Result<Option<String>> {
    let (port, healthy) = (Port::new(model, pair, Side::Reference, report)?, Faults::default());
    let (replayer, steps) = (Replayer::new(&port), step::steps(&port, None));
    let lab = Lab::new(&replayer, &steps, &healthy, Precision::Bf16);
    let first_layer = steps.iter().position(|step| step.to.site > Site::Embed);
    let is_off = first_layer.and_then(|step| lab.remainder(step, &healthy)).is_some_and(|left| left.excess > 1.0);
    Ok(is_off.then(|| {
        format!("{} does not reproduce the reference either; pass the checkpoint that made REF as MODEL.", model.name)
    }))
}
