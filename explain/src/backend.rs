//! What a diagnosis needs from a program that can run the model.

use std::ops::Range;
use std::rc::Rc;

use layerbisect_dump::{Part, Precision, Site, Tap};
use ndarray::{Array2, Array3};

use crate::hypothesis::{Candidates, Hypothesis, Scoped};

/// Rows x channels.
pub type Matrix = Array2<f32>;

/// How many of each row's best logits the replay of an `argmax` step gives.
pub const TOP_LOGITS: usize = 8;

/// Replays a model's steps on one port's own tensors. A step is named by its index in [`steps`](Self::steps).
pub trait Backend {
    /// In the order that data flows.
    fn steps(&self) -> &[Step];

    /// Whether a healthy replay of the step makes the reference's output of the reference's input. If not, nothing is
    /// claimed about the step.
    fn reproduces_reference(&self, _step: usize) -> bool {
        true
    }

    /// What the port made of the step.
    fn observed(&self, step: usize) -> Option<Observed>;

    /// What can be wrong in the step. Of two that fit equally well, the earlier is preferred.
    fn hypotheses(&self, step: usize) -> Vec<Scoped>;

    /// Whether [`hypotheses`](Self::hypotheses) runs the step to find them. A replay must then take a mistake that
    /// the step can't have, and give the healthy output or `None`.
    fn derives_hypotheses(&self) -> bool {
        false
    }

    /// Those of the hypotheses that the user proposed.
    fn users_hypotheses(&self) -> Vec<Rc<Hypothesis>> {
        Vec::new()
    }

    /// What the report calls one of those, as in "No hypothesis reproduces this step".
    fn hypothesis_noun(&self) -> &'static str {
        "hypothesis"
    }

    /// The same mistake in the prompt's code alone, if [`replay`](Self::replay) can make that in a decode step.
    fn in_prompt_only(&self, _hypothesis: &Hypothesis) -> Option<Hypothesis> {
        None
    }

    /// The step's output on the port's own input with these mistakes made, in f32 or with a draw of noise.
    /// `None` if the dumps lack something that it needs, or the mistakes make it impossible.
    ///
    /// For a step that ends in `argmax`, a row is the logit of the port's choice and then the [`TOP_LOGITS`] best,
    /// divided by the standard deviation of the row's logits. Without that, a mistake that merely shrinks all logits
    /// would seem to explain any choice. For a step to the port's [best tokens](crate::Port::tokens), a row is
    /// their logits less the mean of those.
    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix>;

    /// The first `rows` of a replay of a prompt's text step, if they can be had for less than all of them.
    fn replay_first_rows(&self, _step: usize, _: &Candidates, _noise: Option<Draw>, _rows: usize) -> Option<Matrix> {
        None
    }

    /// For a step that picks the best of some scores, as a router does: how near each row is to another choice, by the
    /// noise of this draw. The draws of [`replay`](Self::replay) then keep the exact replay's choices.
    fn near_ties(&self, _step: usize, _mistakes: &Candidates, _noise: Draw) -> Option<Vec<NearTie>> {
        None
    }

    /// Has the replays use the weights of a simple quantiser whose rounding errors the port shows, or no longer.
    /// Gives its name if there is one. The draws then add no errors to those weights.
    fn round_weights(&self, _is_wanted: bool) -> Option<String> {
        None
    }

    /// The numbers of this pattern, in one of the step's modules, that reproduce the port's output in these `rows` best.
    fn fit_gains(&self, _step: usize, _mistakes: &Candidates, _pattern: Pattern, _rows: &[usize]) -> Option<Gains> {
        None
    }

    /// A hypothesis whose parameter is [`Fitted`](crate::Parameter::Fitted), with the values that reproduce the port's
    /// output in these `rows` best as its one choice.
    fn fit_values(&self, _step: usize, _mistakes: &Candidates, _key: &str, _rows: &[usize]) -> Option<Hypothesis> {
        None
    }

    /// The path of the module that makes a block of the layer in which the step ends.
    fn module_of(&self, _step: usize, _block: Part) -> Option<String> {
        None
    }

    /// What `--repro` writes beside the step's outputs.
    fn inputs(&self, step: usize) -> StepInputs;
}

/// A stretch of the forward between one of the port's taps and the next.
#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    /// The port's tap that it starts from. `None` is the request: the pictures, or the ids and image rows.
    pub from: Option<Site>,
    pub to: Tap,
    /// The text layers that it runs.
    pub layers: Range<usize>,
    /// The prompt's rows, and in a decode step the decoded ones too.
    pub context: usize,
    /// Steps of one kind run the same code on other weights, and so can have the same mistakes.
    pub kind: usize,
    /// About how many floating-point operations a replay takes.
    pub cost: f64,
}

impl Step {
    pub(crate) fn is_text(&self) -> bool {
        self.to.site.is_per_token()
    }

    pub(crate) fn start(&self) -> String {
        self.from.map_or("the inputs".into(), |from| from.to_string())
    }
}

/// The port's output of a step. It may have only the last rows.
#[derive(Clone)]
pub enum Observed {
    Floats { rows: Matrix, first_row: usize },
    Tokens { chosen: Vec<i64>, first_row: usize },
}

impl Observed {
    pub(crate) fn first_row(&self) -> usize {
        let (Self::Floats { first_row, .. } | Self::Tokens { first_row, .. }) = self;
        *first_row
    }
}

/// Rounding errors of the size that `precision` makes. Each `index` gives other ones, and always the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Draw {
    pub precision: Precision,
    pub index: usize,
}

/// How near one row is to making another choice.
#[derive(Debug, Clone, Copy)]
pub struct NearTie {
    /// The gap to the next best score, in standard deviations of the gap's noise.
    pub margin: f32,
    /// The norm of the row's error when every choice with a margin under [`REACH`](Self::REACH) is flipped.
    pub flip_error: f32,
}

impl NearTie {
    /// Beyond this margin, not even a port with half as much noise again as ours flips once in a million rows.
    pub const REACH: f32 = 7.5;
}

/// What is left free in a module, to see whether the error lies there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// A factor on each input or output channel of a matrix.
    ChannelGains,
    /// A factor on each row, or on each of its heads or experts. They are few beside the row's channels.
    RowGains,
    /// A factor on how much each row of an attention sees of each key. They too are fewer than its channels.
    KeyGains,
    /// A term on each output channel of a matrix.
    ChannelOffsets,
    /// A factor on each square block of a matrix.
    BlockGains,
    /// A term on each row of the output of a layer's attention or MLP, all within a few directions.
    Directions,
    /// Any term on each row of the layer's first block. The terms show by their directions which block they come out of.
    Origin,
}

impl Pattern {
    /// Whether its numbers belong to single rows, so that no other rows can test them.
    pub(crate) fn is_by_row(self) -> bool {
        matches!(self, Self::RowGains | Self::KeyGains | Self::Directions | Self::Origin)
    }
}

/// A [`Pattern`] that was fitted.
pub struct Gains {
    /// The module's path.
    pub site: String,
    /// Their pattern, as a sentence without its capital and full stop.
    pub shape: String,
    /// The paths of other modules in which they fit as well.
    pub alternatives: Vec<String>,
    /// The gain of each channel, if that is the pattern.
    pub values: Vec<f32>,
    /// The step's output with them.
    pub replay: Matrix,
}

/// What a step is fed, as far as it has each.
#[derive(Default)]
pub struct StepInputs {
    /// What it starts from, in the shape that the model takes.
    pub input: Option<ndarray::ArrayD<f32>>,
    /// 3 x rows.
    pub positions: Option<Array2<i64>>,
    /// Sets x image rows x channels.
    pub deepstack: Option<Array3<f32>>,
}
