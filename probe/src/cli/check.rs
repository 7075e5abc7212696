//! The command line of `layerbisect check`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, Args, Parser};

use super::{InputArgs, ModelArgs, SearchArgs, values};

const USAGE: &str = "\
layerbisect check MODEL OURS [INPUT] [OPTIONS]
       layerbisect check MODEL --server URL [INPUT] [OPTIONS]";

const EXAMPLES: &str = "\
Examples:
  layerbisect check HuggingFaceTB/SmolLM2-135M-Instruct ours/
  layerbisect check ./checkpoint ours/ --image photo.jpg --prompt 'Describe it.' --html report.html
  layerbisect check HuggingFaceTB/SmolLM2-135M-Instruct --server http://localhost:8080

A server's key is read from LAYERBISECT_API_KEY or OPENAI_API_KEY.";

/// Says whether a port's dump or a running server is right, and names the bug if it isn't.
#[derive(Parser)]
#[command(name = "layerbisect check", bin_name = "layerbisect check", version, override_usage = USAGE)]
#[command(after_help = EXAMPLES, args_override_self = true)]
#[command(mut_args(reword))]
pub struct CheckCli {
    #[command(flatten)]
    pub model: ModelArgs,

    /// The port's dump. Without INPUT, the reference is run on its ids and image rows
    #[arg(value_name = "OURS", conflicts_with_all = ["ServerArgs"], help_heading = None)]
    pub ours: Option<PathBuf>,

    #[command(flatten)]
    pub input: InputArgs,

    #[command(flatten)]
    pub server: ServerArgs,

    #[command(flatten)]
    pub search: SearchArgs,

    #[command(flatten, next_help_heading = "Explain")]
    pub compare: layerbisect_compare::Options,

    /// Gigabytes of references to keep; those that were used longest ago go first
    #[arg(long, value_name = "GB", default_value = "10", value_parser = values::gigabytes, allow_hyphen_values = true)]
    #[arg(help_heading = "Cache")]
    pub cache_limit: u64,

    /// Remove every kept reference, and go on only if MODEL is given
    #[arg(long, help_heading = "Cache")]
    pub clear_cache: bool,

    #[arg(long, value_name = "SHELL", exclusive = true, hide = true)]
    pub completions: Option<layerbisect_compare::Completions>,
}

/// Some of the flags that are shared with `probe` have other defaults here.
fn reword(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "name" => flag.help("A checkpoint's folder or a Hugging Face id"),
        "revision" => flag.help("The branch, tag or commit of a Hugging Face id [default: main]"),
        "precision" => {
            flag.help("The port's arithmetic: f32, f16, bf16, q8, int8, fp8 or q4 [default: what it looks like]")
        }
        _ => flag,
    }
}

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// An OpenAI-compatible server to test in place of a dump
    #[arg(long = "server", value_name = "URL", conflicts_with_all = ["video", "inputs_from", "floor_from", "map"])]
    pub url: Option<String>,

    /// The name that the server has for the model [default: the only one that it lists]
    #[arg(long, value_name = "NAME")]
    pub served_name: Option<String>,

    /// The longest prompt to try, in tokens [default: 2049, or past the model's window]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(17..), allow_hyphen_values = true)]
    pub longest: Option<u32>,

    /// How long to wait for each answer [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,

    /// Send the prompts of an earlier run, whose JSON has its seed [default: new ones]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub seed: Option<u64>,

    /// Send only the failing requests that an earlier run has saved in this file
    #[arg(long, value_name = "FILE")]
    pub replay: Option<PathBuf>,
}
