//! What a reader should know about how the dumps were read and judged.

use layerbisect_dump::Precision;

use super::Context;
use crate::align::Aligned;
use crate::floors::Floors;
use crate::words::{self, tap_list};
use crate::{Advice, FloorSource, Pair, PrecisionSource, Report, Status, Verdict};

pub(super) fn notices(report: &Report, context: &Context) -> Vec<String> {
    let pair = context.floors.pair;
    let mut notices: Vec<String> = pair.sides().flat_map(Aligned::notices).collect();
    notices.extend(same_dump_notices(pair));
    notices.extend(checkpoint_notice(report, context));
    notices.extend(health_notice(context.floors));
    notices.extend(precision_notice(report, context));
    notices.extend(floor_notice(report, context));
    notices.extend(context.pixel_rounding.map(|levels| {
        let levels = words::count(levels.round().max(1.0) as usize, "grey level");
        format!("Pixels differ by at most {levels}: that is decoder or resize rounding, not a bug.")
    }));
    notices.extend(reroute_notice(report));
    let non_finite = report.taps.iter().find(|tap| tap.first_non_finite().is_some());
    notices.extend(non_finite.filter(|tap| Some(tap.tap) != report.tap).and_then(|tap| tap.detail.clone()));
    notices.extend(print_out_notices(report, pair));
    notices
}

fn same_dump_notices(pair: &Pair) -> impl Iterator<Item = String> {
    let place = |side: &Aligned| side.dump.path().canonicalize().ok();
    let others = [(Some(&pair.reference), "the reference"), (pair.healthy.as_ref(), "the dump of --floor-from")];
    let same =
        others.into_iter().filter(move |(other, _)| other.is_some_and(|other| place(other) == place(&pair.ours)));
    let ours = pair.ours.dump.path().display();
    same.map(move |(_, role)| format!("{ours} is both the port's dump and {role}, so it is judged against itself."))
}

/// Of the taps before the first wrong one: after it, rows take other experts because they are wrong.
fn reroute_notice(report: &Report) -> Option<String> {
    let sound = report.taps.iter().take_while(|tap| Some(tap.tap) != report.tap);
    let rerouted: Vec<_> = sound.filter(|tap| !tap.rerouted.is_empty()).collect();
    let most = rerouted.iter().max_by_key(|tap| tap.rerouted.len())?;
    Some(format!(
        "From {} on, rounding may have flipped a near-tie between experts in up to {} of {}. Those are judged apart \
         from the others.",
        rerouted[0].tap,
        most.rerouted.len(),
        words::count(most.rows, words::row_word(most.tap))
    ))
}

/// Two names may be one checkpoint, so they are only worth a word where the values differ too.
fn checkpoint_notice(report: &Report, context: &Context) -> Option<String> {
    let pair = context.floors.pair;
    let [reference, ours] = [&pair.reference, &pair.ours].map(|side| side.manifest()?.model.as_deref());
    let (reference, ours) = reference.zip(ours).filter(|(reference, ours)| reference != ours)?;
    (report.verdict == Verdict::Diverged)
        .then(|| format!("The reference ran {reference} and the port {ours}; check that these are one checkpoint."))
}

fn print_out_notices(report: &Report, pair: &Pair) -> Vec<String> {
    let Some(printed) = pair.ours.dump.excerpts().map(|(_, excerpt)| excerpt.rows).max() else { return Vec::new() };
    let weak = "A print-out shows 36 values of a tensor and its sum. That is weak evidence: it finds gross errors, and \
                says almost nothing about the rows in between.";
    let rows = pair.reference.rows;
    let misfit = (printed != 1 && printed != rows && report.verdict != Verdict::Diverged).then(|| {
        format!(
            "The print-out has {printed} rows and the reference {rows}, so they can't be compared. Run the same prompt, \
             in one micro-batch."
        )
    });
    misfit.into_iter().chain([weak.to_owned()]).collect()
}

fn health_notice(floors: Floors) -> Option<String> {
    let path = floors.pair.healthy.as_ref()?.dump.path().display();
    floors.precision_of_healthy_dump().is_none().then(|| {
        format!("{path} is itself further off than q4 rounding explains. If it is not healthy, its floors hide bugs.")
    })
}

fn precision_notice(report: &Report, context: &Context) -> Option<String> {
    (report.precision_source == PrecisionSource::Assumed && context.floors.healthy.is_none())
        .then(|| Advice::BF16_IS_ASSUMED.to_owned())
}

fn floor_notice(report: &Report, context: &Context) -> Option<String> {
    let with = |source| report.taps.iter().filter(move |tap| tap.noise.is_some_and(|floor| floor.source == source));
    let precision = report.precision;
    if context.floors.healthy.is_some() {
        let others =
            with(FloorSource::Measured).chain(with(FloorSource::BuiltIn)).filter(|tap| tap.status != Status::Match);
        let others = tap_list(others.map(|tap| tap.tap));
        return (!others.is_empty())
            .then(|| format!("The healthy dump gives no floor for {others}; that of {precision} is used."));
    }
    let argmax_lacks_floor =
        report.argmax.as_ref().is_some_and(|argmax| argmax.floor.is_none() && argmax.agreement < 1.0);
    let is_guessed = with(FloorSource::BuiltIn).any(|tap| tap.status != Status::Match) || argmax_lacks_floor;
    (is_guessed && precision != Precision::F32).then(|| {
        format!("No {precision} floor was measured, so a cautious built-in one is used; `reference --floor {precision}` measures it.")
    })
}
