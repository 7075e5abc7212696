//! The report's notices, and what to do next.

mod next;
mod notices;

use layerbisect_dump::{Part, Site};

use crate::capture_mistakes::Mistake;
use crate::floors::Floors;
use crate::measure::Measured;
use crate::{Advice, Options, PrecisionSource, Report, Status};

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
    report.notices = notices::notices(report, context);
    report.advice = next::next(report, context);
    report.next = Advice::paragraph(&report.advice);
}

/// Whether the precision was only assumed, and the port's first layer is as exact as f32.
pub(crate) fn looks_like_f32(report: &Report) -> bool {
    let first_layer = report.taps.iter().find(|tap| matches!(tap.tap.site, Site::Layer(_, Part::Out)));
    report.precision_source == PrecisionSource::Assumed
        && first_layer.is_some_and(|tap| tap.rows > 0 && tap.status == Status::Match && tap.max < ONLY_F32)
}
