//! `--explain` on the families that `probe` runs itself.

mod backend;
mod exact;
mod hypotheses;
mod inputs;
mod replay;
mod sink;
mod span;

use anyhow::Result;
use layerbisect_compare::{Pair, Report, Side, Status};
use layerbisect_dump::{Precision, Site};
use layerbisect_explain::{Backend, ExactCauses, Port, is_rounding};

use super::Job;
use crate::faults::{Edit, Faults};
use crate::models::Model;
use backend::Native;
use exact::Recognised;
use hypotheses::exact_cause;
use inputs::Inputs;
use replay::Replayer;

/// Adds the explanation to compare's report, and overrules its verdict where the replays know better.
/// Returns whether a bug outside the catalogue may hide under the noise.
pub fn explain(model: &Model, job: Job, report: &mut Report) -> Result<bool> {
    let Job { pair, repro, .. } = job;
    let inputs = Inputs::new(model, Port::new(pair, Side::Ours, report)?)?;
    let (port, replayer) = (&inputs.port, Replayer::new(&inputs));
    let mut readings = if port.ids == port.reference_ids { vec![Vec::new()] } else { exact::tokens::readings(&inputs) };
    // Right pixels clear the picture itself, whatever the ids suggest.
    let has_right_pixels = report.tap_report(Site::Pixels).is_some_and(|pixels| pixels.status <= Status::Noise);
    if has_right_pixels {
        readings.retain(|reading| !reading.iter().any(|found| matches!(found.injection.fault.edit, Edit::Picture(_))));
    }
    let mut recognised = likeliest_reading(&replayer, &readings, report.precision);
    // A wrong grid with right pixels is in the markers alone.
    let given = if has_right_pixels { Faults::default() } else { picture_faults(&recognised) };

    let backend = Native::new(&replayer, given);
    let diagnosis = job.diagnose(&backend, report)?;
    recognised.extend(explain_positions(&replayer, &backend.faults(&diagnosis.mistakes())));

    let mut exact = ExactCauses::default();
    exact.causes.extend(recognised.iter().map(|found| exact_cause(found, model)));
    if recognised.is_empty() {
        exact.rivals.extend(readings.iter().filter_map(|reading| Some(reading.last()?.injection.fault.id.into())));
        exact.rivals.dedup();
    }
    exact.describe_the_rest(port, report, &|ids| model.tokenizer.decode(ids));
    diagnosis.write_into(report, port, &exact, repro)?;
    if diagnosis.has_unexplained_step() && !reproduces_reference(model, pair, report)? {
        let advice = "pass the checkpoint that made REF as MODEL";
        report.notices.push(format!("{} does not reproduce the reference either; {advice}.", model.name));
    }
    Ok(exact.causes.is_empty() && diagnosis.leaves_room_for_a_bug())
}

fn picture_faults(reading: &[Recognised]) -> Faults {
    Faults(reading.iter().map(|found| found.injection.clone()).collect()).those(|found| found.fault.shapes_pictures())
}

/// Where the ids can be read in several ways, the first step after the pictures may bear out just one of them.
fn likeliest_reading(replayer: &Replayer, readings: &[Vec<Recognised>], precision: Precision) -> Vec<Recognised> {
    let is_borne_out = |reading: &[Recognised]| {
        let backend = Native::new(replayer, picture_faults(reading));
        backend.first_step_after_pictures().and_then(|step| is_rounding(&backend, step, precision)) == Some(true)
    };
    let mut left: Vec<_> = readings.iter().filter(|reading| readings.len() == 1 || is_borne_out(reading)).collect();
    if left.is_empty() {
        left.extend(readings);
    }
    // Forms of one fault are no rivals.
    left.dedup_by_key(|reading| Vec::from_iter(reading.iter().map(|found| found.injection.fault.id)));
    if let [reading] = left[..] { reading.clone() } else { Vec::new() }
}

fn explain_positions(replayer: &Replayer, faults: &Faults) -> Vec<Recognised> {
    let Inputs { model, port, .. } = replayer.inputs;
    let Some(ours) = replayer.inputs.own_positions() else { return Vec::new() };
    let picture_faults = faults.those(|injection| injection.fault.shapes_pictures());
    let Some(expected) = replayer.inputs.expected_positions(&picture_faults) else { return Vec::new() };
    let dumped = if port.has(Site::Positions.tap(true)) { ours.len() } else { port.ids.len() };
    let prompt = &replayer.framing(faults).prompt;
    exact::positions::Case { model, prompt, expected: &expected[..dumped], ours: &ours[..dumped] }.explain()
}

/// An error that nothing explains may come from replaying another checkpoint than the reference's.
fn reproduces_reference(model: &Model, pair: &Pair, report: &Report) -> Result<bool> {
    let inputs = Inputs::new(model, Port::new(pair, Side::Reference, report)?)?;
    let replayer = Replayer::new(&inputs);
    let backend = Native::new(&replayer, Faults::default());
    let first_layer = backend.steps().iter().position(|step| step.to.site > Site::Embed);
    Ok(first_layer.and_then(|step| is_rounding(&backend, step, Precision::Bf16)) != Some(false))
}
