//! Bugs of chat requests: in the template, the tokenizer and the pictures.

use anyhow::{Context, Result};
use layerbisect_compare::{Trigger, TriggerKind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Found, Hunt, TOKENS, Tried, failed};
use crate::answer::Answer;
use crate::reference::Prompt;
use crate::request::{Cache, Request, Trial};

const AS_ONE_STRING: &str = "The server gives the chat template a message with a picture as one string, and transformers \
                             as a list of parts. The template spaces the two otherwise, so the reference took the string too.";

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
        if let Some(chat) = &own {
            let advice = "`reference` with the same flags says why, and --raw skips the template";
            self.judge
                .reference
                .ids(chat, None)?
                .with_context(|| format!("the model can't take your request; {advice}"))?;
        }
        for chat in own.into_iter().chain(usual) {
            // Some templates have no system role.
            if self.judge.reference.ids(&chat, None)?.is_none() {
                continue;
            }
            let request = self.request(&Prompt::Chat(chat), TOKENS, Self::no_cache());
            let answer = self.judge.ask(&request)?;
            if let Some(found) = self.other_tokens(&request, &answer)? {
                return Ok(Some(found));
            }
            self.chats.push((request, answer));
        }
        Ok(None)
    }

    /// The failure, if the request is a chat and the server has made other tokens of it than the reference does.
    pub(super) fn other_tokens(&self, request: &Request, answer: &Answer) -> Result<Option<Found>> {
        let prompt @ Prompt::Chat(chat) = &request.prompt()? else { return Ok(None) };
        let Some(ids) = self.judge.reference.ids(chat, answer.prompt_tokens)? else { return Ok(None) };
        let own = answer.prompt_ids.clone().or_else(|| self.ask_for_ids(request, answer.prompt_tokens?));
        let (expected, counted) = (ids.len(), own.as_ref().map(Vec::len).or(answer.prompt_tokens));
        let Some(counted) =
            counted.filter(|&counted| counted != expected || own.as_ref().is_some_and(|own| *own != ids))
        else {
            return Ok(None);
        };
        let when =
            format!("In a chat: the server makes other tokens of it, {counted} where the reference makes {expected}.");
        Ok(Some(Found {
            trigger: Some(Trigger::new(TriggerKind::Template, when)),
            trial: Trial::in_turn([request.clone()]),
            dumps: self.judge.dump_ids(prompt, own.as_deref().unwrap_or(&ids))?,
            token_counts: own.is_none().then_some([expected, counted]),
        }))
    }

    /// llama-server renders a chat and tokenises a text at two paths of its own, and vLLM does both at the second.
    /// They are believed only if they give as many tokens as the answer has `counted`.
    fn ask_for_ids(&self, request: &Request, counted: usize) -> Option<Vec<i64>> {
        let ask = |path: &str, body: &Value| self.judge.client.post(path, body).unwrap_or_default();
        let asked = match ask("/apply-template", &request.0)["prompt"].as_str() {
            Some(text) => json!({"model": self.served_name, "content": text, "add_special": true}),
            None => request.0.clone(),
        };
        Vec::deserialize(&ask("/tokenize", &asked)["tokens"]).ok().filter(|ids| ids.len() == counted)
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
        for (index, request) in requests.iter().enumerate() {
            (self.plan.on_stage)(["a picture", "the same text with another picture"][index], index, 2);
            let answer =
                self.judge.ask(request).map_err(|error| error.context("with a picture, which --none leaves out"))?;
            if let Some(found) = self.other_tokens(request, &answer)? {
                return Ok(Tried::Failed(found));
            }
            let ids = |counted| self.judge.reference.ids(&chats[index], counted);
            if index == 0 && ids(answer.prompt_tokens)? != ids(None)? {
                self.notices.push(AS_ONE_STRING.into());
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
