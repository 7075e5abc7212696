//! A dump in which each rank has a folder, `rank-N`. Our writers put rank 0's files beside those folders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Share, Shares};
use crate::import::names::Slot;
use crate::manifest::Rank;
use crate::scan::Contents;
use crate::side::SideKind;
use crate::words::ranges;
use crate::{Part, Site};

/// The folders of the other ranks. `own` is what the manifest in `path` says of its rank.
///
/// A dump of one process may lie beside the folders of an earlier run, so they count only if the manifest asks for them.
pub(crate) fn find(path: &Path, own: Option<&Rank>, contents: &mut Contents) -> BTreeMap<usize, PathBuf> {
    let mut folders = numbered(path, &["rank-", "rank_", "rank"]);
    match own {
        Some(own) if own.index == 0 => folders.retain(|rank, _| (1..own.count).contains(rank)),
        None if contents.tensors.is_empty() => {}
        _ => folders.clear(),
    }
    contents.ignored.retain(|name| folders.values().all(|folder| folder.as_os_str() != name.as_str()));
    if let Some(own) = own.filter(|own| own.count > folders.len() + 1) {
        let present = ranges(&Vec::from_iter([own.index].into_iter().chain(folders.keys().copied())));
        contents.notices.push(format!(
            "{} has only rank {present} of {}; if the others hold layers, shards or partial sums, copy their rank-N \
             folders into rank 0's",
            path.display(),
            own.count
        ));
    }
    folders
}

/// The folders in `path` whose names are one of the prefixes and a number.
pub(crate) fn numbered(path: &Path, prefixes: &[&str]) -> BTreeMap<usize, PathBuf> {
    let number = |folder: &Path| {
        let name = folder.file_name()?.to_str()?;
        prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)?.parse::<u32>().ok())
    };
    let folders = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    folders.filter_map(|folder| Some((number(&folder).filter(|_| folder.is_dir())? as usize, folder))).collect()
}

/// Moves one rank's taps into `shares`, and all else into `all`.
pub(crate) fn add(rank: usize, stated: Option<&Rank>, mut own: Contents, shares: &mut Shares, all: &mut Contents) {
    let is_tap = |slot: &Slot, _: &mut _| matches!(slot, Slot::Tap(_));
    for (slot, tensor) in Vec::from_iter(own.tensors.extract_if(.., is_tap)) {
        let Slot::Tap(tap) = slot else { continue };
        let residual = match tap.site {
            Site::Layer(layer, Part::Out) => {
                own.tensors.remove(&Slot::Side(SideKind::Residual(layer).file(tap.decode)))
            }
            _ => None,
        };
        let calls = stated.and_then(|stated| stated.calls.get(&tap.to_string())).cloned().unwrap_or_default();
        shares.entry(tap).or_default().push(Share { rank, tensor, calls, residual });
    }
    for (slot, tensor) in own.tensors {
        all.tensors.entry(slot).or_insert(tensor);
    }
    all.hidden_states.extend(own.hidden_states);
    all.ignored.extend(own.ignored);
    all.notices.extend(own.notices);
}
