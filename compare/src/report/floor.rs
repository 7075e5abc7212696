//! What rounding alone does to a tap, and where that figure came from.

use layerbisect_dump::Spread;

use crate::RowKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FloorSource {
    /// The reference ran at this precision.
    Measured,
    /// From the dump given to `--floor-from`.
    HealthyDump,
    /// A cautious guess, raised where the reference's bf16 floor shows the model to be sensitive.
    BuiltIn,
}

/// The relative row errors that a healthy port shows at one tap.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TapFloor {
    pub text: Spread,
    pub image: Spread,
    pub after_image: Spread,
    pub source: FloorSource,
}

impl TapFloor {
    pub fn of(&self, kind: RowKind) -> Spread {
        match kind {
            RowKind::Text => self.text,
            RowKind::Image => self.image,
            RowKind::AfterImage => self.after_image,
        }
    }
}
