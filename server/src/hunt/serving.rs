//! Bugs that need another request: one before it that fills a cache, or one beside it in a batch.

use anyhow::Result;
use layerbisect_compare::TriggerKind;

use super::{Hunt, TOKENS, Tried, failed};
use crate::request::{Cache, Trial};

/// Past a page of 256 tokens, and no multiple of any page size.
const CACHED_PROMPT: usize = 301;

/// Unequal, so that a batch needs padding or offsets.
const BATCH: [usize; 4] = [23, 90, 41, 140];

/// Long enough for the requests to overlap.
const BATCH_TOKENS: usize = 2 * TOKENS;

/// A race may need more than one try.
const ROUNDS: usize = 2;

impl Hunt<'_> {
    pub(super) fn cache_hits(&mut self) -> Result<Tried> {
        let length = CACHED_PROMPT.min(self.right_length);
        let shared = length - length / 3;
        let [first, second, other] = [(); 3].map(|()| self.number());
        let pairs = [
            ([(first, length), (other, 0)], "the same request is right the first time, and wrong the second".into()),
            (
                [(second, shared), (other, length - shared)],
                format!("a request is wrong after another that starts with the same {shared} tokens"),
            ),
        ];
        for (pieces, what) in pairs {
            let (what, cache): (String, _) = (what, Cache::Shared(fastrand::u64(..)));
            let prompts = [self.prose(&[(pieces[0].0, length)])?, self.prose(&pieces)?];
            let trial = Trial::in_turn(prompts.iter().map(|prompt| self.request(prompt, TOKENS, cache)));
            match self.first_wrong(&trial)? {
                Some((0, sample)) => {
                    let when = format!("For this prompt of {length} tokens, which the server was asked to cache.");
                    return Ok(failed(TriggerKind::Request, when, trial, sample));
                }
                Some((_, sample)) => {
                    return Ok(failed(TriggerKind::CacheHit, format!("Only on a cache hit: {what}."), trial, sample));
                }
                None => {}
            }
        }
        Ok(Tried::Passed("the same request twice, a shared prefix".into()))
    }

    pub(super) fn concurrency(&mut self) -> Result<Tried> {
        for _ in 0..ROUNDS {
            let mut trial = self.batch(&BATCH)?;
            let Some((index, mut sample)) = self.first_wrong(&trial)? else { continue };
            let alone = Trial::in_turn([self.request(&sample.prompt, BATCH_TOKENS, Self::no_cache())]);
            if let Some((_, sample)) = self.first_wrong(&alone)? {
                return Ok(failed(TriggerKind::Request, "For this prompt, even when it is sent alone.", alone, sample));
            }
            for count in 2..BATCH.len() {
                let fewer = self.batch(&Vec::from_iter(BATCH.into_iter().cycle().skip(index).take(count)))?;
                if let Some((_, wrong)) = self.first_wrong(&fewer)? {
                    (trial, sample) = (fewer, wrong);
                    break;
                }
            }
            let count = trial.requests.len();
            let when = format!("Only beside another request: {count} at once go wrong, and one alone is right.");
            return Ok(failed(TriggerKind::Concurrency, when, trial, sample));
        }
        Ok(Tried::Passed(format!("{} requests at once", BATCH.len())))
    }

    fn batch(&self, lengths: &[usize]) -> Result<Trial> {
        let request = |&length: &usize| {
            let length = length.min(self.right_length.saturating_sub(TOKENS)).max(1);
            Ok(self.request(&self.prose(&[(self.number(), length)])?, BATCH_TOKENS, Self::no_cache()))
        };
        Ok(Trial { at_once: true, requests: lengths.iter().map(request).collect::<Result<_>>()? })
    }
}
