use std::path::PathBuf;

use layerbisect_dump::Precision;

/// The flags that `compare` and `probe --explain` share.
#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "compare_options")]
pub struct Options {
    /// The port's arithmetic: f32, f16, bf16, q8, int8, fp8 or q4, in any usual spelling [default: what its manifest says, else bf16]
    #[arg(long, value_name = "P")]
    pub precision: Option<Precision>,

    /// Take the noise floors from this dump, which is known to be healthy
    #[arg(long, value_name = "DIR")]
    pub floor_from: Option<PathBuf>,

    /// Read other names as taps: a rule such as 'l_out-{N}.bin=layer.{N}.out:f32', or a file of rules; repeatable
    #[arg(long, value_name = "RULE|FILE")]
    pub map: Vec<String>,

    /// Print the report as one JSON object
    #[arg(long)]
    pub json: bool,

    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}
