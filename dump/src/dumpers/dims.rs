//! SGLang's `dims`, which say how a tensor is split: `t[cp:zigzag] h[tp]` is in shards, and `t h[tp:partial]` is a sum.

use std::collections::BTreeMap;

use ndarray::{ArrayD, ArrayViewD, Axis, concatenate};

use super::modules::Value;
use crate::Tensor;
use crate::error::{Error, Result};
use crate::ranks::Share;

/// One axis of the tensor, split over one group of ranks.
struct Split<'a> {
    axis: usize,
    group: &'a str,
    is_partial: bool,
    is_zigzag: bool,
}

/// Joins what the values declare. Any that are left are copies.
pub(super) fn join(mut values: Vec<Value>) -> Result<Vec<Share>> {
    let dims = values[0].meta.get("meta.dims").cloned().unwrap_or_default();
    let mut splits = parse(&dims);
    // An axis lists its outer split first.
    while let Some(split) = splits.pop() {
        let mut groups: BTreeMap<_, BTreeMap<usize, Value>> = BTreeMap::new();
        for value in values {
            let others: Vec<usize> = splits.iter().map(|other| place(&value, other.group).0).collect();
            let own = place(&value, split.group).0;
            let is_free =
                |copy: &usize| groups.get(&(others.clone(), *copy)).is_none_or(|group| !group.contains_key(&own));
            let copy = (0..).find(is_free).unwrap_or_default();
            groups.entry((others, copy)).or_default().insert(own, value);
        }
        values =
            groups.into_values().map(|group| joined(group.into_values().collect(), &split)).collect::<Result<_>>()?;
    }
    Ok(values.into_iter().map(|value| value.share).collect())
}

fn parse(dims: &str) -> Vec<Split<'_>> {
    let mut splits = Vec::new();
    for (axis, dim) in dims.split('#').next().unwrap_or_default().split_whitespace().enumerate() {
        let Some((_, modifiers)) = dim.trim_end_matches(']').split_once('[') else { continue };
        for modifier in modifiers.split(',') {
            let (group, how) = modifier.split_once(':').unwrap_or((modifier, ""));
            splits.push(Split { axis, group, is_partial: how.contains("partial"), is_zigzag: how.contains("zigzag") });
        }
    }
    splits
}

/// The value's rank in a group such as `tp`, and the group's size.
fn place(value: &Value, group: &str) -> (usize, usize) {
    let stated = |what: &str| {
        let keys = ["sglang", "megatron"].map(|engine| format!("meta.{engine}_parallel_info.{group}_{what}"));
        keys.iter().find_map(|key| value.meta.get(key)?.parse().ok())
    };
    (stated("rank").unwrap_or(0), stated("size").unwrap_or(1))
}

fn joined(mut group: Vec<Value>, split: &Split) -> Result<Value> {
    let (first, size) = (&group[0].share.tensor, place(&group[0], split.group).1);
    if group.len() != size {
        let problem = format!("is split over {size} ranks of {}, and {} are here", split.group, group.len());
        return Err(Error::new(first.origin(), problem + "; copy every rank's files into the folder"));
    }
    if size > 1 {
        let parts: Vec<ArrayD<f32>> = group.iter().map(|value| value.share.tensor.to_array()).collect();
        let whole = whole(&parts, split)
            .ok_or_else(|| Error::new(first.origin(), "does not fit its `dims` and the other ranks' shapes"))?;
        group[0].share.tensor = Tensor::of_array(whole.view(), first.dtype.is_integer(), first.origin.clone());
    }
    Ok(group.swap_remove(0))
}

fn whole(parts: &[ArrayD<f32>], split: &Split) -> Option<ArrayD<f32>> {
    let axis = Axis(split.axis);
    parts.iter().all(|part| split.axis < part.ndim() && part.ndim() == parts[0].ndim()).then_some(())?;
    if split.is_partial {
        return parts[1..]
            .iter()
            .try_fold(parts[0].clone(), |sum, part| (part.shape() == sum.shape()).then(|| sum + part));
    }
    let mut pieces: Vec<ArrayViewD<f32>> = parts.iter().map(|part| part.view()).collect();
    if split.is_zigzag {
        // Rank r has the r-th piece from the start, and the r-th from the end.
        let halves = parts.iter().map(|part| part.view().split_at(axis, part.len_of(axis) / 2));
        let (first, second): (Vec<_>, Vec<_>) = halves.unzip();
        pieces = first.into_iter().chain(second.into_iter().rev()).collect();
    }
    concatenate(axis, &pieces).ok()
}
