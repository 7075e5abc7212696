//! Every renderer reads the one [`Report`].

mod cases;
mod file;
mod gate;
mod gate_table;
mod html;
mod junit;
mod markdown;
mod sentences;
mod suite;
mod table;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anstream::AutoStream;
use anyhow::{Context, Result};

use crate::ci::{Case, CiOptions, exit_code};
use crate::{Options, Report};
use file::Access;

/// Prints the report and writes its page, as the options ask. Returns its exit code.
pub fn emit(report: &Report, options: &Options) -> Result<ExitCode> {
    print(&if options.json { serde_json::to_string_pretty(report)? + "\n" } else { terminal(report) })?;
    file::write("--html", options.html.as_deref(), Access::Owner, || html::render(report))?;
    Ok(report.exit_code().into())
}

pub(crate) fn emit_suite(cases: &[Case], options: &Options) -> Result<ExitCode> {
    print(&if options.json { format!("{:#}\n", suite::json(cases)) } else { suite::table(cases) })?;
    file::write("--html", options.html.as_deref(), Access::Owner, || html::render_suite(cases))?;
    Ok(exit_code(cases).into())
}

/// Writes the files that a CI system collects.
pub(crate) fn emit_files(cases: &[Case], options: &CiOptions) -> Result<()> {
    file::write("--junit", options.junit.as_deref(), Access::Usual, || junit::render(cases))?;
    file::write("--markdown", options.markdown.as_deref(), Access::Usual, || markdown::render(cases))
}

fn terminal(report: &Report) -> String {
    table::render(report) + &gate_table::ruling(report)
}

fn print(text: &str) -> Result<()> {
    // Drops the colours unless stdout is a terminal and NO_COLOR is unset.
    let mut stdout = AutoStream::auto(std::io::stdout().lock());
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("can't write to stdout"),
        _ => Ok(()),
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
