//! Error that comes in with pixels that another decoder or resizer has rounded.
//!
//! A pass allows only for what the pixels themselves show. That a later tap is far off never earns the taps after it
//! anything: if the model may have amplified the pixels' error that much, they are unclear, and otherwise wrong.

use layerbisect_dump::{Precision, Site, Spread, Tap};

use crate::floors::{Floors, scaled};
use crate::measure::Measure;
use crate::{RowKind, Status, TapFloor, TapReport, spread};

/// How much larger than in the pixels the error may be in a port that passes.
const GAIN: f64 = 2.0;
/// The bf16 floor shows how the model amplifies rounding. Other error may grow this many times faster from a tap on.
const FASTER: f64 = 3.0;
/// And this many times from the pixels on, whose norm is mostly the brightness that the patch embedding drops.
const FASTER_FROM_PIXELS: f64 = 8.0;
/// The relative error of pixels that are rounded to bf16.
const BF16_PIXELS: f64 = 1.7e-3;
/// No rounding of pixels makes half of a tap wrong.
const GROSS: f64 = 0.5;

#[derive(Default)]
pub(super) struct Carried {
    /// None if the pixels are the reference's.
    of_pixels: Option<Spread>,
    /// The most that it can have grown to, as a multiple of a tap's bf16 floor. Each tap can only lower this.
    reach: f64,
}

impl Carried {
    pub fn from_pixels(error: Spread) -> Self {
        Self { of_pixels: Some(error), reach: FASTER_FROM_PIXELS * error.median / BF16_PIXELS }
    }

    /// Judges a float tap by `against`, with the floor that the pixels leave it.
    pub fn judge(&mut self, floors: Floors, tap: Tap, against: impl Fn(TapFloor) -> TapReport) -> TapReport {
        let own = floors.float_tap(tap);
        let Some(allowed) = self.allowed(floors, tap) else { return against(own) };
        let mut report = against(own.carrying(allowed));
        let is_image = |&row: &usize| floors.pair.layout().kind(tap, row) == RowKind::Image;
        let image = spread((0..report.errors.len()).filter(is_image).map(|row| report.errors[row]));
        if report.status == Status::Diverged
            && image.median < GROSS
            && against(own.carrying(self.most(floors, tap))).status != Status::Diverged
        {
            report.status = Status::Unclear;
        }
        if floors.measure == Measure::Rows && !tap.decode && !tap.site.is_branch() && image.max > 0.0 {
            let (own, bf16) = (own.image, at_bf16(floors, tap));
            let beyond = |of: fn(Spread) -> f64| (of(image).powi(2) - of(own).powi(2)).max(0.0).sqrt() / of(bf16);
            self.reach = self.reach.min(FASTER * beyond(|rows| rows.median).max(beyond(|rows| rows.p90)));
        }
        report
    }

    /// Judges choices of tokens by `against`, which takes the error that the pixels bring to the head.
    pub fn judge_choices(
        &self,
        floors: Floors,
        mut against: impl FnMut(Option<Spread>) -> Option<TapReport>,
    ) -> Option<TapReport> {
        let head = Site::FinalNorm.into();
        let mut report = against(self.allowed(floors, head))?;
        if report.status == Status::Diverged
            && self.of_pixels.is_some()
            && against(Some(self.most(floors, head)))?.status != Status::Diverged
        {
            report.status = Status::Unclear;
        }
        Some(report)
    }

    fn allowed(&self, floors: Floors, tap: Tap) -> Option<Spread> {
        let (error, most) = (scaled(self.of_pixels?, GAIN), self.most(floors, tap));
        Some(if error.median < most.median { error } else { most })
    }

    fn most(&self, floors: Floors, tap: Tap) -> Spread {
        scaled(at_bf16(floors, tap), self.reach)
    }
}

fn at_bf16(floors: Floors, tap: Tap) -> Spread {
    Floors { precision: Precision::Bf16, healthy: None, ..floors }.float_tap(tap).image
}
