//! Finds the `reference` program, which replays other models and reads an engine's weights.

mod process;

use std::io::{Error, ErrorKind};
use std::path::PathBuf;

use anyhow::anyhow;

pub use process::Process;

pub const PROGRAM: &str = "reference";
pub const INSTALL: &str = "install layerbisect's Python package with pip, or in a checkout run `./dev build`";

/// Beside `probe`, in the `.venv` of the checkout that built it, or on the `PATH`. Never where a dump says.
pub fn program() -> PathBuf {
    let own = std::env::current_exe().unwrap_or_default();
    let checkout = own.ancestors().nth(3).filter(|root| own.starts_with(root.join("target")));
    let places = [Some(own.with_file_name(PROGRAM)), checkout.map(|root| root.join(".venv/bin").join(PROGRAM))];
    places.into_iter().flatten().find(|path| path.is_absolute() && path.is_file()).unwrap_or(PROGRAM.into())
}

/// `need` says what the program was wanted for.
pub fn not_started(error: &Error, need: &str) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound => anyhow!("{need}, but the `{PROGRAM}` program or its Python is missing; {INSTALL}"),
        _ => anyhow!("cannot start {}: {error}; {INSTALL}", program().display()),
    }
}
