//! Error that comes in with pixels that another decoder or resizer has rounded.
//!
//! A pass allows only for what the pixels themselves show. That a later tap is far off never earns the taps after it
//! anything: if the model may have amplified the pixels' error that much, they are unclear, and otherwise wrong.

use layerbisect_dump::{Precision, Site, Spread, Tap};

use crate::floors::{Floors, scaled};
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
    /// The most that it can have grown to, as a multiple of a tap's bf16 floor. Each picture tap can only lower this.
    reach: f64,
    /// Whether the rows that enter the text model were within their own floors. None until some were seen.
    has_faded: Option<bool>,
    has_left_doubt: bool,
}

impl Carried {
    pub fn from_pixels(error: Spread) -> Self {
        Self { of_pixels: Some(error), reach: FASTER_FROM_PIXELS * error.median / BF16_PIXELS, ..Self::default() }
    }

    /// Judges a float tap by `against`, with the floor that the pixels leave it.
    pub fn judge(&mut self, floors: Floors, tap: Tap, against: impl Fn(TapFloor) -> TapReport) -> TapReport {
        let own = floors.float_tap(tap);
        let unaided = against(own);
        if self.of_pixels.is_none() {
            return unaided;
        }
        let is_image = |&row: &usize| floors.pair.layout().kind(tap, row) == RowKind::Image;
        let image = spread((0..unaided.errors.len()).filter(is_image).map(|row| unaided.errors[row]));
        let is_fine_unaided = unaided.status != Status::Diverged;
        let mut report = self.allowed(tap).map_or(unaided, |allowed| against(own.carrying(allowed)));
        if report.status == Status::Diverged
            && image.median < GROSS
            && against(own.carrying(self.most(floors, tap))).status != Status::Diverged
        {
            (report.status, self.has_left_doubt) = (Status::Unclear, true);
        }

        if !tap.decode && tap.site <= Site::Embed && image.max > 0.0 {
            if !tap.site.is_branch() {
                let (own, bf16) = (own.image, at_bf16(floors, tap));
                let beyond = |of: fn(Spread) -> f64| (of(image).powi(2) - of(own).powi(2)).max(0.0).sqrt() / of(bf16);
                self.reach = self.reach.min(FASTER * beyond(|rows| rows.median).max(beyond(|rows| rows.p90)));
            }
            if tap.site >= Site::Pooled {
                self.has_faded = Some(is_fine_unaided && self.has_faded != Some(false));
            }
        }
        report
    }

    /// What the choices of tokens may carry. After an unclear tap the port can't pass, and they are not to blame.
    pub fn at_head(&self, floors: Floors) -> Option<Spread> {
        let tap = Site::FinalNorm.into();
        if self.has_left_doubt { Some(self.most(floors, tap)) } else { self.allowed(tap) }
    }

    fn allowed(&self, tap: Tap) -> Option<Spread> {
        let has_faded = tap.site.is_per_token() && self.has_faded == Some(true);
        self.of_pixels.filter(|_| !has_faded).map(|error| scaled(error, GAIN))
    }

    fn most(&self, floors: Floors, tap: Tap) -> Spread {
        scaled(at_bf16(floors, tap), self.reach)
    }
}

fn at_bf16(floors: Floors, tap: Tap) -> Spread {
    Floors { precision: Precision::Bf16, healthy: None, ..floors }.float_tap(tap).image
}
