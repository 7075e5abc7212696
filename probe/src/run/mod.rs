//! Runs a model on a request: the prompt, the tower, the chunks, the decode steps and the dump.

mod feed;
mod forward;
mod manifest;
mod prefill;
mod prompt;
mod prompt_text;
mod recorder;
mod text_run;

pub use feed::{Feed, read_positions};
pub use forward::{Forward, Outcome};
pub use manifest::describe;
pub use prefill::{Prefill, Sequence};
pub use prompt::Prompt;
pub use recorder::Recorder;
pub use text_run::{Ending, TextRun};
