//! What each way of calling `probe` does.

mod answers;
pub mod check;
mod checks;
mod explain;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use crate::cli::{Cli, ListFormat};
use crate::faults;
use explain::Explain;

pub fn dispatch(cli: &Cli) -> Result<ExitCode> {
    if let Some(completions) = cli.completions {
        return print(&completions.text(Cli::command()));
    }
    if let [reference, ours] = &cli.explain[..] {
        let explain =
            Explain { model: &cli.model, search: &cli.search, options: &cli.compare, adapts_precision: false };
        return explain.run(reference, ours)?.emit(&cli.compare);
    }
    match cli.list_faults {
        Some(ListFormat::Markdown) => print(&faults::as_markdown()),
        Some(ListFormat::Text) => {
            let model = cli.model.name.as_ref().map(|_| cli.model.load(None)).transpose()?;
            print(&faults::as_text(model.as_ref()))
        }
        None => run::run(cli),
    }
}

/// A reader that has gone away, as `head` does, is no error.
fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
