//! Turns findings into the report's causes and step.

use layerbisect_compare::{Cause, CauseValue, Step};
use layerbisect_dump::words;
use layerbisect_dump::{Part, Site};
use tch::Kind;

use super::evidence::{Contrast, quantile};
use super::exact::Recognised;
use super::extent::Finding;
use super::lab::Lab;
use super::non_finite::{OVERFLOW, first_non_finite};
use crate::faults::{Edit, Faults, Injection, Values};
use crate::models::Model;
use crate::tensors::{sum_last, take_rows, to_host};

/// A row or a channel is listed as wrong above this many times its noise.
pub const WRONG: f32 = 3.5;

pub fn recognised_cause(found: &Recognised, model: &Model) -> Cause {
    cause(&found.injection, model, 1.0, found.evidence.clone())
}

/// `all` are the faults that were found, and `others` those without this one.
pub fn replayed_cause(lab: &Lab, finding: &Finding, all: &Faults, others: &Faults) -> Cause {
    let (first, injection) = (finding.steps[0], &finding.injection);
    let tap = lab.steps[first].to;
    let contrast: Contrast = finding.steps.iter().map(|&step| lab.quick_contrast(step, all, others)).sum();
    if let Some(row) =
        first_non_finite(lab, first).filter(|_| injection.fault.id == OVERFLOW || contrast.clearance() < 6.0)
    {
        let replay = match injection.fault.id {
            OVERFLOW => {
                "stays finite in f32, and no other fault blows up like it. A row that is masked whole would look the same"
            }
            _ => "is finite in f32, and doing the same makes it overflow too",
        };
        let evidence =
            format!("{tap} has the first NaN or Inf, in row {row}. On the port's own input the step {replay}.");
        return cause(injection, lab.model(), 1.0, evidence);
    }
    let explained = (1.0 - lab.energy(&finding.steps, all) / lab.energy(&finding.steps, others)).clamp(0.0, 1.0);
    let share = format!("{}%", (1000.0 * explained).floor() / 10.0);
    let place = match &finding.steps[1..] {
        [] => tap.to_string(),
        [second] => format!("{tap} and {}", lab.steps[*second].to),
        more => format!("{tap} and {} later taps", more.len()),
    };
    let evidence = if tap.site == Site::Argmax {
        let flips = |faults| {
            lab.remainder(first, faults).map_or(0, |left| left.rows.iter().filter(|&&regret| regret > 0.0).count())
        };
        format!(
            "The port's choices differ from a healthy replay's in {} rows. Doing the same as the port leaves {}, and \
             takes away {share} of the logit that they give up, in squares.",
            flips(others),
            flips(all)
        )
    } else {
        format!(
            "Doing the same on the port's own input reproduces {share} of its error at {place}, and the rest is {} \
             rounding. The port has the fault's signature at {:.2} times its size.",
            lab.precision,
            contrast.ratio()
        )
    };
    cause(injection, lab.model(), explained, evidence)
}

fn cause(injection: &Injection, model: &Model, explained: f64, mut evidence: String) -> Cause {
    let Injection { fault, setting, layers } = injection;
    let value = match fault.values {
        _ if fault.id == OVERFLOW => None,
        Values::None => None,
        Values::Names(_) => Some(CauseValue::Text(setting.name.into())),
        _ if setting.number.fract() == 0.0 => Some(CauseValue::Integer(setting.number as i64)),
        _ => Some(CauseValue::Number(setting.number)),
    };
    let final_norm = injection.final_norm(model);
    let numbered: Vec<usize> = layers.iter().flatten().copied().filter(|&layer| Some(layer) != final_norm).collect();
    let place = match fault.edit {
        Edit::Positions(_) if layers.is_some() => ", inside its layers",
        Edit::Norm(_) if layers.is_some() && numbered.is_empty() => ", in the final norm",
        _ => "",
    };
    let what = format!("The port {}{place}.", fault.wrong.replace('`', ""));
    if !matches!(fault.edit, Edit::Ids(_) | Edit::Layout(_)) && fault.id != OVERFLOW {
        evidence += &format!(" `probe --fault {}` makes the same mistake.", shortest_flag(injection, model));
    }
    Cause { id: fault.id.into(), value, layers: numbered, explained, what, evidence, fix: fault.fix.into() }
}

/// What to do about a fault that is too faint to be named.
pub fn likeness(lab: &Lab, finding: &Finding, has_causes: bool) -> String {
    format!(
        "{}The error at {} resembles `--fault {}`, but beside {} rounding a look-alike would fit as well, so it is not \
         named. Try a longer prompt, a finer precision, or --weights for a quantised port.",
        if has_causes { "Make that change, dump again and compare. " } else { "" },
        lab.steps[finding.steps[0]].to,
        shortest_flag(&finding.injection, lab.model()),
        lab.precision
    )
}

/// Without its layers, if it acts in the same ones then.
fn shortest_flag(injection: &Injection, model: &Model) -> Injection {
    let everywhere = injection.fault.layers_in(model).into_iter().chain(injection.final_norm(model)).collect();
    let is_inside = matches!(injection.fault.edit, Edit::Positions(_));
    let layers = injection.layers.clone().filter(|layers| !layers.is_empty() && (is_inside || *layers != everywhere));
    Injection { layers, ..injection.clone() }
}

/// Describes a step whose own error is too large, with the known `faults` taken out.
pub fn unexplained_step(lab: &Lab, step: usize, faults: &Faults) -> Option<Step> {
    let (tap, left) = (lab.steps[step].to, lab.remainder(step, faults)?);
    let rows: Vec<usize> = (0..left.rows.len()).filter(|&row| left.rows[row] > WRONG).collect();
    let block = match tap.site {
        Site::Layer(_, Part::Attn) => Some("attn"),
        Site::Layer(_, Part::Mlp) => Some("mlp"),
        Site::Layer(layer, Part::Out) if lab.replayer.port.has(Site::Layer(layer, Part::Mlp)) => {
            Some(if lab.replayer.port.has(Site::Layer(layer, Part::Attn)) { "residual" } else { "attn" })
        }
        Site::Layer(layer, Part::Out) if lab.replayer.port.has(Site::Layer(layer, Part::Attn)) => Some("mlp"),
        _ => None,
    };
    let start = lab.steps[step].from.map_or("the inputs".into(), |from| from.to_string());
    let mut summary = format!("The first step whose own error is too large runs from {start} to {tap}");
    summary += &block.map_or(String::new(), |block| format!(", so the bug is in the {block} block"));
    let (error, noise, channels) = sizes(lab, step, faults, &rows).unwrap_or_default();
    summary += &match tap.site {
        Site::Argmax => format!(". The choices in rows {} are no near-ties.", list(&rows)),
        _ => format!(
            ". {} of {} rows are wrong ({}), by {} where rounding gives {}, {}.",
            rows.len(),
            left.rows.len(),
            list(&rows),
            words::relative_error(error),
            words::relative_error(noise),
            if channels.is_empty() { "across the channels".into() } else { format!("in channels {}", list(&channels)) }
        ),
    };
    Some(Step { tap, block: block.map(str::to_owned), error, noise, rows, channels, summary })
}

/// The wrong rows' median relative error and noise, and the channels that hold the error if only some do.
fn sizes(lab: &Lab, step: usize, faults: &Faults, wrong: &[usize]) -> Option<(f64, f64, Vec<usize>)> {
    let ((ours, first), replay) = (lab.ours(step)?, lab.replay(step, faults, 1)?);
    let present = first..first + crate::tensors::row_count(&ours);
    let [exact, noisy] = [&replay.exact, &replay.noisy[0]].map(|rows| take_rows(rows, &present));
    let relative = |rows: &tch::Tensor| {
        let errors: Vec<f32> =
            to_host(&(sum_last(&(rows - &exact).square(), false) / sum_last(&exact.square(), false)).sqrt());
        let of_wrong: Vec<f32> = wrong.iter().map(|row| errors[row - first]).collect();
        quantile(if wrong.is_empty() { &errors } else { &of_wrong }, 0.5)
    };
    let residual = lab.rows_evidence(step)?.residual(&replay.exact);
    let by_channel: Vec<f32> = to_host(&residual.square().mean_dim(0, false, Kind::Float).sqrt());
    let quiet = quantile(&by_channel, 0.25) as f32;
    let channels: Vec<usize> =
        (0..by_channel.len()).filter(|&channel| by_channel[channel] > 2.0 * WRONG * quiet).collect();
    let energy =
        |channels: &mut dyn Iterator<Item = usize>| channels.map(|channel| by_channel[channel].powi(2)).sum::<f32>();
    let holds_the_error = energy(&mut channels.iter().copied()) > 0.8 * energy(&mut (0..by_channel.len()));
    Some((relative(&ours), relative(&noisy), if holds_the_error { channels } else { Vec::new() }))
}

/// Rising numbers as runs, such as `0-3, 7, ...`.
fn list(numbers: &[usize]) -> String {
    let ranges = words::ranges(numbers);
    let mut runs: Vec<&str> = ranges.split(',').collect();
    if runs.len() > 6 {
        runs.splice(5..runs.len() - 1, ["..."]);
    }
    runs.join(", ")
}
