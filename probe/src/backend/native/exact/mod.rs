//! Ids and positions have no noise, so their faults are recognised exactly.

pub mod positions;
pub mod tokens;

use crate::faults::{self, Injection};
use crate::models::Model;

/// A fault that was recognised in `ids` or `positions`.
#[derive(Clone)]
pub struct Recognised {
    pub injection: Injection,
    pub evidence: String,
}

fn injection(id: &str, model: &Model) -> Injection {
    let fault = faults::named(id).expect("an id of the catalogue");
    Injection { fault, setting: fault.default_setting(model, 0), layers: None }
}
