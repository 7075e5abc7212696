//! What goes to stderr.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

thread_local!(static IS_QUIET: Cell<bool> = const { Cell::new(false) });

pub fn note(text: impl Display) {
    if !IS_QUIET.get() {
        say(format!("note: {text}"));
    }
}

/// For a trial of work that will be done again.
pub fn without_notes<T>(work: impl FnOnce() -> T) -> T {
    IS_QUIET.set(true);
    let result = work();
    IS_QUIET.set(false);
    result
}

/// Unlike `eprintln!`, this doesn't panic if the reader has gone away.
pub fn say(line: impl Display) {
    if cfg!(test) {
        return eprintln!("{line}"); // which the test harness captures
    }
    _ = writeln!(std::io::stderr(), "{line}");
}

/// A bar on stderr that shows only on a terminal, and leaves nothing behind.
pub fn bar(title: &'static str, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:>8} {bar:32} {percent:>3}% {elapsed} {wide_msg}")
        .expect("a valid template");
    ProgressBar::new(length as u64).with_style(style).with_prefix(title).with_finish(ProgressFinish::AndClear)
}

/// For work in stages of unknown number. Its clock runs even while a stage has nothing to count.
pub fn ticking_bar(title: &'static str) -> ProgressBar {
    let bar = bar(title, 1);
    bar.enable_steady_tick(std::time::Duration::from_millis(250));
    bar
}
