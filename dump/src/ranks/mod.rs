//! Joins what the ranks of one run have written.
//!
//! Ranks may hold copies of a tap, shards of its rows or its columns, or partial sums. Few engines say which, so each
//! tap gets the reading that comes closest to the reference.

pub(crate) mod folders;
mod reading;

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::import::names::Slot;
use crate::scan::{Contents, Copies};
use crate::{Part, Site, Tap, Tensor};
use reading::{Joiner, Reading, Whole};

/// An earlier layer's reading stands unless another has this much less error. After a gross bug, all are far off.
const CLEARLY_CLOSER: f64 = 2.0;

/// Ranks that have added up their partial sums differ this many times less afterwards.
const REDUCED: f64 = 4.0;

/// What one rank has of one tap.
#[derive(Debug, Clone)]
pub(crate) struct Share {
    pub rank: usize,
    pub tensor: Tensor,
    /// The rows of each call. Empty if they are not known.
    pub calls: Vec<usize>,
    /// The part of `tensor` that is no partial sum, where the engine keeps the residual stream apart.
    pub residual: Option<Tensor>,
}

/// Each tap's shares, by rising rank.
pub(crate) type Shares = BTreeMap<Tap, Vec<Share>>;

/// Puts each tap into `contents`. Of copies that differ, that is the worst, so that its error is the one explained.
pub(crate) fn join(shares: &Shares, reference: Option<&Contents>, contents: &mut Contents) -> Result<()> {
    let joiners: BTreeMap<Tap, Joiner> = shares.keys().map(|&tap| (tap, Joiner::new(tap, shares, reference))).collect();
    let mut readings = choose_readings(&joiners)?;
    let unreduced = first_unreduced(&joiners, &readings);
    if let Some(reading) = unreduced.and_then(|tap| readings.get_mut(&tap)) {
        reading.summed = 1;
    }
    let mut followed = Vec::new();
    for (&tap, joiner) in &joiners {
        let wholes = readings.get(&tap).and_then(|&reading| joiner.wholes(reading)).map(|all| joiner.ranked(all));
        // Under expert parallelism, a rank may number only its own experts.
        let is_comparable = |wholes: &Vec<(f64, Whole)>| {
            wholes.iter().all(|(_, whole)| whole.equals(&wholes[0].1))
                || !matches!(tap.site, Site::Layer(_, Part::Experts))
        };
        let Some(wholes) = wholes.filter(is_comparable) else {
            let origin = shares[&tap][0].tensor.origin();
            contents.ignored.push(format!("{origin} (the ranks differ, and nothing shows how their parts fit)"));
            continue;
        };
        let (worst_error, worst) = wholes.last().expect("a tap has a share");
        let stays = |(error, whole): &&(f64, Whole)| whole.ranks == followed && CLEARLY_CLOSER * error >= *worst_error;
        let chosen = wholes.iter().find(stays).map_or(worst, |(_, whole)| whole);
        contents.insert(Slot::Tap(tap), joiner.tensor(chosen))?;
        if wholes.iter().any(|(_, whole)| !whole.equals(chosen)) {
            followed = chosen.ranks.clone();
            let versions = wholes.iter().map(|(_, whole)| (whole.ranks.clone(), joiner.tensor(whole))).collect();
            contents.copies.insert(tap, Copies { versions, is_unreduced: unreduced == Some(tap) });
        }
    }
    contents.notices.extend(notices(&readings));
    Ok(())
}

/// Leaves out the taps that nothing gives a reading for.
fn choose_readings(joiners: &BTreeMap<Tap, Joiner>) -> Result<BTreeMap<Tap, Reading>> {
    let mut readings: BTreeMap<Tap, Reading> = BTreeMap::new();
    for (&tap, joiner) in joiners {
        let possible = joiner.readings().map_err(|problem| Error::new(joiner.origin(), problem))?;
        // A decode step has too few rows to tell, and its padding would look like a rank that disagrees.
        let in_prompt = readings.get(&tap.site.into()).filter(|&&reading| joiner.wholes(reading).is_some());
        let same_kind = readings.iter().rfind(|(earlier, _)| kind(**earlier) == kind(tap)).map(|(_, reading)| reading);
        let reading = match &possible[..] {
            [only] if joiner.has_equal_shares() => Some(*only),
            _ if in_prompt.is_some() => in_prompt.copied(),
            _ if !joiner.has_reference() => same_kind.copied().filter(|reading| possible.contains(reading)),
            _ => {
                let favour = |reading| if same_kind == Some(&reading) { CLEARLY_CLOSER } else { 1.0 };
                let scored = possible.iter().filter_map(|&each| Some((joiner.error(each)? / favour(each), each)));
                scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, reading)| reading)
            }
        };
        readings.extend(reading.map(|reading| (tap, reading)));
    }
    Ok(readings)
}

/// A layer may leave its all-reduce to the next norm. If the ranks still differ after that, it was forgotten.
fn first_unreduced(joiners: &BTreeMap<Tap, Joiner>, readings: &BTreeMap<Tap, Reading>) -> Option<Tap> {
    let is_stream = |tap: &Tap| !tap.decode && matches!(tap.site, Site::Layer(_, Part::Out) | Site::FinalNorm);
    let mut stream = readings.iter().filter(|(tap, _)| is_stream(tap)).skip_while(|(_, reading)| reading.summed == 1);
    let ((&tap, &reading), (next, &next_reading)) = (stream.next()?, stream.next()?);
    let before = joiners[&tap].disagreement(Reading { summed: 1, ..reading })?;
    (REDUCED * joiners[next].disagreement(next_reading)? > before).then_some(tap)
}

/// The tap's name without its layer.
fn kind(tap: Tap) -> String {
    let name = tap.site.to_string();
    tap.site.index().map_or(name.clone(), |index| name.replacen(&index.to_string(), "N", 1))
}

fn notices(readings: &BTreeMap<Tap, Reading>) -> Option<String> {
    let listed = |how: &str, holds: fn(&Reading) -> bool| {
        let mut kinds: Vec<String> =
            readings.iter().filter(|(_, each)| holds(each)).map(|(&tap, _)| kind(tap)).collect();
        kinds.sort();
        kinds.dedup();
        (!kinds.is_empty()).then(|| format!("{how} of {}", kinds.join(", ")))
    };
    let ways = [
        listed("shards of the rows", |reading| reading.row_shards > 1),
        listed("shards of the columns", |reading| reading.column_shards > 1),
        listed("partial sums", |reading| reading.summed > 1),
    ];
    let ways: Vec<String> = ways.into_iter().flatten().collect();
    (!ways.is_empty()).then(|| format!("The ranks' parts were joined as {}", ways.join("; as ")))
}
