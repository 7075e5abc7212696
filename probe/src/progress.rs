use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on stderr that shows only on a terminal, and leaves nothing behind.
pub fn bar(title: &'static str, length: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix:>8} {bar:32} {percent:>3}% {elapsed} {msg}").expect("a valid template");
    ProgressBar::new(length as u64).with_style(style).with_prefix(title).with_finish(ProgressFinish::AndClear)
}
