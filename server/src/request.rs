//! The requests, in the form that a server takes.

use anyhow::{Context, Result, ensure};
use layerbisect_dump::TOP_K;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::reference::Prompt;

/// The most that OpenAI's own completions give.
const STANDARD_TOP_K: usize = 5;
const CHAT_KEYS: [&str; 3] = ["messages", "tools", "chat_template_kwargs"];
const MOST_REPLAYED: usize = 16;

/// What a server takes.
#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    /// Whether it completes a list of ids, with no template.
    pub takes_ids: bool,
    /// Whether it takes or ignores the fields that llama-server and vLLM add to OpenAI's.
    pub takes_extras: bool,
}

impl Dialect {
    /// The most telling first.
    pub const ALL: [Self; 4] = [
        Self { takes_ids: true, takes_extras: true },
        Self { takes_ids: true, takes_extras: false },
        Self { takes_ids: false, takes_extras: true },
        Self { takes_ids: false, takes_extras: false },
    ];
}

/// What a request may take from the server's prefix cache.
#[derive(Clone, Copy)]
pub(crate) enum Cache {
    /// Nothing. The number is one that no other request has.
    Avoided(u64),
    /// What requests with the same number have left there.
    Shared(u64),
}

/// The JSON that is sent.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Request(pub Value);

impl Request {
    /// For greedy tokens, with log-probabilities that no penalty has changed.
    pub fn new(dialect: Dialect, served_name: &str, prompt: &Prompt, tokens: usize, cache: Cache) -> Self {
        let best = if dialect.takes_extras { TOP_K } else { STANDARD_TOP_K };
        let mut body = json!({"model": served_name, "max_tokens": tokens, "temperature": 0, "stream": false});
        let mut add = |more: Value| {
            more.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
        };
        if dialect.takes_extras {
            let (Cache::Avoided(salt) | Cache::Shared(salt)) = cache;
            add(json!({"ignore_eos": true, "cache_prompt": matches!(cache, Cache::Shared(_))}));
            add(json!({"cache_salt": format!("{salt:x}"), "return_tokens_as_token_ids": true}));
        }
        match prompt {
            Prompt::Ids(ids) => add(json!({"logprobs": best, "prompt": ids})),
            Prompt::Chat(chat) => {
                add(json!({"logprobs": true, "top_logprobs": best}));
                add(if dialect.takes_extras { json!({"return_token_ids": true}) } else { Value::Null });
                add(chat.clone());
            }
        }
        // vLLM reads no cache for a request that wants its prompt's rows.
        if dialect.takes_extras && matches!((prompt, cache), (Prompt::Ids(_), Cache::Avoided(_))) {
            add(json!({"prompt_logprobs": best}));
        }
        Self(body)
    }

    pub fn path(&self) -> &'static str {
        if self.0["messages"].is_null() { "/v1/completions" } else { "/v1/chat/completions" }
    }

    pub fn prompt(&self) -> Result<Prompt> {
        if self.0["messages"].is_null() {
            let ids = Vec::deserialize(&self.0["prompt"]).ok().filter(|ids| !ids.is_empty());
            return ids.map(Prompt::Ids).context(r#"a request wants "messages", or a list of ids as its "prompt""#);
        }
        let entries = CHAT_KEYS.into_iter().filter_map(|key| Some((key, self.0.get(key)?.clone())));
        Ok(Prompt::Chat(entries.collect()))
    }
}

/// Some requests that together show a bug. This is what a failing request's file holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    /// Otherwise each waits for the answer to the one before.
    #[serde(default)]
    pub(crate) at_once: bool,
    pub(crate) requests: Vec<Request>,
}

impl Trial {
    pub(crate) fn in_turn(requests: impl IntoIterator<Item = Request>) -> Self {
        Self { at_once: false, requests: requests.into_iter().collect() }
    }

    pub fn parse(saved: &Value) -> Result<Self> {
        let trial = Self::deserialize(saved)?;
        ensure!((1..=MOST_REPLAYED).contains(&trial.requests.len()), "it wants 1 to {MOST_REPLAYED} requests");
        trial.requests.iter().try_for_each(|request| request.prompt().map(drop))?;
        Ok(trial)
    }
}
