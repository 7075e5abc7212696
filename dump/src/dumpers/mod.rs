//! The folders of other tools that save each module's tensors, a file for every call and rank.

mod dims;
mod modules;
mod msprobe;
mod requests;
mod sglang;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::NameMap;
use crate::error::Result;
use crate::ranks::Shares;
use crate::scan::Contents;

/// One rank's files of one call. A module's are named like `model.layers.0.output.1` and `model.norm.input.0`.
type Files = BTreeMap<String, PathBuf>;

/// By step, then by the call within it, then by rank.
type Saved = BTreeMap<(usize, usize), BTreeMap<usize, Files>>;

/// None unless `path` is such a folder.
pub(crate) fn read(path: &Path, map: &NameMap, reference: Option<&Contents>) -> Result<Option<(Shares, Contents)>> {
    let (tool, saved) = match sglang::list(path)? {
        saved if saved.is_empty() => ("msprobe", msprobe::list(path)),
        saved => ("SGLang's dumper", saved),
    };
    if saved.is_empty() {
        return Ok(None);
    }
    let mut calls = Vec::new();
    for ranks in saved.values() {
        let mut call: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (&rank, files) in ranks {
            for (site, value) in modules::taps(rank, files, map)? {
                call.entry(site).or_default().push(value);
            }
        }
        calls.push(call.into_iter().map(|(site, values)| Ok((site, dims::join(values)?))).collect::<Result<_>>()?);
    }
    let mut contents = Contents::default();
    let (shares, earlier_requests) = requests::last(calls, reference)?;
    let which = if earlier_requests > 0 { "the last request in it was read, from " } else { "it was read from " };
    contents.notices.push(format!("{} is a folder of {tool}; {which}the files that are taps", path.display()));
    if shares.is_empty() {
        let names = saved.values().flat_map(BTreeMap::values).flat_map(Files::keys);
        contents.ignored.extend(names.cloned());
    }
    Ok(Some((shares, contents)))
}
