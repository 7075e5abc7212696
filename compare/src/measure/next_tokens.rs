//! Both sides' next tokens, with what each choice costs in the reference's logits.

use anyhow::{Result, ensure};
use layerbisect_dump::{ArgmaxFloor, Site, TOP_K, Tap, TopK};
use rayon::prelude::*;

use crate::align::Aligned;
use crate::metrics::{Rows, View, spread};
use crate::{Choice, Parting};

/// The reference's best tokens at one row, best first, with their logits.
pub(crate) type Candidates = Vec<(i64, f64)>;

#[derive(Debug, Clone, Default)]
pub(crate) struct NextTokens {
    pub rows: Vec<Choice>,
    /// One for each of `rows`, or none at all where the reference kept no logits.
    pub candidates: Vec<Candidates>,
}

impl NextTokens {
    /// The rows below `end` that both sides have, if any.
    pub fn of(reference: &Aligned, ours: &Aligned, tap: Tap, end: usize) -> Result<Option<Self>> {
        let (Some(expected), Some(found)) = (reference.ids(tap), ours.ids(tap)) else { return Ok(None) };
        let logits = Logits::of(reference, tap.decode);
        let rows =
            expected.present.start.max(found.present.start)..expected.present.end.min(found.present.end).min(end);
        let candidates: Vec<_> =
            rows.clone().into_par_iter().map(|row| logits.candidates(row)).collect::<Option<_>>().unwrap_or_default();
        ensure!(
            candidates.iter().flatten().all(|(_, logit)| logit.is_finite()),
            "{}: the reference has NaN or Inf among its best logits; make it again, in f32",
            reference.dump.path().display()
        );
        let choice = |row: usize| {
            let [reference, ours] = [&expected, &found].map(|side| side.values[row - side.present.start]);
            logits.choice(row, reference, ours, candidates.get(row - rows.start))
        };
        let rows: Vec<_> = rows.clone().map(choice).collect();
        Ok((!rows.is_empty()).then_some(Self { rows, candidates }))
    }

    pub fn without(&self, is_left_out: impl Fn(usize) -> bool) -> Self {
        let kept = self.rows.iter().zip(&self.candidates).filter(|(choice, _)| !is_left_out(choice.row));
        let (rows, candidates) = kept.map(|(choice, candidates)| (*choice, candidates.clone())).unzip();
        Self { rows, candidates }
    }

    pub fn flips(&self) -> impl Iterator<Item = &Choice> {
        self.rows.iter().filter(|choice| !choice.agrees())
    }

    pub fn as_floor(&self) -> ArgmaxFloor {
        let rows = self.rows.len() as f64;
        let regrets = || self.flips().filter_map(|choice| choice.regret);
        ArgmaxFloor {
            agreement: 1.0 - self.flips().count() as f64 / rows,
            max_regret: regrets().fold(0.0, f64::max),
            mean_regret: regrets().sum::<f64>() / rows,
        }
    }
}

/// What a dump kept of its logits: each row's best few, the whole tap, or both.
pub(super) struct Logits<'a> {
    top: Option<Rows<TopK>>,
    whole: Option<&'a View>,
}

impl<'a> Logits<'a> {
    pub fn of(dump: &'a Aligned, decode: bool) -> Self {
        Self { top: dump.top_k(decode), whole: dump.views.get(&Site::Logits.tap(decode)) }
    }

    /// The end of the rows that the top-k files hold.
    pub fn listed_rows(&self) -> Option<usize> {
        self.top.as_ref().map(|top| top.present.end)
    }

    /// A row of the top-k files.
    pub fn listed(&self, row: usize) -> Option<Candidates> {
        let top = self.top.as_ref().filter(|top| top.present.contains(&row))?;
        let (TopK { ids, logits }, row) = (&top.values, row - top.present.start);
        Some(ids.row(row).iter().zip(logits.row(row)).map(|(&id, &logit)| (id, logit.into())).collect())
    }

    /// The logits of these tokens, if the whole row is there. A token that the vocabulary lacks is left out.
    pub fn looked_up(&self, row: usize, tokens: &Candidates) -> Option<Candidates> {
        let whole = self.whole.filter(|view| view.rows.contains(&row))?;
        let logit = |&(id, _): &(i64, f64)| Some((id, whole.value(row, usize::try_from(id).ok()?)?.into()));
        Some(tokens.iter().filter_map(logit).collect())
    }

    fn whole_row(&self, row: usize) -> Option<Vec<f32>> {
        const LARGEST_VOCABULARY: usize = 1 << 22;
        self.whole.filter(|view| view.rows.contains(&row) && view.width <= LARGEST_VOCABULARY).map(|view| view.row(row))
    }

    fn candidates(&self, row: usize) -> Option<Candidates> {
        if let Some(listed) = self.listed(row) {
            return Some(listed);
        }
        let mut all: Candidates = (0..).zip(self.whole_row(row)?.into_iter().map(f64::from)).collect();
        let best_first = |a: &(i64, f64), b: &(i64, f64)| b.1.total_cmp(&a.1);
        if all.len() > TOP_K {
            all.select_nth_unstable_by(TOP_K, best_first);
        }
        let mut best = all[..all.len().min(TOP_K)].to_vec();
        best.sort_by(best_first);
        Some(best).filter(|best| best.len() > 1)
    }

    fn choice(&self, row: usize, reference: i64, ours: i64, candidates: Option<&Candidates>) -> Choice {
        let regret = candidates.map(|candidates| {
            let listed = candidates.iter().find(|(id, _)| *id == ours).map(|(_, logit)| *logit);
            let looked_up = || Some(f64::from(*self.whole_row(row)?.get(usize::try_from(ours).ok()?)?));
            let logit = listed.or_else(looked_up).unwrap_or(candidates[candidates.len() - 1].1);
            if ours == reference { 0.0 } else { candidates[0].1 - logit }
        });
        Choice { row, reference, ours, margin: candidates.map(|best| best[0].1 - best[1].1), regret }
    }
}

/// The tokens that a dump fed in its decode steps: `decode.ids`, or else its own greedy choices.
fn fed(dump: &Aligned) -> Option<Vec<i64>> {
    dump.ids(Site::Ids.tap(true)).map(|ids| ids.values).or_else(|| greedy(dump))
}

/// The token that a dump's own argmax gives each decode step.
pub(crate) fn greedy(dump: &Aligned) -> Option<Vec<i64>> {
    let first = *dump.ids(Site::Argmax.into())?.values.last()?;
    let later = dump.ids(Site::Argmax.tap(true)).filter(|ids| ids.present.start == 0);
    Some(std::iter::once(first).chain(later.into_iter().flat_map(|ids| ids.values)).collect())
}

pub(crate) fn first_parting(reference: &Aligned, ours: &Aligned) -> Option<Parting> {
    let decodes = |side: &Aligned| side.dump.taps().any(|tap| tap.decode);
    if !decodes(reference) || !decodes(ours) || reference.rows != ours.rows {
        return None;
    }
    let (expected, found) = (fed(reference)?, fed(ours)?);
    let step = expected.iter().zip(&found).position(|(expected, found)| expected != found)?;
    // The token that a step feeds was chosen one row earlier.
    let (decode, row) = if step == 0 { (false, reference.rows.checked_sub(1)?) } else { (true, step - 1) };
    let logits = Logits::of(reference, decode);
    let Choice { reference, ours, margin, regret, .. } =
        logits.choice(row, expected[step], found[step], logits.candidates(row).as_ref());
    Some(Parting { step, reference, ours, margin, regret })
}

/// The reference's candidates at every prompt row, for judging decode steps by the prompt's flips.
pub(crate) fn prompt_candidates(reference: &Aligned) -> Vec<Candidates> {
    let logits = Logits::of(reference, false);
    (0..reference.rows).into_par_iter().filter_map(|row| logits.candidates(row)).collect()
}

/// The standard deviation of a row's logits, which turns an error in logits into a relative one. The best logit is
/// about four times that.
pub(crate) fn logit_spread(rows: &[Candidates]) -> f64 {
    0.25 * spread(rows.iter().map(|best| best[0].1.abs().max(best[0].1 - best[best.len() - 1].1) as f32)).median
}
