//! A cause, as the report holds it.

use layerbisect_compare::{Cause, CauseDetails};

#[derive(Clone)]
pub struct Worded {
    pub(crate) cause: Cause,
    pub(crate) details: CauseDetails,
}
