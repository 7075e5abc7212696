//! A well-formed tensor, taken at the wrong place or time.

use layerbisect_dump::{Part, Site, Tap};

use super::before_the_add::before_the_add;
use super::{Mistake, explains};
use crate::align::Aligned;
use crate::measure::Measured;
use crate::metrics::{View, distance};
use crate::words::{self, tap_list};
use crate::{RowKind, RowLayout, Status, TapReport, spread};

/// An error this large that vanishes at the next tap was never in the model.
const GROSS: f32 = 0.05;
/// An error has vanished when this share of it is left.
const VANISHED: f64 = 0.1;

#[derive(Clone, Copy)]
pub(crate) struct Dumps<'a> {
    pub reference: &'a Aligned,
    pub ours: &'a Aligned,
    pub layout: &'a RowLayout,
}

pub(crate) fn in_placement(dumps: Dumps, measured: &Measured, taps: &[TapReport]) -> Vec<Mistake> {
    let wrong =
        || taps.iter().filter(|report| report.status == Status::Diverged && report.first_non_finite().is_none());
    if wrong().any(|report| report.tap.site.layer().is_some())
        && let Some(mistake) = one_buffer(dumps)
            .filter(|_| !layers_are_idle(dumps, taps))
            .or_else(|| numbered_from_one(dumps, taps))
            .or_else(|| before_the_add(dumps, taps))
    {
        return vec![mistake];
    }
    let mut mistakes: Vec<Mistake> = Vec::new();
    // Backwards, so that a tap is checked against the next one that was taken correctly.
    for report in wrong().rev() {
        let is_sound = |later: &&TapReport| !mistakes.iter().any(|mistake| mistake.taps.contains(&later.tap));
        let later: Vec<_> = taps.iter().filter(|later| later.tap > report.tap).filter(is_sound).collect();
        mistakes.extend(after_final_norm(dumps, report.tap).or_else(|| not_borne_out(dumps, measured, report, &later)));
    }
    mistakes.reverse();
    mistakes
}

/// The port's `layer.N.out` taps of the prompt.
fn layer_outputs(dumps: Dumps<'_>) -> Vec<(usize, &View)> {
    let outputs = dumps.ours.views.iter().filter_map(|(tap, view)| match tap.site {
        Site::Layer(layer, Part::Out) if !tap.decode => Some((layer, view)),
        _ => None,
    });
    outputs.collect()
}

fn layer_taps(dumps: Dumps) -> Vec<Tap> {
    dumps.ours.views.keys().copied().filter(|tap| tap.site.layer().is_some()).collect()
}

fn one_buffer(dumps: Dumps) -> Option<Mistake> {
    let outputs = layer_outputs(dumps);
    let same = |a: &View, b: &View| a.rows == b.rows && a.rows.clone().all(|row| a.bytes(row) == b.bytes(row));
    (outputs.len() > 1 && outputs.windows(2).all(|two| same(two[0].1, two[1].1))).then(|| Mistake {
        taps: layer_taps(dumps),
        what: format!("Every layer holds the same buffer: all {} layer.N.out taps are identical.", outputs.len()),
        fix: "Copy each layer's output when it is made, before the engine reuses its memory, then compare again."
            .to_owned(),
    })
}

/// Layers that add nothing hold one buffer too, but that is the embeddings, and the head shows it.
fn layers_are_idle(dumps: Dumps, taps: &[TapReport]) -> bool {
    let [embed, first] = [Site::Embed, Site::Layer(0, Part::Out)].map(|site| dumps.reference.views.get(&site.into()));
    let holds_embeddings = layer_outputs(dumps).first().zip(embed).is_some_and(|(&(_, ours), embed)| {
        explains(distance(embed, ours), first.map_or(1.0, |first| distance(first, ours)))
    });
    let mut head = taps.iter().filter(|report| !report.tap.decode && report.tap.site >= Site::FinalNorm).peekable();
    holds_embeddings && head.peek().is_some() && head.all(|report| report.status == Status::Diverged)
}

fn numbered_from_one(dumps: Dumps, taps: &[TapReport]) -> Option<Mistake> {
    // transformers' hidden_states begin with the embeddings, which also puts every layer one place late.
    let after = |layers: usize| layers.checked_sub(1).map_or(Site::Embed, |last| Site::Layer(last, Part::Out));
    let from = |layers: usize, ours: &View| Some(distance(dumps.reference.views.get(&after(layers).into())?, ours));
    let outputs = layer_outputs(dumps);
    let compared =
        outputs.iter().filter_map(|&(layer, ours)| Some((layer, ours, from(layer, ours)?, from(layer + 1, ours)?)));
    let compared: Vec<_> = compared.collect();
    let &(first, _, shifted, as_given) = compared.first()?;
    let floor = taps.iter().find(|report| report.tap == after(first + 1).into())?.floor;
    // Deep layers change little beside 4-bit noise, so only the first has to be decisive. Layers that do next to
    // nothing also stay near their input, but then the later ones are nearer to still earlier layers.
    let is_shifted = explains(shifted / 1.5, as_given)
        && (compared.len() > 2 || shifted < 3.0 * floor)
        && compared.iter().all(|&(layer, ours, shifted, as_given)| {
            let two_back = layer.checked_sub(1).and_then(|earlier| from(earlier, ours));
            shifted < as_given && two_back.is_none_or(|two_back| shifted < two_back)
        });
    is_shifted.then(|| Mistake {
        taps: layer_taps(dumps),
        what: "Layers are numbered from 1: the port's layer.N.out holds the reference's layer N-1.".to_owned(),
        fix: "Number the layers from 0, or add --map 'layer.{N}.out=layer.{N-1}.out', then compare again.".to_owned(),
    })
}

fn after_final_norm(dumps: Dumps, tap: Tap) -> Option<Mistake> {
    let Site::Layer(_, Part::Out) = tap.site else { return None };
    let (reference, ours) = (&dumps.reference.views, dumps.ours.views.get(&tap)?);
    let normed = distance(reference.get(&Site::FinalNorm.tap(tap.decode))?, ours);
    explains(normed, distance(reference.get(&tap)?, ours)).then(|| Mistake {
        taps: vec![tap],
        what: format!("{tap} was taken after the final norm: it holds the reference's final_norm."),
        fix: format!("Take {tap} before the final norm, or name this tensor final_norm, then compare again."),
    })
}

/// A grossly wrong tap whose successor is fine.
fn not_borne_out(dumps: Dumps, measured: &Measured, report: &TapReport, later: &[&TapReport]) -> Option<Mistake> {
    let tap = report.tap;
    let next = later.iter().find(|later| later.noise.is_some() && depends_on(later.tap, tap))?;
    let level = (3.0 * report.floor as f32).max(GROSS).max(0.1 * report.max.min(1.0) as f32);
    let gross: Vec<usize> = (0..report.errors.len()).filter(|&row| report.errors[row] > level).collect();
    if next.status > Status::Noise || gross.is_empty() || tap.site.is_integer() {
        return None;
    }
    let (own, after) = (measured.floats.get(&tap)?, measured.floats.get(&next.tap)?);
    let over = |errors: &[f32], rows: &[usize]| {
        let present: Vec<f32> =
            rows.iter().filter_map(|&row| errors.get(row).copied()).filter(|error| !error.is_nan()).collect();
        (!present.is_empty()).then(|| spread(present).median)
    };
    let left = match (tap.site, next.tap.site) {
        // The residual stream carries an error on at its absolute size.
        (Site::Embed | Site::Layer(..), Site::Layer(..)) if !tap.site.is_route() => {
            over(&after.absolute, &gross)? / over(&own.absolute, &gross)?
        }
        _ if tap.site.is_per_token() => over(&after.relative, &gross)? / over(&own.relative, &gross)?,
        // Across the tower rows don't correspond, and a few wrong ones may fade: most must be wrong.
        _ if 2 * gross.len() < report.rows => return None,
        _ => {
            let image: Vec<_> =
                (0..next.errors.len()).filter(|&row| dumps.layout.kind(next.tap, row) == RowKind::Image).collect();
            over(&after.relative, &image)? / report.median.min(1.0)
        }
    };
    (left < VANISHED).then(|| Mistake {
        taps: vec![tap],
        what: format!(
            "{tap} is off by up to {}, yet {} after it is fine, so it was taken at another place or in another layout.",
            words::relative_error(report.max),
            tap_list([next.tap])
        ),
        fix: format!("Take {tap} as {}, or leave it out; then compare again.", meaning(tap.site)),
    })
}

/// Whether an error in `earlier` has to pass through `later`.
fn depends_on(later: Tap, earlier: Tap) -> bool {
    let is_reached = match earlier.site {
        Site::Deepstack(set) => later.site > Site::Layer(set, Part::Out),
        _ => true,
    };
    later.decode == earlier.decode && !later.site.is_branch() && is_reached
}

fn meaning(site: Site) -> &'static str {
    match site {
        Site::Pixels => "the processor's pixel_values, in their order of axes",
        Site::VisionEmbed => "what tower layer 0 receives, position table included",
        Site::VisionLayer(_) => "the tower layer's own output, before any norm or merger that follows",
        Site::Pooled | Site::Deepstack(_) => "the projected rows, in prompt order",
        Site::Embed => "what text layer 0 receives, image rows included",
        Site::Layer(_, Part::Out) => {
            "the layer's output, after both residual adds and before any deepstack add or norm"
        }
        Site::Layer(_, Part::Router) => "the router's logits, before any softmax, sigmoid or bias",
        Site::Layer(..) => "the block's output, before the residual add",
        _ => "what the head receives",
    }
}
