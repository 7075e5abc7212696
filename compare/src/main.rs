use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use layerbisect_compare::{Options, Pair, compare, emit, print_error};

const EXAMPLES: &str = "\
Examples:
  compare ref/ ours/
  compare ref/ ours/ --precision q8 --json
  compare ref/ ours/ --map 'l_out-{N}.bin=layer.{N}.out:f32'
  compare ref/ new-kernel/ --floor-from old-kernel/

Exit codes: 0 match or noise, 1 diverged, 2 a wrong call or an unreadable dump, 3 inconclusive.";

/// Says where a ported model leaves its reference, and whether that is a bug or rounding.
#[derive(Parser)]
#[command(name = "compare", version, after_help = EXAMPLES)]
struct Cli {
    /// The reference's dump
    #[arg(value_name = "REF")]
    reference: PathBuf,
    /// The port's dump: a folder, or one .npz, .safetensors, torch.save or log file
    ours: PathBuf,
    #[command(flatten)]
    options: Options,
}

fn run(cli: &Cli) -> anyhow::Result<ExitCode> {
    let pair = Pair::open(&cli.reference, &cli.ours, &cli.options)?;
    emit(&compare(&pair, &cli.options)?, &cli.options)
}

fn main() -> ExitCode {
    run(&Cli::parse()).unwrap_or_else(|error| print_error(&error))
}
