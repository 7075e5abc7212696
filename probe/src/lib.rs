//! Runs a vision-language model in our own code, dumps it, and replays its steps to name the bug in a port.
//!
//! The interface is the `probe` program. This is a library only so that the fuzzer can link it.

mod backend;
#[cfg(any(test, fuzzing))]
pub mod bad_input;
mod checkpoint;
mod cli;
mod commands;
mod device;
mod faults;
mod geometry;
mod inputs;
mod layers;
mod models;
mod process;
mod progress;
mod python;
mod rounding;
mod run;
mod tensors;
mod weights;

use std::process::ExitCode;

use clap::Parser;

/// How the `layerbisect` command starts its `check`. It is no part of `probe`'s own interface.
const CHECK: &str = "--check";

#[doc(hidden)]
pub fn main() -> ExitCode {
    process::report_panics_as_errors();
    process::skip_teardown();
    process::report_crashes_under_a_limit();
    let result = match std::env::args_os().nth(1).is_some_and(|first| first == CHECK) {
        true => commands::check::run(&cli::CheckCli::parse_from(std::env::args_os().skip(1))),
        false => commands::dispatch(&cli::Cli::parse()),
    };
    process::expect_exit();
    result.unwrap_or_else(|error| {
        progress::say(format!("error: {error:#}"));
        ExitCode::from(2)
    })
}
