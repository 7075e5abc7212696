//! Error by tap against its floor, on a logarithmic axis, as SVG.

use layerbisect_dump::{Part, Site, Tap};
use maud::{Markup, html};

use crate::render::sentences::{median, worst};
use crate::words;
use crate::{RowKind, TapReport};

const WIDTH: f64 = 1040.0;
const HEIGHT: f64 = 250.0;
const LEFT: f64 = 52.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = HEIGHT - 26.0;
/// A logarithmic axis has no zero, so that gets a line of its own below it.
const ZERO_GAP: f64 = 20.0;
/// The powers of ten that the axis may reach.
const DECADES: (f64, f64) = (-9.0, 3.0);
const LETTER_WIDTH: f64 = 6.7;

struct Axes {
    /// Powers of ten.
    low: f64,
    high: f64,
    /// The width of one tap's column.
    step: f64,
}

impl Axes {
    fn around(taps: &[&TapReport]) -> Self {
        let values = taps.iter().flat_map(|tap| [tap.median, tap.max, tap.floor, floor_top(tap)]);
        let powers = values.filter(|&value| value > 0.0).map(|value| value.log10().clamp(DECADES.0, DECADES.1));
        let high = powers.clone().fold(DECADES.0 + 2.0, f64::max).ceil();
        let low = (powers.fold(high - 1.0, f64::min) - 0.2).floor();
        Self { low, high, step: (WIDTH - LEFT) / taps.len() as f64 }
    }

    fn x(&self, column: f64) -> f64 {
        tenths(LEFT + column * self.step)
    }

    fn y(&self, error: f64) -> f64 {
        let height = ((error.log10() - self.low) / (self.high - self.low)).clamp(0.0, 1.0);
        if error > 0.0 { tenths(BOTTOM - ZERO_GAP - (BOTTOM - ZERO_GAP - TOP) * height) } else { BOTTOM }
    }
}

/// `first` is the first wrong tap.
pub(super) fn render(taps: &[&TapReport], first: Option<Tap>) -> Markup {
    let axes = Axes::around(taps);
    let first = taps.iter().position(|tap| Some(tap.tap) == first);
    html! {
        svg.chart viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label="Error by tap against its floor" {
            @for power in axes.low as i32..=axes.high as i32 {
                @let y = axes.y(10f64.powi(power));
                line.grid x1=(LEFT) x2=(WIDTH) y1=(y) y2=(y) {}
                text x=(LEFT - 6.0) y=(y + 4.0) text-anchor="end" { (decade(power)) }
            }
            line.grid.zero x1=(LEFT) x2=(WIDTH) y1=(BOTTOM) y2=(BOTTOM) {}
            text x=(LEFT - 6.0) y=(BOTTOM + 4.0) text-anchor="end" { "0" }
            path.floor d=(floor_band(taps, &axes)) {}
            @if let Some(column) = first { (first_marker(taps[column], column as f64, &axes)) }
            @for (column, tap) in taps.iter().enumerate() { (mark(tap, column as f64, &axes)) }
            (labels(taps, &axes))
        }
    }
}

fn mark(tap: &TapReport, column: f64, axes: &Axes) -> Markup {
    let x = axes.x(column + 0.5);
    let top = if tap.first_non_finite().is_some() { TOP } else { axes.y(tap.max) };
    let dot = if tap.is_mostly_non_finite() { TOP } else { axes.y(tap.median) };
    html! {
        g class=(tap.status) {
            title {
                (tap.tap) ": " (tap.status) "\nmedian " (median(tap)) ", max " (worst(tap))
                ", floor " (words::relative_error(tap.floor))
            }
            rect x=(axes.x(column)) y=(TOP) width=(tenths(axes.step)) height=(BOTTOM - TOP) {}
            line x1=(x) x2=(x) y1=(dot) y2=(top) {}
            circle cx=(x) cy=(dot) r=(tenths((axes.step * 0.4).clamp(1.5, 4.5))) {}
            @if tap.is_mostly_non_finite() && axes.step > 3.5 * LETTER_WIDTH {
                text x=(x) y=(TOP + 18.0) text-anchor="middle" { "NaN" }
            }
        }
    }
}

fn first_marker(tap: &TapReport, column: f64, axes: &Axes) -> Markup {
    let (label, x) = (format!("first wrong: {}", tap.tap), axes.x(column + 0.5));
    let half = label.len() as f64 * LETTER_WIDTH / 2.0;
    html! {
        rect.first x=(axes.x(column)) y=(TOP) width=(tenths(axes.step)) height=(BOTTOM - TOP) {}
        text.first x=(x.clamp(LEFT + half, WIDTH - half)) y=(TOP - 8.0) text-anchor="middle" { (label) }
    }
}

fn floor_top(tap: &TapReport) -> f64 {
    let maxima = tap.noise.into_iter().flat_map(|floor| [RowKind::Text, RowKind::Image].map(|kind| floor.of(kind).max));
    maxima.fold(tap.floor, f64::max)
}

fn floor_band(taps: &[&TapReport], axes: &Axes) -> String {
    let boxes = taps.iter().enumerate().filter(|(_, tap)| tap.floor > 0.0).map(|(column, tap)| {
        let (left, right, bottom) = (axes.x(column as f64), axes.x(column as f64 + 1.0), axes.y(tap.floor));
        format!("M{left} {bottom}H{right}V{}H{left}Z", axes.y(floor_top(tap)).min(bottom - 2.0))
    });
    boxes.collect()
}

/// As many names as fit side by side.
fn labels(taps: &[&TapReport], axes: &Axes) -> Markup {
    let mut free_from = 0.0;
    let fitting = taps.iter().enumerate().filter_map(|(column, tap)| {
        let (name, x) = (short_name(tap.tap), axes.x(column as f64 + 0.5));
        let half = name.len() as f64 * LETTER_WIDTH / 2.0;
        (x - half >= free_from && x + half <= WIDTH).then(|| {
            free_from = x + half + LETTER_WIDTH;
            (name, x)
        })
    });
    html! { @for (name, x) in fitting { text x=(x) y=(HEIGHT - 6.0) text-anchor="middle" { (name) } } }
}

fn short_name(tap: Tap) -> String {
    let site = match tap.site {
        Site::VisionEmbed => "v.embed".to_owned(),
        Site::VisionLayer(layer) => format!("v{layer}"),
        Site::Deepstack(set) => format!("deep{set}"),
        Site::Layer(layer, Part::Out) => format!("L{layer}"),
        Site::Layer(layer, part) => format!("L{layer}.{part}"),
        Site::FinalNorm => "norm".to_owned(),
        site => site.to_string(),
    };
    if tap.decode { format!("d.{site}") } else { site }
}

fn decade(power: i32) -> String {
    if (-4..=1).contains(&power) { format!("{}%", 10f64.powi(power + 2)) } else { format!("1e{power}") }
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
