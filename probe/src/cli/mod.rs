//! The command line.

mod check;
mod input;
mod suite;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, Args, Parser, ValueEnum};
use layerbisect_dump::{Manifest, Precision, TapSet};
use tch::Device;

pub use check::CheckCli;
pub use input::InputArgs;
pub use suite::read_cases;

use crate::checkpoint::Checkpoint;
use crate::faults::FaultFlag;
use crate::models::{LoadOptions, Model, TowerMask};

const EXAMPLES: &str = "\
Examples:
  probe --dump ours/ --chunk 64
  probe HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg --prompt 'Describe it.' --dump ours/
  probe --fault rope-theta=10000@3 --dtype bf16 --dump broken/
  probe --explain ref/ ours/";

const NOT_WITH_EXPLAIN: [&str; 4] = ["InputArgs", "RunArgs", "suite", "list_faults"];

/// Runs a vision-language model step by step and dumps it, or names the bug in a port's dump.
#[derive(Parser)]
#[command(name = "probe", version, after_help = EXAMPLES, args_override_self = true)]
#[command(mut_args(place_compares_flags))]
pub struct Cli {
    #[command(flatten)]
    pub model: ModelArgs,

    #[command(flatten)]
    pub input: InputArgs,

    #[command(flatten)]
    pub run: RunArgs,

    /// Run a list of cases on one loaded model, each into a sub-folder of --dump
    #[arg(long, value_name = "FILE", conflicts_with = "list_faults")]
    pub suite: Option<PathBuf>,

    /// Compare the port's dump OURS with the reference's, and name the bug by reproducing it
    #[arg(long, num_args = 2, value_names = ["REF", "OURS"], action = ArgAction::Set, help_heading = "Explain")]
    #[arg(conflicts_with_all = NOT_WITH_EXPLAIN)]
    pub explain: Vec<PathBuf>,

    #[command(flatten)]
    pub search: SearchArgs,

    #[command(flatten, next_help_heading = "Explain")]
    pub compare: layerbisect_compare::Options,

    /// List the faults, or those that MODEL can have
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true, default_missing_value = "text")]
    #[arg(help_heading = None)]
    pub list_faults: Option<ListFormat>,

    /// Print the completion script for a shell
    #[arg(long, value_name = "SHELL", exclusive = true, help_heading = None)]
    pub completions: Option<layerbisect_compare::Completions>,
}

/// Of the flags that come from `compare`, only `--json` means anything without `--explain`.
fn place_compares_flags(flag: Arg) -> Arg {
    match (flag.get_id().as_str(), flag.get_help_heading()) {
        ("json", _) => flag.help("Print the run's result or the report as one JSON object").help_heading(None),
        // clap waives a requirement that conflicts with another flag.
        (id, Some("Explain")) if id != "explain" => flag.requires("explain").conflicts_with_all(NOT_WITH_EXPLAIN),
        _ => flag,
    }
}

#[derive(Args, Clone)]
pub struct SearchArgs {
    /// Write the first wrong step's input, the expected output and the port's to this folder, as .npy files
    #[arg(long, value_name = "DIR", help_heading = "Explain")]
    pub repro: Option<PathBuf>,

    /// Test your own guess: a Python file whose apply(model) makes the mistake, or an edited checkpoint; can be repeated
    #[arg(long, value_name = "FILE|FOLDER", help_heading = "Explain")]
    pub hypothesis: Vec<PathBuf>,

    /// End the search after this long, and report what is known by then
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, allow_hyphen_values = true, help_heading = "Explain")]
    pub time_limit: Option<Duration>,

    /// Let transformers run the checkpoint's own Python code
    #[arg(long, help_heading = "Explain")]
    pub trust_remote_code: bool,
}

impl SearchArgs {
    pub fn check_files(&self) -> Result<()> {
        for path in &self.hypothesis {
            ensure!(path.exists(), "--hypothesis {}: there is no such file or folder", path.display());
        }
        Ok(())
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ListFormat {
    Text,
    Markdown,
}

#[derive(Args, Clone, PartialEq)]
pub struct ModelArgs {
    /// A checkpoint's folder or a Hugging Face id [default: the built-in tiny MiniCPM-V 4.7]
    #[arg(value_name = "MODEL")]
    pub name: Option<String>,

    /// The branch, tag or commit of a Hugging Face id [default: main; for --explain, the commit that made REF]
    #[arg(long, value_name = "REV")]
    pub revision: Option<String>,

    /// cpu, cuda, cuda:N or mps
    #[arg(long, default_value = "cpu", value_parser = values::device)]
    pub device: Device,

    /// How MiniCPM-V 4.6 and 4.7 reduce patches to rows [default: the checkpoint's]
    #[arg(long, value_name = "MODE", value_parser = ["16x", "4x"])]
    pub downsample: Option<String>,

    /// Check an engine's weights and run with them: GGUF, ONNX, or a quantised checkpoint's folder; can be repeated
    #[arg(long, value_name = "PATH")]
    pub weights: Vec<PathBuf>,

    /// Megabytes of weights to keep widened to f32; the rest are widened each time they are used [default: 2048]
    #[arg(long, value_name = "MB")]
    pub weight_budget: Option<u32>,
}

impl ModelArgs {
    /// In megabytes. `reference` has a default of its own.
    pub fn weight_budget(&self) -> u32 {
        self.weight_budget.unwrap_or(2048)
    }

    /// Where the flags are silent, it is the model that made the dump with this manifest.
    pub fn load(&self, like: Option<&Manifest>) -> Result<Model> {
        crate::device::check(self.device)?;
        crate::device::settle_vector_math();
        let default_downsample = like.and_then(|manifest| manifest.request.downsample.as_deref());
        let options = LoadOptions {
            device: self.device,
            weight_budget: (self.weight_budget() as usize) << 20,
            downsample: self.downsample.as_deref().or(default_downsample).map(str::to_owned),
            weights: self.weights_like(like),
        };
        let model = Model::load(&self.checkpoint(like)?, &options)?;
        // Weights that come from a manifest were reported when that dump was made.
        if let Some(weights) = model.engine_weights.as_ref().filter(|_| !self.weights.is_empty()) {
            weights.report();
        }
        Ok(model)
    }

    pub fn checkpoint(&self, like: Option<&Manifest>) -> Result<Checkpoint> {
        let recorded = like.and_then(|manifest| manifest.model.as_deref());
        let name = self.name.as_deref().or(recorded);
        let commit = like.filter(|_| name == recorded && name.is_some_and(Checkpoint::is_on_the_hub));
        Checkpoint::open(name, self.revision.as_deref().or(commit.and_then(Manifest::revision)))
    }

    pub fn weights_like(&self, like: Option<&Manifest>) -> Vec<PathBuf> {
        let recorded = like.and_then(|manifest| manifest.weights.as_ref()).filter(|_| self.weights.is_empty());
        recorded.map_or_else(|| self.weights.clone(), |list| std::env::split_paths(list).collect())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Run")]
pub struct RunArgs {
    /// Write the taps to this folder, in place of an earlier dump
    #[arg(long, value_name = "DIR")]
    pub dump: Option<PathBuf>,

    /// inputs, layers, all, or globs such as 'ids,layer.*.out'
    #[arg(long, value_name = "SET", default_value = "layers")]
    pub taps: TapSet,

    /// Print the model's next-token choice at every prompt row
    #[arg(long)]
    pub rows_argmax: bool,

    /// Run exactly this many greedy steps and print the text
    #[arg(long, value_name = "N", default_value = "0", value_parser = values::steps, allow_hyphen_values = true)]
    pub decode: usize,

    /// Feed the prompt in calls of at most this many rows; 0 is one call
    #[arg(long, value_name = "N", default_value = "0", value_parser = values::chunk, allow_hyphen_values = true)]
    pub chunk: usize,

    /// Round as f32, f16, bf16, q8, int8, fp8 or q4 does
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    pub dtype: Precision,

    /// When the tower of MiniCPM-V 2.5 to 4.5 masks its padding; auto is only if the crops differ in size
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub tower_mask: TowerMask,

    /// Inject a fault, such as rope-theta=10000@3,7-9; can be repeated
    #[arg(long, value_name = "ID[=VALUE][@LAYERS]")]
    pub fault: Vec<FaultFlag>,

    /// Send the request this many times, time each, and exit 1 unless all results are identical
    #[arg(long, value_name = "N", value_parser = values::requests, allow_hyphen_values = true, help_heading = "Serving")]
    pub repeat: Option<usize>,

    /// Keep the prompt's state from one request to the next
    #[arg(long, help_heading = "Serving")]
    pub prefix_cache: bool,

    /// Exit 1 unless the decoded answer contains this text, in any letter case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Serving")]
    pub expect: Option<String>,
}
