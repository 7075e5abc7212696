//! The report's notices, and what to do next.

use std::ffi::OsStr;

use layerbisect_dump::{Part, Precision, Site, Stage, Tap};

use crate::capture::Mistake;
use crate::floors::Floors;
use crate::measure::Measured;
use crate::pair::Aligned;
use crate::text::{self, EXPLAIN_COMMAND, tap_list};
use crate::{FloorSource, Options, Pair, Pattern, PrecisionSource, Report, Status, Verdict, judge};

/// No 16-bit arithmetic gets a whole layer this close.
const ONLY_F32: f64 = 1e-5;

pub(crate) struct Context<'a> {
    pub options: &'a Options,
    pub floors: Floors<'a>,
    pub measured: &'a Measured,
    pub mistakes: &'a [Mistake],
    pub pixel_rounding: Option<f64>,
}

pub(crate) fn advise(report: &mut Report, context: &Context) {
    let pair = context.floors.pair;
    let mut notices: Vec<String> = pair.sides().flat_map(Aligned::notices).collect();
    notices.extend(checkpoint_notice(report, context));
    notices.extend(health_notice(context.floors));
    notices.extend(precision_notice(report, context));
    notices.extend(floor_notice(report, context));
    notices.extend(context.pixel_rounding.map(|levels| {
        let levels = text::count(levels.round().max(1.0) as usize, "grey level");
        format!("Pixels differ by at most {levels}: that is decoder or resize rounding, not a bug.")
    }));
    let non_finite = report.taps.iter().find(|tap| tap.first_non_finite().is_some());
    notices.extend(non_finite.filter(|tap| Some(tap.tap) != report.tap).and_then(|tap| tap.detail.clone()));
    notices.extend(print_out_notices(report, pair));
    report.notices = notices;
    report.next = next(report, context);
}

/// Whether the precision was only assumed, and the port's first layer is as exact as f32.
pub(crate) fn looks_like_f32(report: &Report) -> bool {
    let first_layer = report.taps.iter().find(|tap| matches!(tap.tap.site, Site::Layer(_, Part::Out)));
    report.precision_source == PrecisionSource::Assumed
        && first_layer.is_some_and(|tap| tap.rows > 0 && tap.status == Status::Match && tap.max < ONLY_F32)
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
        .then(|| "The port's precision is not stated, so bf16 rounding is allowed; --precision sets it.".to_owned())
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

fn next(report: &Report, context: &Context) -> String {
    let pair = context.floors.pair;
    let [reference, ours] = [&pair.reference, &pair.ours].map(|side| shell_word(side.dump.path()));
    let apart_from_pixels = format!(
        "To test the later stages apart from the pixels, feed the port the reference's pixels, or run `reference MODEL \
         --inputs-from {ours}` and compare with that."
    );
    match (report.verdict, report.tap, context.mistakes.first()) {
        (Verdict::Diverged, Some(tap), _) => {
            let explain = format!("{EXPLAIN_COMMAND} {reference} {ours}{}` names the cause.", flags(context.options));
            let hint = quantisation_hint(report, context);
            let check =
                format!("{} {}.", if hint.is_some() { "If not, check" } else { "Check" }, suspects(report, tap));
            let parts = [hint, Some(check), narrowing(report, tap), Some(explain)];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        }
        (_, _, Some(mistake)) => mistake.fix.clone(),
        _ if !report.taps.iter().any(|tap| tap.tap.site.stage() == Stage::Layers) => {
            "No tap of the layers stage is in both dumps. Dump layer.N.out from the port, or at least argmax."
                .to_owned()
        }
        _ if context.pixel_rounding.is_some() => apart_from_pixels,
        (Verdict::Inconclusive, ..) => {
            "Dump layer.N.out or final_norm on both sides, or make REF with `reference`, which keeps the margins."
                .to_owned()
        }
        _ => after_pass(report),
    }
}

/// The flags that another command needs to read and judge the dumps as this one did.
fn flags(options: &Options) -> String {
    let precision = options.precision.map(|precision| format!(" --precision {precision}"));
    let healthy = options.floor_from.iter().map(|path| format!(" --floor-from {}", shell_word(path)));
    let rules = options.map.iter().map(|rule| format!(" --map {}", shell_word(rule)));
    precision.into_iter().chain(healthy).chain(rules).collect()
}

fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::try_quote(&word).unwrap_or_else(|_| word.clone()).into_owned()
}

fn after_pass(report: &Report) -> String {
    let layers = || report.taps.iter().filter(|tap| tap.tap.site.stage() == Stage::Layers);
    let has = |wanted: fn(Tap) -> bool| layers().any(|tap| wanted(tap.tap));
    let advice = if report.verdict == Verdict::Noise && looks_like_f32(report) {
        "The first layer is exact and later taps are not. If the port computes in f32, pass --precision f32."
    } else if !has(|tap| !tap.site.is_integer()) {
        "Only argmax was compared past the inputs, and small bugs leave it alone. Dump layer.N.out to be sure."
    } else if !has(|tap| tap.site >= Site::FinalNorm) {
        "What was dumped is fine. Add final_norm and argmax to cover the rest of the model."
    } else if report.verdict == Verdict::Noise && report.precision.is_quantised() {
        "Quantisation can hide small bugs. `probe --explain` looks under the noise, of which a reference made with `--weights` leaves little."
    } else if !has(|tap| tap.decode) {
        "Nothing to fix here. Decode steps (--decode N), a longer prompt and other picture sizes test more."
    } else {
        "Nothing to fix here. A longer prompt and other picture sizes test more."
    };
    advice.to_owned()
}

/// Quantisation shows from the first text tap on, in every row, and stays within a quantised floor throughout.
fn quantisation_hint(report: &Report, context: &Context) -> Option<String> {
    let first = report.tap_report(report.tap?).filter(|tap| tap.noise.is_some() && tap.tap.site.is_per_token())?;
    let first_output = report.taps.iter().find(|tap| tap.tap.site >= Site::Layer(0, Part::Out))?;
    let opening_row = first.errors.iter().find(|error| !error.is_nan())?;
    let is_everywhere = f64::from(*opening_row) > 0.1 * first.median;
    if report.precision_source == PrecisionSource::Flag || first.tap > first_output.tap || !is_everywhere {
        return None;
    }
    let fits = |&precision: &Precision| {
        let judged = judge::judge(Floors { precision, healthy: None, ..context.floors }, context.measured);
        precision > report.precision && judged.taps.iter().all(|tap| tap.status != Status::Diverged)
    };
    let precision = [Precision::Q8, Precision::Q4].into_iter().find(fits)?;
    Some(format!(
        "This error looks like quantisation: if the port's weights are quantised, pass --precision {precision}."
    ))
}

/// Where such an error usually comes from.
fn suspects(report: &Report, tap: Tap) -> &'static str {
    let is_non_finite = report.tap_report(tap).is_some_and(|tap| tap.first_non_finite().is_some());
    match (tap.site, report.pattern) {
        _ if is_non_finite => "for an overflow of half precision, a row that is masked whole, or memory never written",
        (Site::Ids, _) if tap.decode => "that the port decodes greedily, and its cache",
        (Site::Ids, _) => "the chat template, the start token and how pictures are expanded",
        (Site::Pixels, _) => "the channel order, normalisation, resize filter, orientation and patch order",
        (Site::VisionEmbed, _) => "the patch embedding and how the position table is resampled",
        (Site::VisionLayer(_), _) => "that tower layer's mask and activation, and any merger before it",
        (Site::Pooled | Site::Deepstack(_), _) => "the projector, and the tower if it was not dumped",
        (Site::Embed, Some(Pattern::ImageRows)) => "the image rows and where they are put",
        (Site::Embed, _) => "the embedding table, its scale, and that both sides load one checkpoint",
        (Site::Positions, Some(Pattern::DecodeOnly)) => {
            "that decoding goes on from the largest position, not the cache length"
        }
        (Site::Positions, Some(Pattern::ChunkBoundary)) => "that each chunk goes on from the last one's positions",
        (Site::Positions, _) => "how positions are laid out over a picture and resume after it",
        (_, Some(Pattern::DecodeOnly)) => "the cache and the positions of decode steps",
        (_, Some(Pattern::ChunkBoundary)) => "what one chunk hands to the next: keys, values, states and positions",
        (_, Some(Pattern::GrowsWithPosition)) => "the rope base, its scaling and the precision of its angles",
        (_, Some(Pattern::ImageRows)) => "what treats image rows apart: their values, position planes and deepstack",
        (_, Some(Pattern::AfterImage)) => "the positions that the engine uses after a picture",
        (_, Some(Pattern::FromRow)) => "the attention window, the mask and chunk boundaries",
        (Site::FinalNorm, _) => "the final norm, and any layers that were not dumped",
        (Site::Logits | Site::Argmax, _) => "the head, and any layers that were not dumped",
        (Site::Layer(_, Part::Mlp), _) => "that layer's MLP and the norm before it",
        _ if report.first_row.is_some_and(|row| row > 0) => {
            "what spares row 0: rope, the q/k norm, the score scale, the mask"
        }
        _ => "that layer's weights, norms and activation",
    }
}

/// The taps that would say more closely where the error starts.
fn narrowing(report: &Report, tap: Tap) -> Option<String> {
    let is_shared = |site: Site| report.tap_report(site.tap(tap.decode)).is_some();
    let skipped =
        |other: &&Tap| other.decode == tap.decode && matches!(other.site, Site::Layer(_, Part::Out)) && **other < tap;
    let last_good = report.taps.iter().map(|good| good.tap).rfind(|good| *good < tap);
    let between = report.unchecked.iter().filter(skipped).filter(|other| Some(**other) > last_good);
    match tap_list(between.copied()) {
        list if !list.is_empty() => Some(format!("Dump {list} to find the layer.")),
        _ => match tap.site {
            Site::Layer(layer, Part::Out) if !is_shared(Site::Layer(layer, Part::Attn)) => {
                Some(format!("Dump layer.{layer}.attn and layer.{layer}.mlp on both sides to find the block."))
            }
            _ => None,
        },
    }
}
