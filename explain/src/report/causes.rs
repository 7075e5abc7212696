//! Puts a finding into words.

use itertools::Itertools;
use layerbisect_compare::{Cause, CauseDetails, CauseValue};
use layerbisect_dump::Site;

use crate::hypothesis::{Candidate, Candidates, Parameter, Wording};
use crate::proof::thresholds::Z_SCORE;
use crate::residuals::{Noise, Residuals};
use crate::search::{Finding, in_prompt_only};
use crate::worded::Worded;

/// A mistake that was recognised in ids or positions, which leave nothing unexplained.
pub fn exact_cause(candidate: &Candidate, evidence: &str) -> Worded {
    cause(candidate, 1.0, evidence.to_owned())
}

/// `all` are the mistakes that were found, this one among them.
pub fn replayed_cause(residuals: &Residuals, finding: &Finding, all: &Candidates) -> Worded {
    let mut worded = with_evidence(residuals, finding, all);
    worded.details.taps = finding.steps.iter().map(|&step| residuals.step(step).to).collect();
    if finding.candidate.hypothesis.traits.is_users {
        worded.cause.layers = worded.details.taps.iter().filter_map(|tap| tap.site.layer()).dedup().collect();
    }
    worded
}

fn with_evidence(residuals: &Residuals, finding: &Finding, all: &Candidates) -> Worded {
    let Finding { candidate, steps } = finding;
    let (others, tap) = (all.other_than(candidate), residuals.step(steps[0]).to);
    let projection = residuals.project(steps, all, &others, Noise::Healthy);
    let is_overflow = candidate.hypothesis.traits.is_overflow;
    if let Some(row) = residuals.replays.first_non_finite(steps[0])
        && (is_overflow || projection.z_score() < Z_SCORE)
    {
        let replay = match is_overflow {
            true => "stays finite in f32, and its largest values would overflow as the port's do",
            false => "is finite in f32, and doing the same makes it overflow too",
        };
        let evidence =
            format!("{tap} has the first NaN or Inf, in row {row}. On the port's own input the step {replay}.");
        return cause(candidate, 1.0, evidence);
    }

    let explained = (1.0 - residuals.share_left(steps, all, &others)).clamp(0.0, 1.0);
    let share = format!("{}%", (1000.0 * explained).floor() / 10.0);
    if tap.site == Site::Argmax {
        let [before, after] = [&others, all].map(|mistakes| flips(residuals, steps[0], mistakes));
        let evidence = format!(
            "The port's choices differ from a healthy replay's in {before} rows. Doing the same as the port leaves \
             {after}, and takes away {share} of the logit that they give up, in squares."
        );
        return cause(candidate, explained, evidence);
    }
    let place = match &steps[1..] {
        [] => tap.to_string(),
        [second] => format!("{tap} and {}", residuals.step(*second).to),
        more => format!("{tap} and {} later taps", more.len()),
    };
    let evidence = format!(
        "Doing the same on the port's own input reproduces {share} of its error at {place}, and the rest is {} \
         rounding. The port has the fault's signature at {:.2} times its size.",
        residuals.precision,
        projection.size()
    );
    match in_prompt_only(residuals, finding, all) {
        Some(restricted) => cause(&restricted, explained, evidence + " The port's decode steps don't have it."),
        None => cause(candidate, explained, evidence),
    }
}

fn flips(residuals: &Residuals, step: usize, mistakes: &Candidates) -> usize {
    let left = residuals.residual(step, mistakes, Noise::Own);
    left.map_or(0, |left| left.rows.iter().filter(|&&regret| regret > 0.0).count())
}

fn cause(candidate: &Candidate, explained: f64, mut evidence: String) -> Worded {
    let Wording { id, fix, program, final_norm, site, source, .. } = &candidate.hypothesis.wording;
    let all_layers = candidate.layers.iter().flatten().copied();
    let layers: Vec<usize> = all_layers.filter(|&layer| Some(layer) != *final_norm).collect();
    let is_in_final_norm = final_norm.is_some() && candidate.layers.is_some() && layers.is_empty();
    let what = format!("The port {}{}.", what(candidate), if is_in_final_norm { ", in the final norm" } else { "" });
    let mut details = CauseDetails::default();
    (details.site, details.source) = (site.clone(), source.clone());
    if let Some(program) = program {
        details.reproduce = Some(vec![program.clone(), "--fault".into(), flag(candidate)]);
        evidence += &format!(" `{program} --fault {}` makes the same mistake.", flag(candidate));
    }
    let others = candidate.synonyms.iter().filter_map(|same| place(&same.hypothesis.wording));
    let others =
        others.filter(|other| Some(other) != place(&candidate.hypothesis.wording).as_ref()).unique().join(", ");
    if !others.is_empty() {
        evidence += &format!(" No dump can tell it from a mistake in {others}, so look there too.");
    }
    let cause = Cause { id: id.clone(), value: value(candidate), layers, explained, what, evidence, fix: fix.clone() };
    Worded { cause, details }
}

fn place(wording: &Wording) -> Option<String> {
    let line = wording.source.as_ref().map(|source| format!("{}:{}", source.file, source.line));
    wording.site.as_ref().map(|site| format!("`{site}`")).or(line)
}

/// Completes "The port ...".
pub fn what(candidate: &Candidate) -> String {
    let value = value(candidate).map(|value| value.brief()).unwrap_or_default();
    candidate.hypothesis.wording.what.replace("{value}", &value)
}

fn value(candidate: &Candidate) -> Option<CauseValue> {
    match (candidate.parameter(), candidate.setting.number) {
        _ if candidate.hypothesis.traits.is_overflow => None,
        (Parameter::None | Parameter::Choice(_), _) => {
            candidate.value().map(|name| name.parse().map_or(CauseValue::Text(name), CauseValue::Integer))
        }
        (_, number) if number.fract() == 0.0 => Some(CauseValue::Integer(number as i64)),
        (_, number) => Some(CauseValue::Number(number)),
    }
}

/// The value of `--fault`. It names no layers if it acts in the same ones without.
pub fn flag(candidate: &Candidate) -> String {
    let default = candidate.hypothesis.wording.default_layers.as_ref();
    let layers = candidate.layers.clone().filter(|layers| !layers.is_empty() && Some(layers) != default);
    candidate.in_layers(layers).to_string()
}
