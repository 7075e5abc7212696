//! The gain that was fitted to each channel of a matrix, as a line beside the healthy gain of one.

use maud::{Markup, html};

const WIDTH: f32 = 720.0;
const HEIGHT: f32 = 70.0;
/// Room for the labels, to the left and below.
const MARGINS: (f32, f32) = (44.0, 18.0);

pub(super) fn render(gains: &[f32]) -> Markup {
    let (least, most) = gains.iter().fold((0.0_f32, 1.0_f32), |(least, most), &gain| (least.min(gain), most.max(gain)));
    let x = |channel: usize| MARGINS.0 + WIDTH * channel as f32 / gains.len() as f32;
    let y = |gain: f32| 6.0 + HEIGHT * (most - gain) / (most - least);
    let (mut path, mut channel) = (format!("M{},{:.1}", x(0), y(gains[0])), 0);
    for run in gains.chunk_by(f32::eq) {
        channel += run.len();
        path += &format!("V{:.1}H{:.1}", y(run[0]), x(channel));
    }
    let size = format!("0 0 {} {}", MARGINS.0 + WIDTH + 20.0, 6.0 + HEIGHT + MARGINS.1);
    html! {
        svg.chart.gains viewBox=(size) role="img" aria-label="The fitted gain of each channel" {
            @for gain in [0.0, 1.0] {
                line.grid x1=(x(0)) x2=(x(gains.len())) y1=(y(gain)) y2=(y(gain)) {}
                text x=(MARGINS.0 - 6.0) y=(y(gain) + 4.0) text-anchor="end" { (gain) }
            }
            @for channel in (0..=4).map(|quarter| quarter * gains.len() / 4) {
                text x=(x(channel)) y=(HEIGHT + MARGINS.1 + 3.0) text-anchor="middle" { (channel) }
            }
            path d=(path) {}
        }
    }
}
