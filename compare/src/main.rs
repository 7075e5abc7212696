use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use layerbisect_compare::{CiOptions, Completions, Options, print_error, run};

const EXAMPLES: &str = "\
Examples:
  compare ref/ ours/
  compare ref/ ours/ --precision q8 --html report.html
  compare ref/ ours/ --map 'l_out-{N}.bin=layer.{N}.out:f32'
  compare ref/ new-kernel/ --floor-from old-kernel/
  compare goldens/ ours/ --min-agreement 0.95 --baseline baseline.json --junit junit.xml

Exit codes: 0 match or noise, 1 diverged, 2 a wrong call or an unreadable dump, 3 inconclusive.
With --min-agreement or --baseline: 0 the gate passed, 1 it failed.";

/// Says where a ported model leaves its reference, and whether that is a bug or rounding.
#[derive(Parser)]
#[command(name = "compare", version, after_help = EXAMPLES, override_usage = "compare [OPTIONS] <REF> <OURS>")]
struct Cli {
    /// The reference's dump, or a suite: a folder with one dump for each case
    #[arg(value_name = "REF", required_unless_present = "completions")]
    reference: Option<PathBuf>,
    /// The port's suite or dump: a folder, or one .npz, .safetensors, torch.save or log file
    #[arg(required_unless_present = "completions")]
    ours: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Print the completion script for a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Completions>,
    #[command(flatten)]
    ci: CiOptions,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    match (&cli.reference, &cli.ours, cli.completions) {
        (Some(reference), Some(ours), _) => {
            run(reference, ours, &cli.options, &cli.ci).unwrap_or_else(|error| print_error(&error))
        }
        (.., Some(completions)) => print_completions(completions),
        _ => unreachable!("clap requires the dumps or --completions"),
    }
}

fn print_completions(completions: Completions) -> ExitCode {
    let text = completions.text(Cli::command());
    std::io::stdout().write_all(text.as_bytes()).map_or(ExitCode::from(2), |()| ExitCode::SUCCESS)
}
