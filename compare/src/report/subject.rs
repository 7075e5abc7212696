//! What was compared, as far as a report shows it: the request, its pictures, and both sides' tokens and positions.

use std::path::PathBuf;

use layerbisect_dump::ImageSpan;
use ndarray::Array2;

use crate::{Choice, Rows};

#[derive(Debug, Clone)]
pub(crate) struct Subject {
    /// The reference's dump and the port's.
    pub paths: [PathBuf; 2],
    pub model: Option<String>,
    pub prompt: Option<String>,
    pub pictures: Vec<PathBuf>,
    pub spans: Vec<ImageSpan>,
    /// The reference's `decode.ids`.
    pub decode_ids: Vec<i64>,
    /// The reference's and the port's.
    pub positions: [Positions; 2],
    /// The reference's best tokens at each prompt row, where it kept them.
    pub candidates: Option<Array2<i64>>,
}

/// Those of the prompt, and those of the decode steps.
pub(crate) type Positions = [Option<Rows<Array2<i64>>>; 2];

impl Subject {
    /// Whether the port chose none of the reference's best tokens. The choice's regret is then only a lower bound.
    pub fn is_far(&self, choice: &Choice) -> bool {
        let candidates = self.candidates.as_ref().filter(|candidates| choice.row < candidates.nrows());
        candidates.is_some_and(|candidates| candidates.row(choice.row).iter().all(|&id| id != choice.ours))
    }
}
