//! What `probe` and the worker say to each other. `reference/layerbisect/reference/replay/worker.py` is the other side.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use layerbisect_dump::{Precision, Tap};
use serde::{Deserialize, Serialize};

use crate::inputs::Position;

pub const VERSION: u32 = 5;

/// Which model to load, and how.
#[derive(Serialize)]
pub struct Loading {
    pub model: String,
    /// The commit, if `model` is a hub id.
    pub revision: Option<String>,
    pub weights: Vec<PathBuf>,
    /// Whether nobody has said yet what is wrong in them.
    pub reports_weights: bool,
    pub device: String,
    /// In megabytes.
    pub weight_budget: u32,
    pub trust_remote_code: bool,
    /// The user's own.
    pub hypotheses: Vec<PathBuf>,
}

/// The first message. The answer is [`Answer::Opened`].
#[derive(Serialize)]
pub struct Opening<'a> {
    pub protocol: u32,
    #[serde(flatten)]
    pub loading: &'a Loading,
    /// What the reference was asked, and its copies of the pictures.
    pub request: layerbisect_dump::Request,
    pub pictures: Vec<PathBuf>,
    pub reference_is_f32: bool,
    pub reference_ids: &'a [i64],
    pub reference_decode_ids: Vec<i64>,
    pub ids: &'a [i64],
    pub decode_ids: &'a [i64],
    /// Of the prompt and the decode steps, if a dump has them.
    pub positions: Option<Vec<Position>>,
    pub has_own_positions: bool,
    /// The taps at which steps end.
    pub ends: Vec<Tap>,
    /// How many values each side has of each float tap, if it has the first row.
    pub ours: BTreeMap<Tap, usize>,
    pub reference: BTreeMap<Tap, usize>,
    /// For the steps that are judged by the logits of some tokens, those of each row.
    pub tokens: BTreeMap<Tap, Vec<Vec<i64>>>,
    /// The reference's `argmax` taps, where it has all rows.
    pub expected: BTreeMap<Tap, Vec<i64>>,
}

#[derive(Serialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    /// Answered by [`Answer::Reproduces`].
    Check { step: usize },
    /// Answered by [`Answer::Hypotheses`].
    Hypotheses { step: usize },
    /// Answered by a matrix. `mistakes` are as `reference --fault` takes them.
    Replay { step: usize, mistakes: Vec<String>, draw: Option<Draw> },
    /// Answered by a matrix of that many rows.
    FirstRows { step: usize, mistakes: Vec<String>, draw: Option<Draw>, rows: usize },
    /// Answered by a matrix with the margin and the flip's error of each row.
    NearTies { step: usize, mistakes: Vec<String>, draw: Draw, reach: f32 },
    /// Answered by [`Answer::Gains`], with the step's output under them as the matrix.
    Gains { step: usize, mistakes: Vec<String>, pattern: &'static str, rows: Vec<usize> },
    /// Answered by [`Answer::Fitted`]: the edit with the values that fit these rows best.
    Fit { step: usize, mistakes: Vec<String>, key: String, rows: Vec<usize> },
    /// Answered by [`Answer::Quantiser`].
    RoundWeights { is_wanted: bool },
    /// Answered by [`Answer::Fault`]: the one that gives the positions that were `found`.
    Positions { expected: Vec<Position>, found: Vec<Position> },
    /// Answered by [`Answer::Text`].
    Text { ids: Vec<i64> },
    /// Our answer to [`Answer::Fetch`]: the matrix is in the file.
    Fetched { shape: [usize; 2] },
}

#[derive(Serialize)]
pub struct Draw {
    pub precision: Precision,
    pub index: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Opened {
        steps: Vec<StepOutline>,
        users: Vec<Offer>,
    },
    Reproduces(bool),
    Hypotheses(Vec<Offer>),
    /// The shape of the one that is in the file.
    Matrix([usize; 2]),
    Gains {
        site: String,
        shape: String,
        #[serde(default)]
        alternatives: Vec<String>,
        #[serde(default)]
        values: Vec<f32>,
        matrix: [usize; 2],
    },
    Fitted(Edit),
    Quantiser(Option<String>),
    Fault(Option<String>),
    Text(String),
    /// The worker needs a tap of a dump before it can answer.
    Fetch {
        is_ours: bool,
        tap: String,
    },
    /// This request can't be met, as when a mistake makes the forward impossible.
    Failed(String),
    /// The worker can't go on.
    Error(String),
}

#[derive(Deserialize)]
pub struct StepOutline {
    pub from: Option<String>,
    pub to: String,
    pub layers: [usize; 2],
    pub kind: String,
    pub cost: f64,
    /// Whether it picks the best of some scores.
    pub chooses: bool,
    /// The paths of the `attn` and `mlp` blocks of the layer that it ends in.
    pub blocks: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Offer {
    pub key: String,
    pub layers: Option<BTreeSet<usize>>,
    /// Only the first time that this key is offered.
    pub described: Option<Edit>,
}

#[derive(Deserialize)]
pub struct Edit {
    pub kind: String,
    pub parameter: Parameter,
    pub what: String,
    pub fix: String,
    pub site: Option<String>,
    pub source: Option<Source>,
    pub plainness: u8,
    pub is_rare: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Parameter {
    None,
    Choice(Vec<String>),
    Scale { healthy: Option<f64>, usual: Vec<f64>, range: [f64; 2] },
    Rows { spares_earlier_rows: bool },
    Offset,
    Fitted,
}

#[derive(Deserialize)]
pub struct Source {
    pub file: String,
    pub line: usize,
    pub text: String,
    /// The number of the first of some lines, and those lines.
    pub around: (usize, Vec<String>),
}
