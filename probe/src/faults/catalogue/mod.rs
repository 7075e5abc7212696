//! The registry. A new fault is one more entry in the file of its group.

mod attention;
mod blocks;
mod chunks;
mod head;
mod pixels;
mod positions;
mod rope;
mod tokens;
mod tower;

use super::Fault;
use crate::layers::Activation;

pub const GROUPS: [(&str, &[Fault]); 9] = [
    ("Tokens", tokens::FAULTS),
    ("Pixels", pixels::FAULTS),
    ("Tower and projector", tower::FAULTS),
    ("Positions", positions::FAULTS),
    ("Rope", rope::FAULTS),
    ("Attention", attention::FAULTS),
    ("Norms, MLP and linear attention", blocks::FAULTS),
    ("Head", head::FAULTS),
    ("Chunks and cache", chunks::FAULTS),
];

pub fn all() -> impl Iterator<Item = &'static Fault> {
    GROUPS.into_iter().flat_map(|(_, faults)| faults)
}

pub fn named(id: &str) -> Option<&'static Fault> {
    all().find(|fault| fault.id == id)
}

impl Fault {
    /// `--explain` names this one from where the NaN and Inf are, and not from a signature.
    pub fn is_overflow(&self) -> bool {
        self.id == "f16-overflow"
    }

    pub fn spares_prompt(&self) -> bool {
        self.id == "decode-delta-lost"
    }
}

fn activation_named(name: &str) -> Activation {
    serde_json::from_value(name.into()).expect("the catalogue lists only known activations")
}
