//! What a hunt needs from a program that can run the model.

use std::path::Path;

use anyhow::Result;
use layerbisect_dump::Precision;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub trait Reference {
    fn model(&self) -> &Model;

    /// Prose of that many tokens from each seed, one piece after another. As a chat, the template counts towards them,
    /// and a prompt can't be shorter than that.
    fn prose(&self, pieces: &[(u64, usize)], as_chat: bool) -> Result<Prompt>;

    /// The ids of a chat. `None` if the model's template refuses it. `counted` is as in a [`Run`].
    fn ids(&self, chat: &Value, counted: Option<usize>) -> Result<Option<Vec<i64>>>;

    /// Dumps the ids and each row's best tokens.
    fn dump(&self, run: &Run, folder: &Path) -> Result<()>;
}

#[derive(Deserialize)]
pub struct Model {
    /// The most tokens that it takes.
    pub(crate) context: Option<usize>,
    /// Of its sliding or chunked attention.
    pub(crate) window: Option<usize>,
    pub(crate) has_template: bool,
    pub has_tower: bool,
    /// The text of each id.
    pub(crate) tokens: Vec<String>,
    /// The ids that stand for image rows, and so can't be fed as text.
    pub(crate) placeholders: Vec<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    Ids(Vec<i64>),
    /// An OpenAI-style request: `messages`, and any `tools` and `chat_template_kwargs`.
    Chat(Value),
}

/// A prompt, and the tokens that the server went on with.
#[derive(Serialize)]
pub struct Run<'a> {
    pub(crate) prompt: &'a Prompt,
    /// How many tokens the server made of it. A template may take a message with a picture as a list of parts or as one
    /// string, and this chooses between its two results.
    pub(crate) counted: Option<usize>,
    pub(crate) then: &'a [i64],
    /// Whether those are decode steps in the dump. Otherwise they are more rows of the prompt, which costs less.
    pub(crate) as_steps: bool,
    pub(crate) floors: &'a [Precision],
}
