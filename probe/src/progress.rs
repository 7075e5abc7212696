//! What goes to stderr.

use std::fmt::Display;
use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn note(text: impl Display) {
    say(format!("note: {text}"));
}

/// Unlike `eprintln!`, this doesn't panic if the reader has gone away.
pub fn say(line: impl Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

/// A bar on stderr that shows only on a terminal, and leaves nothing behind.
pub fn bar(title: &'static str, length: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix:>8} {bar:32} {percent:>3}% {elapsed} {msg}").expect("a valid template");
    ProgressBar::new(length as u64).with_style(style).with_prefix(title).with_finish(ProgressFinish::AndClear)
}
