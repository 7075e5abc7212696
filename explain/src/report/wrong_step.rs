//! Describes a step that no hypothesis explains.

use layerbisect_compare::{ByExpert, Report, StepDetails};
use layerbisect_dump::words::{ranges, relative_error};
use layerbisect_dump::{Part, Site};
use ndarray::{ArrayView2, Axis};

use super::causes::what;
use crate::backend::Pattern;
use crate::hypothesis::Candidates;
use crate::port::Port;
use crate::proof::thresholds::WRONG_ROW;
use crate::residuals::{Noise, Residuals, distance, norm, quantile};
use crate::search::{Diagnosis, Pin};

/// A channel stands out if its error is this many times that of the quietest quarter.
const WRONG_CHANNEL: f32 = 2.0 * WRONG_ROW;

/// Such channels are listed if they hold this share of the squared error.
const MOST_OF_THE_ERROR: f32 = 0.8;

/// `step` is the first unexplained one. The mistakes that were found are taken out first.
pub fn describe(
    diagnosis: &Diagnosis,
    port: &Port,
    report: &Report,
    step: usize,
) -> Option<(layerbisect_compare::Step, StepDetails)> {
    let (residuals, mistakes) = (&diagnosis.residuals, &diagnosis.mistakes());
    let (tap, left) = (residuals.step(step).to, residuals.residual(step, mistakes, Noise::Own)?);
    let rows = left.wrong_rows();
    let block = block(port, tap.site);
    let Sizes { error, noise, channels } = Sizes::of(residuals, step, mistakes, &rows).unwrap_or_default();

    let start = residuals.step(step).start();
    let mut summary = format!("The first step whose own error is too large runs from {start} to {tap}");
    if let Some(block) = block {
        summary += &format!(", so the bug is in the {block} block");
    }
    summary += &match tap.site {
        Site::Argmax => format!(". The choices in rows {} are no near-ties.", list(&rows)),
        _ => format!(
            ". {} of {} rows are wrong ({}), by {} where rounding gives {}, {}.",
            rows.len(),
            left.rows.len(),
            list(&rows),
            relative_error(error),
            relative_error(noise),
            if channels.is_empty() { "across the channels".into() } else { format!("in channels {}", list(&channels)) }
        ),
    };
    let present = left.rows.iter().position(|error| !error.is_nan()).unwrap_or(0)..left.rows.len();
    summary
        .extend(super::rows::pattern(tap, &rows, present, &report.layout).map(|rows| format!(" It is wrong {rows}.")));

    let mut details = StepDetails::default();
    let module_of = |block| residuals.replays.backend.module_of(step, block);
    if let Some(shape) = report.experts.as_ref().filter(|experts| experts.tap == tap).and_then(ByExpert::shape) {
        summary += &format!(" The error is in {shape}.");
        (details.site, details.shape) = (module_of(Part::Mlp), Some(shape));
    } else if let Some((pin, explained)) = diagnosis.pin() {
        let share = (1000.0 * explained).floor() / 10.0;
        let evidence = match pin {
            Pin::Gains(Pattern::Origin, _) => "The mistake is there, or in the norm that feeds it".into(),
            Pin::Gains(pattern, _) if !pattern.is_by_row() => {
                format!("That was fitted on half of those rows, and explains {share}% of the error in the others")
            }
            _ => format!("That explains {share}% of their error"),
        };
        (details.site, details.shape, details.gains) = match pin {
            Pin::Gains(_, gains) => (Some(gains.site.clone()), Some(gains.shape.clone()), gains.values.clone()),
            Pin::InSomeRows(candidate) => {
                let shape = format!("the code for those rows {}", what(candidate));
                (candidate.hypothesis.wording.site.clone(), Some(shape), Vec::new())
            }
        };
        summary.extend(details.shape.iter().map(|shape| format!(" In the port, {shape}. {evidence}.")));
        if let Pin::Gains(_, gains) = pin {
            summary.extend(gains.alternatives.iter().map(|site| format!(" It may as well be in `{site}`.")));
        }
    } else {
        details.site = match block {
            Some("attn") => module_of(Part::Attn),
            Some("mlp") => module_of(Part::Mlp),
            _ => None,
        };
    }
    let block = block.map(str::to_owned);
    Some((layerbisect_compare::Step { tap, block, error, noise, rows, channels, summary }, details))
}

/// The step's own relative errors, grouped by expert. `None` unless the step is one layer of a mixture.
pub fn by_expert(residuals: &Residuals, port: &Port, step: usize) -> Option<ByExpert> {
    let healthy = Candidates::HEALTHY;
    let (evidence, exact) = (residuals.float_evidence(step)?, residuals.replays.exact(step, healthy)?);
    let (ours, exact, left) = (evidence.ours(), evidence.cut(&exact), residuals.residual(step, healthy, Noise::Own)?);
    let mut errors = vec![f32::NAN; evidence.present.start];
    errors.extend(ours.outer_iter().zip(exact.outer_iter()).map(|(ours, exact)| distance(ours, exact) / norm(exact)));
    port.pair.by_expert(residuals.step(step).to, &errors, |row| left.rows[row] > WRONG_ROW)
}

/// The part of a layer that the step leaves the bug in. A replay goes on from each block's output that the port dumped.
fn block(port: &Port, site: Site) -> Option<&'static str> {
    let Site::Layer(layer, part) = site else { return None };
    let [has_attn, has_mlp] = [Part::Attn, Part::Mlp].map(|part| port.has(Site::Layer(layer, part)));
    match (part, has_attn, has_mlp) {
        (Part::Attn, ..) | (Part::Out, false, true) => Some("attn"),
        (Part::Mlp, ..) | (Part::Out, true, false) => Some("mlp"),
        (Part::Out, true, true) => Some("residual"),
        _ => None,
    }
}

#[derive(Default)]
struct Sizes {
    /// The wrong rows' median relative error.
    error: f64,
    /// And what rounding gives them.
    noise: f64,
    /// The channels that hold the error, if only some do.
    channels: Vec<usize>,
}

impl Sizes {
    fn of(residuals: &Residuals, step: usize, mistakes: &Candidates, wrong: &[usize]) -> Option<Self> {
        let (evidence, replay) = (residuals.float_evidence(step)?, residuals.replay(step, mistakes, 1)?);
        let (exact, first) = (evidence.cut(&replay.exact), evidence.present.start);
        let rows: Vec<usize> = if wrong.is_empty() { evidence.present.clone().collect() } else { wrong.to_vec() };
        let typical = |difference: ArrayView2<f32>| {
            let relative = |&row: &usize| norm(difference.row(row - first)) / norm(exact.row(row - first));
            quantile(&rows.iter().map(relative).collect::<Vec<_>>(), 0.5)
        };

        let squares = evidence.weighed_residual(&replay.exact).mapv(|error| error * error).mean_axis(Axis(0))?.to_vec();
        let limit = WRONG_CHANNEL.powi(2) * quantile(&squares, 0.25) as f32;
        let mut channels: Vec<usize> = (0..squares.len()).filter(|&channel| squares[channel] > limit).collect();
        let held: f32 = channels.iter().map(|&channel| squares[channel]).sum();
        if held <= MOST_OF_THE_ERROR * squares.iter().sum::<f32>() {
            channels.clear();
        }
        let (error, noise) = (typical((&evidence.ours() - &exact).view()), typical(evidence.cut(&replay.noise[0])));
        Some(Self { error, noise, channels })
    }
}

/// Rising numbers as runs, such as `0-3, 7, ...`.
fn list(numbers: &[usize]) -> String {
    let ranges = ranges(numbers);
    let mut runs: Vec<&str> = ranges.split(',').collect();
    if runs.len() > 6 {
        runs.splice(5..runs.len() - 1, ["..."]);
    }
    runs.join(", ")
}
