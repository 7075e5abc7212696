//! Sorts a dumper's calls into requests, and the last request into its prompt and its decode steps.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::ranks::{Share, Shares};
use crate::scan::Contents;
use crate::{Site, Tap, Tensor};

/// SGLang gives image rows the picture's hash as their id, from this number up.
const FIRST_HASH: i64 = 1_000_000;

/// Each rank's share of each tap.
pub(super) type Call = BTreeMap<Site, Vec<Share>>;

/// Also gives how many requests came before it, such as a server's warm-up.
pub(super) fn last(mut calls: Vec<Call>, reference: Option<&Contents>) -> Result<(Shares, usize)> {
    let starts: Vec<usize> = (0..calls.len()).filter(|&call| starts_request(&calls[call])).collect();
    calls.drain(..starts.last().copied().unwrap_or(0));
    let expected =
        reference.and_then(|reference| reference.tensor(Site::Ids.into())).map(Tensor::to_i64).unwrap_or_default();
    let mut pieces: BTreeMap<(Tap, usize), Vec<Share>> = BTreeMap::new();
    let (mut fed, mut has_decoded) = (0, false);
    for call in calls {
        let rows = fed_rows(&call);
        // The prompt's last token may have a call of its own, but a port's prompt may also be of another length.
        let decode = has_decoded || rows == 1 && fed > 0 && fed + 1 != expected.len();
        has_decoded = decode;
        for (site, shares) in call {
            for mut share in shares {
                if site == Site::Ids {
                    share.tensor = with_placeholders(&share.tensor, expected.get(fed..).unwrap_or_default());
                }
                let (tap, is_last_row) = (site.tap(decode && site.is_per_token()), rows_in(site, &share.tensor) < rows);
                let own = pieces.entry((tap, share.rank)).or_default();
                // A head that runs on each chunk's last row counts only in the last chunk.
                if site >= Site::Logits
                    && !decode
                    && (is_last_row || own.iter().map(|piece| rows_in(site, &piece.tensor)).sum::<usize>() < fed)
                {
                    own.clear();
                }
                own.push(share);
            }
        }
        fed += if decode { 0 } else { rows };
    }
    let mut shares = Shares::new();
    for ((tap, _), own) in pieces {
        shares.entry(tap).or_default().push(appended(tap.site, own)?);
    }
    Ok((shares, starts.len().saturating_sub(1)))
}

fn starts_request(call: &Call) -> bool {
    let positions = call.get(&Site::Positions).and_then(|shares| shares[0].tensor.position_planes(None));
    positions.is_some_and(|planes| planes.first() == Some(&0))
}

/// The ids say it best, since a rank may have a share of the other taps' rows, or padding.
fn fed_rows(call: &Call) -> usize {
    let site = [Site::Ids, Site::Positions]
        .into_iter()
        .chain(call.keys().copied())
        .find(|site| site.is_per_token() && call.contains_key(site));
    site.map_or(0, |site| rows_in(site, &call[&site][0].tensor))
}

fn rows_in(site: Site, tensor: &Tensor) -> usize {
    match site {
        Site::Ids | Site::Argmax => tensor.len(),
        Site::Positions => last_axis(tensor),
        _ => tensor.len() / last_axis(tensor).max(1),
    }
}

fn last_axis(tensor: &Tensor) -> usize {
    tensor.shape().and_then(<[_]>::last).copied().unwrap_or(1)
}

/// The id that the reference has in most of those rows stands in for the hashes.
fn with_placeholders(ids: &Tensor, expected: &[i64]) -> Tensor {
    let mut ids_read = ids.to_i64();
    let in_pictures = ids_read.iter().zip(expected).filter(|(id, _)| **id >= FIRST_HASH).map(|(_, id)| *id);
    let mut candidates: Vec<i64> = in_pictures.collect();
    candidates.sort_unstable();
    if let Some(&placeholder) = candidates.get(candidates.len() / 2) {
        ids_read.iter_mut().filter(|id| **id >= FIRST_HASH).for_each(|id| *id = placeholder);
    }
    Tensor::of_integers(&ids_read, ids.origin.clone())
}

/// One rank's calls, one after another.
fn appended(site: Site, pieces: Vec<Share>) -> Result<Share> {
    let calls = pieces.iter().map(|piece| rows_in(site, &piece.tensor)).collect();
    let tensors: Vec<&Tensor> = pieces.iter().map(|piece| &piece.tensor).collect();
    let residuals: Option<Vec<&Tensor>> = pieces.iter().map(|piece| piece.residual.as_ref()).collect();
    let residual = residuals.map(|residuals| concatenated(site, &residuals)).transpose()?;
    Ok(Share { rank: pieces[0].rank, tensor: concatenated(site, &tensors)?, calls, residual })
}

fn concatenated(site: Site, pieces: &[&Tensor]) -> Result<Tensor> {
    let (first, unlike) =
        (pieces[0], |piece: &Tensor| Error::new(piece.origin(), "has another type or width than in the call before"));
    if site == Site::Positions {
        let planes =
            pieces.iter().map(|piece| piece.position_planes(Some(last_axis(piece))).ok_or_else(|| unlike(piece)));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        let values: Vec<i64> =
            (0..3).flat_map(|plane| planes.iter().flat_map(move |each| each.row(plane).to_vec())).collect();
        return Ok(Tensor {
            shape: Some(vec![3, values.len() / 3]),
            ..Tensor::of_integers(&values, first.origin.clone())
        });
    }
    let width = |piece: &Tensor| if matches!(site, Site::Ids | Site::Argmax) { 1 } else { last_axis(piece).max(1) };
    if let Some(other) = pieces.iter().find(|piece| (piece.dtype, width(piece)) != (first.dtype, width(first))) {
        return Err(unlike(other));
    }
    let data = match pieces {
        [only] => only.data.clone(),
        _ => Vec::from_iter(pieces.iter().map(|piece| &piece.data[..])).concat().into(),
    };
    let rows = pieces.iter().map(|piece| rows_in(site, piece)).sum();
    Ok(Tensor { data, shape: Some(vec![rows, width(first)]), ..first.clone() })
}
