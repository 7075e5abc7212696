//! Bugs that need a long prompt or a long answer, and the length from which they show.

use anyhow::Result;
use layerbisect_compare::{Trigger, TriggerKind};

use super::{Found, Hunt, SHORT_PROMPT, TOKENS, TOKENS_FOR_A_CAUSE, Tried, failed};
use crate::client::Refusal;
use crate::judge::Sample;
use crate::noise::{level, mean};
use crate::request::{Request, Trial};

/// Pages and chunks are powers of two from this size on. By default the largest that is passed is the usual batch size.
const SMALLEST_PAGE: usize = 16;
const USUAL_BATCH: usize = 2048;

/// By default a prompt passes a window of up to this size too.
const LARGEST_WINDOW: usize = 4096;

/// Past a page of 256 tokens.
const LONG_ANSWER: usize = 272;

/// One row can't decide under heavy noise, so up to this many prompts of one length are tried.
const MOST_REPEATS: usize = 6;

/// The first rows of some fresh prompts of one length.
struct Length {
    tokens: usize,
    levels: Vec<f32>,
}

impl Hunt<'_> {
    /// One token past each usual size, and past the model's window.
    fn lengths_to_try(&self) -> Vec<usize> {
        // Just past the window a row lacks only one key, which may not show.
        let past_window = self.judge.reference.model().window.map(|window| [window + 1, window + window / 2]);
        let usual = past_window.filter(|[first, _]| *first <= LARGEST_WINDOW + 1).map_or(0, |[_, last]| last);
        let longest = self.plan.longest.unwrap_or(usual.max(USUAL_BATCH + 1));
        let longest = longest.min(self.context.saturating_sub(TOKENS + 1));
        let past_pages = (0..24).map(|doublings| (SMALLEST_PAGE << doublings) + 1);
        let mut lengths: Vec<usize> = past_pages.chain(past_window.into_iter().flatten()).chain([longest]).collect();
        lengths.retain(|length| (self.right_length + 1..=longest).contains(length));
        lengths.sort_unstable();
        lengths.dedup();
        lengths
    }

    pub(super) fn lengths(&mut self) -> Result<Tried> {
        let (shortest, lengths) = (self.right_length, self.lengths_to_try());
        for (done, &length) in lengths.iter().enumerate() {
            (self.plan.on_stage)(&format!("a prompt of {length} tokens"), done, lengths.len());
            match self.judge_fresh(length, TOKENS) {
                Ok((request, sample)) if sample.is_wrong => return self.narrow_down(request, sample, shortest),
                Ok(_) => self.right_length = length,
                Err(error) if error.downcast_ref().is_some_and(Refusal::is_of_length) => {
                    self.notices.push(format!("A prompt of {length} tokens is past the server's context."));
                    self.context = self.right_length + TOKENS + 1;
                    break;
                }
                Err(error) => return Err(error.context(format!("at a prompt of {length} tokens"))),
            }
        }
        Ok(Tried::Passed(format!("prompts of up to {} tokens", self.right_length)))
    }

    pub(super) fn long_answer(&mut self) -> Result<Tried> {
        let (request, sample) = self.judge_fresh(SMALLEST_PAGE, LONG_ANSWER.min(self.right_length))?;
        if sample.is_wrong {
            return self.narrow_down(request, sample, SMALLEST_PAGE / 2);
        }
        Ok(Tried::Passed(format!("an answer of {} tokens", sample.answer.rows.len())))
    }

    /// `sample` is wrong, and prompts of `right` tokens are not.
    fn narrow_down(&self, request: Request, sample: Sample, right: usize) -> Result<Tried> {
        let levels: Vec<f32> = sample.errors.iter().map(|&error| level(error)).collect();
        let first_wrong = (0..levels.len()).find(|&row| self.judge.noise.borrow().is_exceeded_by(&levels[row..=row]));
        let worst = levels.iter().copied().fold(f32::MIN, f32::max);

        // Row N is the last of a prompt of N + 1 tokens.
        let mut suspects = Vec::from_iter(first_wrong.map(|row| row + 1));
        suspects.extend([sample.length, sample.errors.len()]);
        suspects.retain(|&length| length > right);
        suspects.sort_unstable();
        suspects.dedup();
        let mut of_prefill = Vec::new();
        for tokens in suspects {
            match self.is_wrong_at(tokens, worst)? {
                (true, wrong) => return self.bisect(right, wrong, request, sample),
                (false, length) => of_prefill = length.levels,
            }
        }

        let (_, again) = self.judge_fresh(sample.length, sample.answer.rows.len())?;
        if !again.is_wrong && first_wrong.is_some() {
            let when = format!("For this prompt of {} tokens, and not for another of that length.", sample.length);
            return Ok(failed(TriggerKind::Request, when, Trial::in_turn([request]), sample));
        }
        let of_steps = Vec::from_iter(levels.iter().skip(sample.length).copied().filter(|level| !level.is_nan()));
        let wrong_steps = if first_wrong.is_some() { vec![worst] } else { of_steps };
        if !self.judge.noise.borrow().is_matched_by(&of_prefill, mean(&wrong_steps)) {
            return self.grows(request, sample);
        }
        let from = first_wrong.filter(|&row| row >= sample.length).map(|row| {
            format!(", from token {} of the answer, which follows {} tokens", row + 2 - sample.length, row + 1)
        });
        let when = format!("Only in decoding{}. A prompt of that length is right.", from.unwrap_or_default());
        let steps = self.judge.judge_in_full(&sample.prompt, &sample.answer, true)?;
        Ok(failed(TriggerKind::Decoding, when, Trial::in_turn([request]), if steps.is_wrong { steps } else { sample }))
    }

    /// `request` and `sample` are the failure that led here.
    fn bisect(&self, mut right: usize, mut wrong: Length, request: Request, sample: Sample) -> Result<Tried> {
        // The lengths that were tried lie one past a likely limit.
        let mut next = wrong.tokens - 1;
        while next > right {
            let stage = format!("bisecting between {right} and {} tokens", wrong.tokens);
            let halvings = |tokens: usize| tokens.ilog2() as usize;
            let all = halvings(wrong.tokens);
            (self.plan.on_stage)(&stage, all - halvings(wrong.tokens - right), all + 1);
            match self.is_wrong_at(next, mean(&wrong.levels))? {
                (true, length) => wrong = length,
                (false, _) => right = next,
            }
            next = right.midpoint(wrong.tokens);
        }
        // The answers that ended the bisection were chosen for their errors, so new ones must bear it out.
        let [mut below, mut above] = [right, wrong.tokens].map(Length::new);
        while above.levels.len() < MOST_REPEATS {
            self.add_prompt(&mut below)?;
            self.add_prompt(&mut above)?;
            if self.judge.noise.borrow().steps_up(&below.levels, &above.levels) {
                let shortest = self.with_many_rows(wrong.tokens, TOKENS_FOR_A_CAUSE)?;
                return Ok(either(Trigger::at_length(wrong.tokens), shortest, (request, sample)));
            }
        }
        self.grows(request, sample)
    }

    /// A long answer to a short prompt has the most rows to search, where a server gives none of the prompt.
    fn grows(&self, request: Request, sample: Sample) -> Result<Tried> {
        let rows = sample.errors.len();
        let when = format!("The error grows with the length, and is past rounding by {rows} tokens.");
        let tokens = rows.saturating_sub(SHORT_PROMPT).clamp(TOKENS_FOR_A_CAUSE, 2 * LONG_ANSWER);
        let with_more_rows = self.with_many_rows(rows.saturating_sub(tokens).max(SHORT_PROMPT), tokens)?;
        Ok(either(Trigger::new(TriggerKind::Growth, when), with_more_rows, (request, sample)))
    }

    /// Asks until the first token's row is plainly healthy or plainly not. `wrong` is the level of a wrong row.
    fn is_wrong_at(&self, tokens: usize, wrong: f32) -> Result<(bool, Length)> {
        let mut length = Length::new(tokens);
        for _ in 0..MOST_REPEATS {
            self.add_prompt(&mut length)?;
            let noise = self.judge.noise.borrow();
            if noise.is_exceeded_by(&length.levels) {
                return Ok((true, length));
            }
            if noise.is_matched_by(&length.levels, wrong) && length.levels.len() > 1 {
                break;
            }
        }
        Ok((false, length))
    }

    /// A row that can't be read counts as an ordinary one.
    fn add_prompt(&self, length: &mut Length) -> Result<()> {
        let (request, answer) = self.ask_fresh(length.tokens, 1)?;
        let level = self.judge.measure(&request.prompt()?, &answer)?.first_level();
        length.levels.push(level.unwrap_or(self.judge.noise.borrow().centre()));
        Ok(())
    }
}

/// The saved request must fail by itself, so the `better` one stands in for the `first` only if it does.
fn either(trigger: Trigger, better: (Request, Sample), first: (Request, Sample)) -> Tried {
    let (request, sample) = if better.1.is_wrong { better } else { first };
    Tried::Failed(Found::new(Some(trigger), Trial::in_turn([request]), sample))
}

impl Length {
    fn new(tokens: usize) -> Self {
        Self { tokens, levels: Vec::new() }
    }
}
