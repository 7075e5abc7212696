//! Finds out what a server takes, and how it rounds.

use std::cell::RefCell;

use anyhow::{Result, anyhow, bail};
use layerbisect_compare::TriggerKind;
use serde::Deserialize;
use serde_json::Value;

use super::{Hunt, Plan, SHORT_PROMPT, TOKENS_FOR_A_CAUSE, Tried, failed};
use crate::answer::Answer;
use crate::client::{Client, Refusal};
use crate::judge::{Judge, Sample, no_logprobs};
use crate::noise::Noise;
use crate::reference::{Prompt, Reference};
use crate::request::{Dialect, Request, Trial};

/// These stay within 16 tokens, where mistakes in positions are faint and no chunk or page has ended yet.
const SHORTEST_PROMPT: usize = 4;
const FEWEST_TOKENS: usize = 12;
const SHORT_PROMPTS: usize = 3;

/// The logarithm of a factor of 8, which no two healthy rows are apart by in two requests running.
const FAR_BETTER: f32 = 2.1;

impl<'a> Hunt<'a> {
    pub(super) fn connect(client: &'a Client, reference: &'a dyn Reference, plan: &'a Plan, seed: u64) -> Result<Self> {
        let listing = client.models()?;
        let models = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
        let served_name = served_name(client, plan, models)?;
        let listed = models.iter().find(|model| model["id"] == *served_name).unwrap_or(&Value::Null);
        let stated = [&listed["max_model_len"], &listed["meta"]["n_ctx"]].map(|limit| usize::deserialize(limit).ok());
        let limits = stated.into_iter().chain([reference.model().context]).flatten();
        let mut hunt = Self {
            plan,
            judge: Judge::new(client, reference, plan.folder),
            dialect: Dialect::ALL[0],
            served_name,
            context: limits.filter(|&limit| limit > 0).min().unwrap_or(usize::MAX),
            looks_like: None,
            right_length: SHORTEST_PROMPT,
            chats: Vec::new(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            notices: Vec::new(),
        };
        hunt.settle_dialect()?;
        Ok(hunt)
    }

    fn settle_dialect(&mut self) -> Result<()> {
        let (mut refusal, mut has_answered) = (None, false);
        let has_template = self.judge.reference.model().has_template;
        for dialect in Dialect::ALL.into_iter().filter(|dialect| dialect.takes_ids || has_template) {
            self.dialect = dialect;
            let prompt = self.prose(&[(self.number(), SHORTEST_PROMPT)])?;
            match self.judge.try_ask(&self.request(&prompt, FEWEST_TOKENS, Self::no_cache())) {
                // A server that puts a start token before any ids runs other ones than it was given.
                Ok(Some(answer)) => match (&prompt, answer.prompt_tokens) {
                    (Prompt::Ids(ids), Some(counted)) if counted > ids.len() && has_template => {}
                    _ => return Ok(()),
                },
                Ok(None) => has_answered = true,
                Err(error) if error.downcast_ref().is_some_and(Refusal::is_of_form) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        Err(refusal.filter(|_| !has_answered).unwrap_or_else(|| anyhow!(no_logprobs(self.judge.client))))
    }

    pub(super) fn short_prompts(&mut self) -> Result<Tried> {
        // Where every prompt is a chat, a wrong template would look like a wrong model.
        if !self.dialect.takes_ids
            && let Some(found) = self.wrong_template()?
        {
            return Ok(Tried::Failed(found));
        }
        let (request, answer) = self.ask_fresh(SHORTEST_PROMPT, FEWEST_TOKENS)?;
        self.looks_like = self.judge.calibrate(&request.prompt()?, &answer, self.plan.precision)?;
        if self.looks_like.is_none() {
            return self.wrong_from_the_start(request, &answer);
        }
        for _ in 1..SHORT_PROMPTS {
            let (request, sample) = self.judge_fresh(SHORTEST_PROMPT, FEWEST_TOKENS)?;
            if sample.is_wrong {
                return self.wrong_from_the_start(request, &sample.answer);
            }
            self.right_length = sample.length;
        }
        Ok(Tried::Passed("short prompts".into()))
    }

    /// If the first token's row is far better than the later ones, only the decode steps are wrong.
    fn wrong_from_the_start(&self, request: Request, answer: &Answer) -> Result<Tried> {
        let (_, longer) = self.with_many_rows(SHORT_PROMPT, TOKENS_FOR_A_CAUSE)?;
        let own = self.judge.judge_in_full(&request.prompt()?, answer, false)?;
        let spares_first_token = |sample: &Sample| {
            let later = Noise::of(sample.errors.get(sample.length..).unwrap_or_default());
            sample.first_level().is_some_and(|first| later.centre() - first > FAR_BETTER)
        };
        let trial = Trial::in_turn([request]);
        if spares_first_token(&own) && spares_first_token(&longer) {
            let sample = self.judge.judge_in_full(&longer.prompt, &longer.answer, true)?;
            return Ok(failed(
                TriggerKind::Decoding,
                "Only in decoding: a prompt's first token is right.",
                trial,
                sample,
            ));
        }
        let when = "Even for the shortest prompt, with nothing cached and no other request running.";
        Ok(failed(TriggerKind::Always, when, trial, if longer.is_wrong { longer } else { own }))
    }
}

/// The one model that the server lists, or else the one that is named like ours.
fn served_name(client: &Client, plan: &Plan, models: &[Value]) -> Result<String> {
    let names: Vec<&str> = models.iter().filter_map(|model| model["id"].as_str()).collect();
    match (&plan.served_name, &names[..]) {
        (Some(name), _) => Ok(name.clone()),
        (None, [only]) => Ok((*only).into()),
        (None, names) if names.is_empty() || names.contains(&&*plan.model_name) => Ok(plan.model_name.clone()),
        (None, names) => {
            bail!("{} serves {}; choose one with --served-name", client.url(), client.quoted(&names.join(", ")))
        }
    }
}
