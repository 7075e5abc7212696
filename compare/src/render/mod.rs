//! Every renderer reads the one [`Report`].

mod sentences;
mod table;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anstream::AutoStream;
use anyhow::{Context, Result};

use crate::{Options, Report};

/// Prints the report as the options ask, and returns the exit code of its verdict.
pub fn emit(report: &Report, options: &Options) -> Result<ExitCode> {
    let text = if options.json { serde_json::to_string_pretty(report)? + "\n" } else { table::render(report) };
    // Drops the colours unless stdout is a terminal and NO_COLOR is unset.
    let mut stdout = AutoStream::auto(std::io::stdout().lock());
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("can't write to stdout"),
        _ => Ok(report.verdict.exit_code().into()),
    }
}

/// Prints an error on stderr, and returns the exit code of a wrong call.
pub fn print_error(error: &anyhow::Error) -> ExitCode {
    // With stderr closed too, the exit code is all that is left to say it.
    let _ = writeln!(std::io::stderr(), "error: {}", printable(&format!("{error:#}")));
    ExitCode::from(2)
}

/// Writes out the characters that a terminal would obey, since tokens and file names can hold any.
pub(crate) fn printable(text: &str) -> String {
    let is_command = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_command(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}
