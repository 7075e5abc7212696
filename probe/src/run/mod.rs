//! Runs a model on a request: the prompt, the tower, the chunks, the decode steps and the dump.

mod attention_path;
mod feed;
mod fingerprints;
mod forward;
mod hooks;
mod manifest;
mod prefill;
mod prefix_cache;
mod prompt;
mod prompt_text;
mod recorder;
mod text_run;
mod timing;

pub use attention_path::AttentionPath;
pub use feed::{Feed, read_positions};
pub use fingerprints::Fingerprints;
pub use forward::{Forward, Outcome};
pub use hooks::Hooks;
pub use manifest::describe;
pub use prefill::{Prefill, Sequence};
pub use prefix_cache::PrefixCache;
pub use prompt::Prompt;
pub use recorder::Recorder;
pub use text_run::{Ending, TextRun};
pub use timing::Timing;
