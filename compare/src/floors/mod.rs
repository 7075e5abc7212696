//! How far rounding alone moves each tap.

mod built_in;

use std::f64::consts::SQRT_2;

use layerbisect_dump::{ArgmaxFloor, Dtype, Floor, Precision, RowFloor, Site, Spread, Tap};

use crate::measure::{Measure, Measured};
use crate::{FloorSource, Pair, PrecisionSource, RowKind, TapFloor, spread};

/// One port's 16-bit rounding is rarely more than this many times another's.
const SAME_ROUNDING: f64 = 1.25;

impl TapFloor {
    /// Adds error that comes in through the pictures. It can't reach the text before them.
    pub(crate) fn carrying(self, carried: Spread) -> Self {
        let add = |own| combine(own, carried, f64::hypot);
        Self { image: add(self.image), after_image: add(self.after_image), ..self }
    }

    /// Adds error that reaches every row.
    pub(crate) fn adding(self, error: Spread) -> Self {
        self.map(|own| combine(own, error, f64::hypot))
    }

    pub(crate) fn new(text: Spread, image: Spread, source: FloorSource) -> Self {
        Self { text, image, after_image: text, source }
    }

    pub(crate) fn map(self, change: impl Fn(Spread) -> Spread) -> Self {
        Self { text: change(self.text), image: change(self.image), after_image: change(self.after_image), ..self }
    }

    fn at_least(self, other: Self) -> Self {
        let [text, image, after_image] = [RowKind::Text, RowKind::Image, RowKind::AfterImage]
            .map(|kind| combine(self.of(kind), other.of(kind), f64::max));
        Self { text, image, after_image, ..self }
    }
}

/// The floors of one pair at one precision.
#[derive(Clone, Copy)]
pub(crate) struct Floors<'a> {
    pub pair: &'a Pair,
    pub healthy: Option<&'a Measured>,
    pub precision: Precision,
    pub source: PrecisionSource,
    /// What the floors of float taps are floors of.
    pub measure: Measure,
    /// Whether the port's image rows show that it has not quantised its projector.
    pub spares_projector: bool,
}

impl<'a> Floors<'a> {
    pub fn new(
        pair: &'a Pair,
        measured: &Measured,
        healthy: Option<&'a Measured>,
        (precision, source): (Precision, PrecisionSource),
    ) -> Self {
        let floors = Self { pair, healthy, precision, source, measure: Measure::Rows, spares_projector: false };
        let precision =
            floors.precision_of_healthy_dump().filter(|_| source == PrecisionSource::Assumed).unwrap_or(precision);
        Self { precision, spares_projector: floors.has_16_bit_image_rows(measured), ..floors }
    }

    fn has_16_bit_image_rows(&self, measured: &Measured) -> bool {
        [Site::Pooled, Site::Embed].map(Tap::from).into_iter().any(|tap| {
            let errors = measured.floats.get(&tap).map_or(&[][..], |errors| &errors.relative);
            let is_image = |&row: &usize| self.pair.layout().kind(tap, row) == RowKind::Image;
            let errors: Vec<f32> = (0..errors.len()).filter(is_image).map(|row| errors[row]).collect();
            let floor = Self { precision: Precision::Bf16, healthy: None, ..*self }.float_tap(tap);
            !errors.is_empty() && spread(errors).median <= SAME_ROUNDING * floor.image.median
        })
    }

    pub fn of(self, measure: Measure) -> Self {
        Self { measure, ..self }
    }

    pub fn float_tap(&self, tap: Tap) -> TapFloor {
        let precision = self.precision_at(tap);
        let (floor, arithmetic) = match self.of_healthy_dump(tap) {
            // The healthy dump shows how the port rounds, so a precision that was only assumed adds nothing.
            Some(floor) if self.source == PrecisionSource::Assumed => (floor, Precision::F32),
            Some(floor) => (floor, precision),
            None => (self.of_precision(tap, precision), precision),
        };
        // A tap that is exact in the floor run, such as `embed` from bf16 weights, is still rounded by some ports.
        let stored = [&self.pair.reference, &self.pair.ours].map(|side| match side.views.get(&tap) {
            Some(view) if view.tensor.dtype() == Dtype::Bf16 => Precision::Bf16,
            Some(view) if view.tensor.dtype() == Dtype::F16 => Precision::F16,
            _ => Precision::F32,
        });
        let least = built_in::one_rounding(stored.into_iter().fold(arithmetic, Ord::max), self.pair.reference.rows);
        let saved =
            self.pair.sides().filter_map(|side| side.views.get(&tap)?.tensor.fp8_rounding()).fold(0.0, f64::max);
        let saved = Spread { median: saved, p90: 1.5 * saved, max: 2.0 * saved };
        let roundings = match self.measure {
            // Dequantising a table in 16 bits rounds a product that is several times the value.
            Measure::Rows if tap.site == Site::Embed && precision.is_quantised() => 3.0,
            Measure::Rows => 1.0,
            Measure::Added => SQRT_2,
            // The best logits are about four times the others, and so is their last digit.
            Measure::BestLogits { .. } => 4.0,
        };
        let (least, saved) = (scaled(least, roundings), scaled(saved, roundings));
        floor.map(|own| combine(combine(own, least, f64::max), saved, f64::hypot))
    }

    /// The floor of the rows that rounding has sent to other experts, if the reference saw enough of them. A finer
    /// precision flips fewer rows, but each by as much.
    pub fn rerouted(&self, tap: Tap) -> Option<Spread> {
        let at = |precision: Precision| Some(self.stated(&format!("{precision}+rerouted"), tap.site.into())?.all);
        [self.precision, Precision::Bf16, Precision::Q8, Precision::Q4].into_iter().find_map(at)
    }

    /// The measured flips of the prompt's `argmax`.
    pub fn argmax(&self) -> Option<ArgmaxFloor> {
        let measured = || match *self.pair.reference.manifest()?.floors.get(&self.run(self.precision))?.get("argmax")? {
            Floor::Argmax(floor) => Some(floor),
            Floor::Rows(_) => None,
        };
        self.argmax_of_healthy_dump().or_else(measured)
    }

    pub fn argmax_of_healthy_dump(&self) -> Option<ArgmaxFloor> {
        Some(self.healthy?.choices.get(&Site::Argmax.into())?.as_floor())
    }

    /// The finest precision, from this one on, that explains the healthy dump's own errors in the text model.
    pub fn precision_of_healthy_dump(&self) -> Option<Precision> {
        const ROOM: f64 = 2.5;
        let taps = self.healthy?.floats.iter().filter(|(tap, _)| tap.site.is_per_token());
        let errors: Vec<_> = taps.map(|(&tap, errors)| (tap, spread(errors.relative.iter().copied()).median)).collect();
        let candidates = [self.precision, self.precision.max(Precision::Q8), Precision::Q4];
        candidates.into_iter().find(|&precision| {
            errors.iter().all(|&(tap, error)| {
                let floor = Floors { healthy: None, precision, ..*self }.float_tap(tap);
                error <= ROOM * floor.text.median.max(floor.image.median)
            })
        })
    }

    /// Quantised engines keep the tower in 16 bits, but not always the projector.
    pub fn precision_at(&self, tap: Tap) -> Precision {
        let is_projected = matches!(tap.site, Site::Pooled | Site::Deepstack(_));
        let is_quantised = tap.site.is_per_token() || is_projected && !self.spares_projector;
        if is_quantised { self.precision } else { self.precision.min(Precision::Bf16) }
    }

    fn of_precision(&self, tap: Tap, precision: Precision) -> TapFloor {
        let bf16 = self.measured(tap, Precision::Bf16);
        match self.measured(tap, self.precision).or_else(|| self.measured(tap, precision)) {
            // Quantised engines often hold their activations in bf16 as well.
            Some(floor) => bf16.filter(|_| precision.is_quantised()).map_or(floor, |bf16| floor.at_least(bf16)),
            // Logits are as noisy as the head's input, and a few of them vary more from row to row.
            None if bf16.is_none() && matches!(self.measure, Measure::BestLogits { .. }) => {
                let input = self.of(Measure::Rows).of_precision(Site::FinalNorm.tap(tap.decode), precision);
                built_in::floor(self, tap, precision, None).at_least(input.map(|own| scaled(own, 2.0)))
            }
            None => built_in::floor(self, tap, precision, bf16),
        }
    }

    /// The name of the reference's run at this precision that is most like the port.
    fn run(&self, precision: Precision) -> String {
        let spared = format!("{precision}+16-bit-projector");
        let is_measured = self.pair.reference.manifest().is_some_and(|manifest| manifest.floors.contains_key(&spared));
        if self.spares_projector && is_measured { spared } else { precision.to_string() }
    }

    /// What the reference's manifest gives for one of its runs.
    fn stated(&self, run: &str, tap: Tap) -> Option<RowFloor> {
        let name = tap.to_string();
        let (key, unit) = match self.measure {
            Measure::Rows => (name, 1.0),
            Measure::Added => (name.replace("out", "added"), 1.0),
            Measure::BestLogits { spread } => (name.replace("logits", "topk.logits"), spread),
        };
        let &Floor::Rows(RowFloor { all, text, image }) = self.pair.reference.manifest()?.floors.get(run)?.get(&key)?
        else {
            return None;
        };
        let relative = |spread| scaled(spread, 1.0 / unit);
        Some(RowFloor { all: relative(all), text: text.map(relative), image: image.map(relative) })
    }

    fn measured(&self, tap: Tap, precision: Precision) -> Option<TapFloor> {
        with_prompt_floor(tap, |tap| {
            let RowFloor { all, text, image } = self.stated(&self.run(precision), tap)?;
            let (text, image) = text.zip(image).filter(|_| self.pair.layout().has_picture()).unwrap_or((all, all));
            Some(TapFloor::new(text, image, FloorSource::Measured))
        })
    }

    /// None also where the healthy dump is the reference bit for bit: that says nothing about rounding.
    fn of_healthy_dump(&self, tap: Tap) -> Option<TapFloor> {
        with_prompt_floor(tap, |tap| {
            let errors = &self.healthy?.errors(self.measure, tap)?.relative;
            let all = spread(errors.iter().copied());
            let [text, image] = [false, true].map(|is_image| {
                let rows =
                    (0..errors.len()).filter(|&row| (self.pair.layout().kind(tap, row) == RowKind::Image) == is_image);
                let errors: Vec<f32> = rows.map(|row| errors[row]).filter(|error| !error.is_nan()).collect();
                if errors.is_empty() { all } else { spread(errors) }
            });
            (all.max > 0.0).then(|| TapFloor::new(text, image, FloorSource::HealthyDump))
        })
    }
}

/// A few decode steps say little about the tail, so a decode tap's floor is at least that of the prompt's text.
fn with_prompt_floor(tap: Tap, floor: impl Fn(Tap) -> Option<TapFloor>) -> Option<TapFloor> {
    let prompt = floor(tap.site.into());
    match (prompt, tap.decode.then(|| floor(tap)).flatten()) {
        (Some(prompt), Some(decode)) => Some(decode.at_least(prompt)),
        (prompt, decode) => prompt.or(decode),
    }
}

fn combine(a: Spread, b: Spread, with: fn(f64, f64) -> f64) -> Spread {
    Spread { median: with(a.median, b.median), p90: with(a.p90, b.p90), max: with(a.max, b.max) }
}

pub(crate) fn scaled(spread: Spread, factor: f64) -> Spread {
    Spread { median: spread.median * factor, p90: spread.p90 * factor, max: spread.max * factor }
}
