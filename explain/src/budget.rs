//! What limits the cost of a diagnosis. Nothing here decides whether a hypothesis is named, only how many get a look.
//!
//! Costs are in floating-point operations, so that the same dumps get the same answer on any machine.

use crate::backend::Step;

/// Replays are forgotten once they hold this many values.
pub const REMEMBERED_VALUES: usize = 128 << 20;

/// How many of this many hypotheses get their values refined, and are tried as rivals of the best. Among hundreds,
/// several of the best are often one mistake in other words.
pub fn finalists(hypotheses: usize) -> usize {
    if hypotheses <= FEW_HYPOTHESES { 4 } else { 12 }
}

/// How many mistakes may share one step.
pub const MOST_MISTAKES: usize = 3;

/// Beside a larger mistake, the hypothesis that gains most may only be a stand-in, so this many get to start a set.
pub const SET_STARTERS: usize = 2;

/// A set is started only from a mistake that leaves less than this share of the squared error.
pub const LEFT_BY_A_STARTER: f64 = 0.8;

/// A set stops growing when a new member leaves more than this share of the squared error.
pub const LEFT_BY_A_MEMBER: f64 = 0.6;

/// After this many wrong steps that nothing explains, more would only be the same unknown bug again.
pub const MOST_UNEXPLAINED: usize = 2;

/// How many steps are searched together to break a tie.
pub const TIE_BREAKING_STEPS: usize = 4;

/// In a step that looks healthy, values are refined only if the best first guess has this share of the z-score that a
/// proof needs. Refining costs as much as the first look.
pub const PROMISING_SHARE: f64 = 0.6;

/// A residual under this excess, by the healthy replay's noise, is not worth draws of its own.
pub const EASILY_ROUNDING: f64 = 0.7;

/// A step under this excess is far more exact than its precision, so nothing can hide in it.
pub const NOTHING_HIDDEN: f64 = 0.1;

/// One search of one step takes about this many replays for each hypothesis, and at least that many in all.
const REPLAYS_PER_HYPOTHESIS: usize = 2;
const LEAST_REPLAYS: usize = 100;

/// Up to this many hypotheses, each is tried at all its first guesses. Of more, a shortlist is.
pub const FEW_HYPOTHESES: usize = 64;

/// How many hypotheses with a scale get onto that shortlist.
pub const SHORTLIST: usize = 16;

/// The first look at a costly step is at this many of the port's rows, and each later one at four times as many.
const FEWEST_ROWS: usize = 16;

/// Hundreds of hypotheses get a glance at this many before that, if the error is gross there. Nothing is proved on them.
pub const GLANCED_ROWS: usize = 4;

/// A guess is dropped if its loss on those first rows is this far above the least. That is half as much error again as
/// rounding makes in each row, or three choices that rounding can't make.
pub const REFUTING_LOSS: f64 = 8.0;

/// The same for any number of rows.
pub fn refuting_loss(rows: usize) -> f64 {
    REFUTING_LOSS * (rows as f64 / FEWEST_ROWS as f64).max(1.0)
}

/// The numbers of rows on which a step is searched before all are. The port's own start at `first_row`.
pub fn shorter_prompts(step: &Step, first_row: usize) -> Vec<usize> {
    let can_be_cut = step.is_text() && !step.to.decode && !is_cheap(step);
    let counts = std::iter::successors(Some(FEWEST_ROWS), |rows| Some(4 * rows)).map(|rows| first_row + rows);
    counts.take_while(|rows| can_be_cut && 2 * rows <= step.context).collect()
}

/// On how many first rows the healthy noise of a long prompt is drawn, where a draw on all costs many times as much.
pub fn rows_for_noise(step: &Step) -> Option<usize> {
    const ROWS: usize = 128;
    let is_of_layers = step.is_text() && step.to.site.layer().is_some() && !step.to.decode;
    (is_of_layers && !is_cheap(step) && step.context >= 8 * ROWS).then_some(ROWS)
}

/// Only a step that is not cheap is worth a shortcut. In the tower, it is not replayed if compare has passed it.
pub fn is_cheap(step: &Step) -> bool {
    step.cost < 5e9
}

/// How many draws of noise a projection gets.
pub fn draws(step: &Step) -> usize {
    ((4e9 / step.cost) as usize).clamp(2, 6)
}

/// And how many the last test of a faint finding gets.
pub fn draws_to_confirm(step: &Step) -> usize {
    ((1e11 / step.cost) as usize).clamp(draws(step), 32)
}

/// The size of each row's noise takes fewer.
pub fn draws_for_rows(step: &Step) -> usize {
    draws(step).div_ceil(3)
}

/// On how many of its clearest steps a value is fitted again.
pub fn refitting_steps(step: &Step) -> usize {
    (4e9 / step.cost).clamp(1.0, 4.0) as usize
}

/// Whether a search may try every whole number and each layer alone, which takes replays of this cost.
pub fn allows_thorough_search(cost: f64) -> bool {
    cost <= 1e12
}

/// What may be spent on looking under the noise of steps that seem healthy.
#[derive(Clone, Copy)]
pub struct Screening {
    /// Whether nothing is known to be wrong yet. A port with one proved bug will be dumped again, and a faint second
    /// one can wait for that.
    pub is_clean: bool,
}

impl Screening {
    fn cost(self) -> f64 {
        if self.is_clean { 2e11 } else { 1e10 }
    }

    /// How many steps like this one are searched together. A clean port's text steps always get a look.
    pub fn group_size(self, step: &Step, hypotheses: impl FnOnce() -> usize) -> usize {
        searches_within(self.cost(), step, hypotheses).clamp(usize::from(self.is_clean && step.is_text()), 6)
    }

    /// Whether this step may be searched alone, after `spent` went on other single steps.
    pub fn allows_single_step(self, spent: f64, step: &Step, hypotheses: impl FnOnce() -> usize) -> bool {
        searches_within(self.cost() / 2.0 - spent, step, hypotheses) > 0
    }
}

/// Counting a step's `hypotheses` can itself be work, which is spared where even the shortest search costs too much.
fn searches_within(cost: f64, step: &Step, hypotheses: impl FnOnce() -> usize) -> usize {
    let replays = (cost / step.cost) as usize;
    if replays < LEAST_REPLAYS { 0 } else { replays / LEAST_REPLAYS.max(REPLAYS_PER_HYPOTHESIS * hypotheses()) }
}
