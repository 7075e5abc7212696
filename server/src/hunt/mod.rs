//! Tries one kind of request after another, and stops at the first that the server gets wrong.
//!
//! The order matters. Each kind differs in one way from those that have passed before it, and that way is the trigger.

mod chat;
mod connect;
mod length;
mod serving;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use layerbisect_compare::{Served, Trigger, TriggerKind};
use layerbisect_dump::Precision;
use serde_json::Value;

use crate::answer::Answer;
use crate::client::Client;
use crate::judge::{Judge, Sample};
use crate::reference::{Prompt, Reference};
use crate::request::{Cache, Dialect, Request, Trial};

/// How many tokens most requests ask for. Each gives a row to compare.
const TOKENS: usize = 16;

/// The search for a cause needs more rows than a verdict does.
const TOKENS_FOR_A_CAUSE: usize = 96;
const SHORT_PROMPT: usize = 32;

/// An answer that starts with a part of a character has no row that can be read, so the next prompt is tried.
const ATTEMPTS: usize = 4;

/// What to test.
pub struct Plan<'a> {
    pub served_name: Option<String>,
    /// The name to use if the server lists several models, or none.
    pub model_name: String,
    pub precision: Option<Precision>,
    /// The longest prompt to try.
    pub longest: Option<usize>,
    /// The user's own request.
    pub own: Option<Prompt>,
    /// Two chats that differ in their pictures alone.
    pub pictures: Option<[Value; 2]>,
    /// An earlier failure, to be tried in place of everything else.
    pub replay: Option<Trial>,
    /// Of the prompts. Without one they are new in each run, so that a server's cache holds none of them.
    pub seed: Option<u64>,
    /// For the dumps.
    pub folder: &'a Path,
    /// Is told each stage: its name, its number, and how many there are.
    pub on_stage: &'a dyn Fn(&str, usize, usize),
}

/// A pair of dumps in which to look for the cause, of the failing request if there is one.
pub struct Outcome {
    pub reference: PathBuf,
    pub ours: PathBuf,
    pub trial: Trial,
    /// The rounding that was allowed, and what the server's looks like.
    pub precision: Precision,
    pub looks_like: Option<Precision>,
    /// The reference's count of a chat's tokens and the server's, if they differ and the server doesn't give its ids.
    pub token_counts: Option<[usize; 2]>,
    pub served: Served,
    pub notices: Vec<String>,
}

/// The request, or the few, that decide the outcome.
struct Found {
    trigger: Option<Trigger>,
    trial: Trial,
    dumps: [PathBuf; 2],
    token_counts: Option<[usize; 2]>,
}

impl Found {
    fn new(trigger: Option<Trigger>, trial: Trial, sample: Sample) -> Self {
        Self { trigger, trial, dumps: [sample.reference, sample.ours], token_counts: None }
    }
}

/// How one kind of request went.
enum Tried {
    /// With the requests in words.
    Passed(String),
    Skipped,
    Failed(Found),
}

fn failed(kind: TriggerKind, when: impl Into<String>, trial: Trial, sample: Sample) -> Tried {
    Tried::Failed(Found::new(Some(Trigger::new(kind, when.into())), trial, sample))
}

type Stage<'a> = (&'static str, fn(&mut Hunt<'a>) -> Result<Tried>);

struct Hunt<'a> {
    plan: &'a Plan<'a>,
    judge: Judge<'a>,
    dialect: Dialect,
    served_name: String,
    /// The most tokens that the server and the model take.
    context: usize,
    looks_like: Option<Precision>,
    /// The longest prompt whose first token is known to be right.
    right_length: usize,
    /// Chats whose tokens were counted, to be judged once plain prompts have passed.
    chats: Vec<(Request, Answer)>,
    random: RefCell<fastrand::Rng>,
    notices: Vec<String>,
}

pub fn hunt(client: &Client, reference: &dyn Reference, plan: &Plan) -> Result<Outcome> {
    let seed = plan.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut hunt = Hunt::connect(client, reference, plan, seed)?;
    let mut stages: Vec<Stage> = vec![("short prompts", Hunt::short_prompts)];
    if plan.replay.is_some() {
        stages.push(("the saved requests", Hunt::replay));
    } else {
        stages.extend::<[Stage; _]>([
            ("the chat template", Hunt::templates),
            ("longer prompts", Hunt::lengths),
            ("a long answer", Hunt::long_answer),
            ("the prefix cache", Hunt::cache_hits),
            ("several requests at once", Hunt::concurrency),
            ("chats", Hunt::chats),
        ]);
        stages.extend(plan.pictures.is_some().then_some::<Stage>(("pictures", Hunt::pictures)));
    }
    let mut served = Served::new(client.url().into(), seed);
    let mut found = None;
    for (number, (name, stage)) in stages.iter().enumerate() {
        (plan.on_stage)(name, number, stages.len());
        match stage(&mut hunt)? {
            Tried::Passed(requests) => served.passed.push(requests),
            Tried::Skipped => {}
            Tried::Failed(failure) => found = Some(failure),
        }
        if found.is_some() {
            break;
        }
    }
    let Found { trigger, trial, dumps: [reference, ours], token_counts } = found.map_or_else(|| hunt.ordinary(), Ok)?;
    (served.trigger, served.requests) = (trigger, client.sent());
    let Hunt { judge: Judge { precision, .. }, looks_like, notices, .. } = hunt;
    Ok(Outcome { reference, ours, trial, precision, looks_like, token_counts, served, notices })
}

impl Hunt<'_> {
    fn number(&self) -> u64 {
        self.random.borrow_mut().u32(..).into()
    }

    fn request(&self, prompt: &Prompt, tokens: usize, cache: Cache) -> Request {
        Request::new(self.dialect, &self.served_name, prompt, tokens, cache)
    }

    /// A salt is never one of the seed's numbers, or a second run with that seed would hit the cache.
    fn no_cache() -> Cache {
        Cache::Avoided(fastrand::u64(..))
    }

    fn prose(&self, pieces: &[(u64, usize)]) -> Result<Prompt> {
        self.judge.reference.prose(pieces, !self.dialect.takes_ids)
    }

    /// A prompt that the server has never seen, and its answer. Together they stay within the context.
    fn ask_fresh(&self, length: usize, tokens: usize) -> Result<(Request, Answer)> {
        let tokens = tokens.min(self.context.saturating_sub(length + 1)).max(1);
        let mut attempts = 1..ATTEMPTS;
        loop {
            let request = self.request(&self.prose(&[(self.number(), length)])?, tokens, Self::no_cache());
            let answer = self.judge.ask(&request)?;
            if answer.has_rows() || attempts.next().is_none() {
                return Ok((request, answer));
            }
        }
    }

    fn judge_fresh(&self, length: usize, tokens: usize) -> Result<(Request, Sample)> {
        let (request, answer) = self.ask_fresh(length, tokens)?;
        let sample = self.judge.judge(&request.prompt()?, &answer)?;
        Ok((request, sample))
    }

    /// The index of a trial's first wrong answer, with that answer.
    fn first_wrong(&self, trial: &Trial) -> Result<Option<(usize, Sample)>> {
        let answers = self.judge.ask_all(trial)?;
        let has_any_rows = answers.iter().any(Answer::has_rows);
        for (index, (request, answer)) in trial.requests.iter().zip(&answers).enumerate() {
            if answer.has_rows() || !has_any_rows {
                let sample = self.judge.judge(&request.prompt()?, answer)?;
                if sample.is_wrong {
                    return Ok(Some((index, sample)));
                }
            }
        }
        Ok(None)
    }

    /// A fresh request in which to search for a cause.
    fn with_many_rows(&self, length: usize, tokens: usize) -> Result<(Request, Sample)> {
        let (request, answer) = self.ask_fresh(length, tokens)?;
        let sample = self.judge.judge_in_full(&request.prompt()?, &answer, false)?;
        Ok((request, sample))
    }

    /// When nothing has failed, a bug may still hide under the noise of every request.
    fn ordinary(&self) -> Result<Found> {
        let (request, sample) = match self.plan.replay.as_ref().and_then(|trial| trial.requests.last()) {
            Some(saved) => (saved.clone(), self.judge.judge_in_full(&saved.prompt()?, &self.judge.ask(saved)?, false)?),
            None => self.with_many_rows(SHORT_PROMPT.min(self.right_length), TOKENS_FOR_A_CAUSE)?,
        };
        Ok(Found::new(None, Trial::in_turn([request]), sample))
    }

    fn replay(&mut self) -> Result<Tried> {
        let Some(trial) = &self.plan.replay else { return Ok(Tried::Skipped) };
        if let [only] = &trial.requests[..]
            && let Prompt::Chat(_) = only.prompt()?
            && let Some(found) = self.other_tokens(only, &self.judge.ask(only)?)?
        {
            return Ok(Tried::Failed(found));
        }
        Ok(match self.first_wrong(trial)? {
            Some((index, sample)) => {
                let when = format!("Request {} of the saved ones is still answered wrongly.", index + 1);
                failed(TriggerKind::Request, when, trial.clone(), sample)
            }
            None => Tried::Passed("the saved requests".into()),
        })
    }
}
