//! Bugs of chat requests: in the template, the tokenizer and the pictures.

use anyhow::Result;
use layerbisect_compare::{Trigger, TriggerKind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Found, Hunt, TOKENS, Tried, failed};
use crate::answer::Answer;
use crate::reference::Prompt;
use crate::request::{Cache, Request, Trial};

/// One turn, and a conversation with each role. Digits, spaces and accents are where tokenizers differ.
fn usual_chats() -> [Value; 2] {
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let question = turn("user", "The caf\u{e9} opened in 1958.  How old was it in 2024?\nAnswer briefly.");
    let earlier = [turn("system", "You are terse."), turn("user", "Name a colour."), turn("assistant", "Green.")];
    [json!({"messages": [question]}), json!({"messages": [earlier[0], earlier[1], earlier[2], question]})]
}

impl Hunt<'_> {
    pub(super) fn templates(&mut self) -> Result<Tried> {
        if self.dialect.takes_ids
            && let Some(found) = self.wrong_template()?
        {
            return Ok(Tried::Failed(found));
        }
        let is_counted = self.chats.iter().any(|(_, answer)| answer.prompt_tokens.is_some());
        if !is_counted {
            self.notices.push("No chat's tokens were counted, so the template is checked only by its effect.".into());
        }
        Ok(if is_counted { Tried::Passed("the chat template".into()) } else { Tried::Skipped })
    }

    /// Sends the chats that have no pictures, and keeps their answers.
    pub(super) fn wrong_template(&mut self) -> Result<Option<Found>> {
        let own = match &self.plan.own {
            Some(Prompt::Chat(chat)) => Some(chat.clone()),
            _ => None,
        };
        let usual = usual_chats().into_iter().filter(|_| self.judge.reference.model().has_template);
        for chat in own.into_iter().chain(usual) {
            let Some(ids) = self.judge.reference.ids(&chat)? else { continue };
            let request = self.request(&Prompt::Chat(chat), TOKENS, Self::no_cache());
            let answer = self.judge.ask(&request)?;
            let own_ids = self.prompt_ids(&request, &answer)?;
            if let Some(found) = self.other_tokens(&request, &answer, &ids, own_ids)? {
                return Ok(Some(found));
            }
            self.chats.push((request, answer));
        }
        Ok(None)
    }

    /// `ids` are the reference's, and `own` the server's.
    fn other_tokens(
        &self,
        request: &Request,
        answer: &Answer,
        ids: &[i64],
        own: Option<Vec<i64>>,
    ) -> Result<Option<Found>> {
        let counted = own.as_ref().map(Vec::len).or(answer.prompt_tokens).unwrap_or(ids.len());
        if counted == ids.len() && own.as_ref().is_none_or(|own| own == ids) {
            return Ok(None);
        }
        let when = format!(
            "In a chat: the server makes other tokens of it, {counted} where the reference makes {}.",
            ids.len()
        );
        Ok(Some(Found {
            trigger: Some(Trigger::new(TriggerKind::Template, when)),
            trial: Trial::in_turn([request.clone()]),
            dumps: self.judge.dump_ids(&request.prompt()?, own.as_deref().unwrap_or(ids))?,
            token_counts: own.is_none().then_some([ids.len(), counted]),
        }))
    }

    /// What the server made of a chat with no picture. vLLM says so in its answer, and llama-server when it is asked.
    fn prompt_ids(&self, request: &Request, answer: &Answer) -> Result<Option<Vec<i64>>> {
        if answer.prompt_ids.is_some() {
            return Ok(answer.prompt_ids.clone());
        }
        let client = self.judge.client;
        let rendered = client.ask_if_able("/apply-template", Some(&request.0))?.unwrap_or_default();
        let asked = match rendered["prompt"].as_str() {
            Some(text) => json!({"model": self.served_name, "content": text, "add_special": true}),
            None => request.0.clone(),
        };
        let tokenised = client.ask_if_able("/tokenize", Some(&asked))?.unwrap_or_default();
        let ids = Vec::<i64>::deserialize(&tokenised["tokens"]).ok();
        Ok(ids.filter(|ids| Some(ids.len()) == answer.prompt_tokens))
    }

    pub(super) fn chats(&mut self) -> Result<Tried> {
        if let Some(prompt @ Prompt::Ids(_)) = &self.plan.own {
            let trial = Trial::in_turn([self.request(prompt, TOKENS, Self::no_cache())]);
            if let Some((_, sample)) = self.first_wrong(&trial)? {
                return Ok(failed(TriggerKind::Request, "For your own prompt.", trial, sample));
            }
        }
        let mut count = 0;
        for (request, answer) in self.chats.iter().filter(|(_, answer)| answer.has_rows()) {
            let sample = self.judge.judge(&request.prompt()?, answer)?;
            if sample.is_wrong {
                let when = format!("In this chat of {} tokens, though other prompts are right.", sample.length);
                return Ok(failed(TriggerKind::Chat, when, Trial::in_turn([request.clone()]), sample));
            }
            count += 1;
        }
        Ok(if count > 0 { Tried::Passed("chats".into()) } else { Tried::Skipped })
    }

    pub(super) fn pictures(&mut self) -> Result<Tried> {
        let Some(chats) = &self.plan.pictures else { return Ok(Tried::Skipped) };
        let (prompts, cache) = (chats.clone().map(Prompt::Chat), Cache::Shared(fastrand::u64(..)));
        let requests = prompts.each_ref().map(|prompt| self.request(prompt, TOKENS, cache));
        let ids = self.judge.reference.ids(&chats[0])?;
        for (index, request) in requests.iter().enumerate() {
            (self.plan.on_stage)(["a picture", "the same text with another picture"][index], index, 2);
            let answer =
                self.judge.ask(request).map_err(|error| error.context("with a picture, which --none leaves out"))?;
            if let Some(ids) = &ids
                && let Some(found) = self.other_tokens(request, &answer, ids, answer.prompt_ids.clone())?
            {
                return Ok(Tried::Failed(found));
            }
            let sample = self.judge.judge(&prompts[index], &answer)?;
            if !sample.is_wrong {
                continue;
            }
            // The first may be wrong too, if the server has kept a picture from an earlier test.
            if !self.judge.judge(&prompts[1 - index], &answer)?.is_wrong {
                let when = "Only after another picture: the server keeps the last picture, and its answer is right for that one.";
                let trial = Trial::in_turn([requests[1 - index].clone(), request.clone()]);
                return Ok(failed(TriggerKind::EarlierPicture, when, trial, sample));
            }
            let when =
                ["Only with a picture: text alone is right.", "With the second of two pictures, and not the first."];
            return Ok(failed(TriggerKind::Picture, when[index], Trial::in_turn(requests[..=index].to_vec()), sample));
        }
        let text = Prompt::Chat(usual_chats()[0].clone());
        let after = Trial::in_turn([self.request(&text, TOKENS, cache)]);
        if let Some((_, sample)) = self.first_wrong(&after)? {
            let trial = Trial::in_turn([requests[1].clone(), after.requests[0].clone()]);
            let when = "Only after a picture: a chat with none is wrong then, and was right before.";
            return Ok(failed(TriggerKind::EarlierPicture, when, trial, sample));
        }
        Ok(Tried::Passed("a picture, the same text with another picture".into()))
    }
}
