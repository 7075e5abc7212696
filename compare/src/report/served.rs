//! What `layerbisect check --server` adds.

use std::path::PathBuf;

use serde::Serialize;

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Served {
    pub url: String,
    /// With it, `--seed` sends the same prompts again.
    pub seed: u64,
    /// How many were sent.
    pub requests: usize,
    /// The kinds of request that were answered rightly, in words.
    pub passed: Vec<String>,
    pub trigger: Option<Trigger>,
}

/// When the server answers wrongly.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Trigger {
    pub kind: TriggerKind,
    /// A sentence.
    pub when: String,
    /// For [`TriggerKind::Length`], in tokens of the prompt.
    pub right_up_to: Option<usize>,
    pub wrong_from: Option<usize>,
    /// Where the failing requests are saved, and the command that sends them again.
    pub file: Option<PathBuf>,
    pub replay: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TriggerKind {
    Always,
    Template,
    Length,
    Growth,
    Decoding,
    CacheHit,
    Concurrency,
    Chat,
    Picture,
    EarlierPicture,
    /// One request, of a kind that is otherwise right.
    Request,
}

impl Served {
    pub fn new(url: String, seed: u64) -> Self {
        Self { url, seed, requests: 0, passed: Vec::new(), trigger: None }
    }

    /// The labels and texts that open a report.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::from_iter(self.trigger.iter().map(|trigger| ("Trigger", trigger.when.clone())));
        let replay = self.trigger.as_ref().and_then(|trigger| trigger.replay.as_ref());
        lines.extend(replay.map(|command| ("Replay", format!("`{command}`"))));
        if !self.passed.is_empty() {
            lines.push(("Right", format!("In {} requests: {}.", self.requests, self.passed.join(", "))));
        }
        lines
    }
}

impl Trigger {
    pub fn new(kind: TriggerKind, when: String) -> Self {
        Self { kind, when, right_up_to: None, wrong_from: None, file: None, replay: None }
    }

    pub fn at_length(wrong_from: usize) -> Self {
        let when = format!("The server is right up to {} tokens, wrong from {wrong_from}.", wrong_from - 1);
        Self { right_up_to: Some(wrong_from - 1), wrong_from: Some(wrong_from), ..Self::new(TriggerKind::Length, when) }
    }

    /// Where to look when no cause was found.
    pub fn advice(&self) -> &'static str {
        match self.kind {
            TriggerKind::Always | TriggerKind::Request => {
                "Check that the server has loaded MODEL. Then dump the engine's layers on the saved request, and run \
                 `layerbisect check MODEL OURS`."
            }
            TriggerKind::Template | TriggerKind::Chat => {
                "Compare the server's chat template, start token and tokenizer with the checkpoint's."
            }
            TriggerKind::Length => "Look for that number among the engine's chunk, page, batch and window sizes.",
            TriggerKind::Growth => "Look at the rope's base and scaling, and at the precision of the cache.",
            TriggerKind::Decoding => "Look at how decode steps read and write the cache, and at their positions.",
            TriggerKind::CacheHit => "Look at the positions, keys and recurrent state that follow a cached prefix.",
            TriggerKind::Concurrency => "Look at the masks, padding and cache slots of a batch, and at shared buffers.",
            TriggerKind::Picture => {
                "Dump `pixels` and `pooled` for that picture, and run `layerbisect check MODEL OURS --image FILE`."
            }
            TriggerKind::EarlierPicture => "Look at the keys of the prefix cache and of the tower's cache.",
        }
    }
}
