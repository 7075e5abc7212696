//! How far a search has come, and how long it may go on.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use indicatif::ProgressBar;

/// Clones share the bar and the deadline.
#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
    deadline: Option<Instant>,
    was_cut_short: Rc<Cell<bool>>,
}

impl Progress {
    pub fn new(bar: ProgressBar, deadline: Option<Instant>) -> Self {
        Self { bar, deadline, was_cut_short: Rc::default() }
    }

    pub(crate) fn hidden() -> Self {
        Self::new(ProgressBar::hidden(), None)
    }

    /// Starts the bar anew, for a stage of this many parts.
    pub fn begin(&self, stage: impl Into<String>, parts: usize) {
        self.bar.set_message(stage.into());
        self.bar.set_length(parts.max(1) as u64);
        self.bar.set_position(0);
    }

    /// Hands out the items, and moves the bar with each.
    pub(crate) fn over<I: ExactSizeIterator>(&self, stage: String, items: I) -> impl Iterator<Item = I::Item> + use<I> {
        self.begin(stage, items.len());
        let bar = self.bar.clone();
        items.inspect(move |_| bar.inc(1))
    }

    /// Asked before a piece of work that can be left out. Once the answer has been yes, the search is incomplete.
    pub fn must_stop(&self) -> bool {
        self.was_cut_short.set(self.deadline.is_some_and(|deadline| Instant::now() >= deadline));
        self.was_cut_short.get()
    }

    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short.get()
    }
}
