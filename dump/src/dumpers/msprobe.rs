//! Ascend's msprobe writes `step0/rank1/dump_tensor_data/Module.PATH.CLASS.forward.CALL.output.0.pt`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Saved;
use crate::ranks::folders::numbered;

const TENSORS: &str = "dump_tensor_data";

/// `path` may be any folder on the way to the files.
pub(super) fn list(path: &Path) -> Saved {
    let mut saved = Saved::new();
    for (step, folder) in or_itself(numbered(path, &["step"]), path) {
        let mut ranks = numbered(&folder, &["rank"]);
        // One process has no rank's number, and goes by its id or by none.
        ranks.extend(
            numbered(&folder, &["proc"])
                .into_values()
                .chain([folder.join("rank")])
                .filter(|own| own.is_dir())
                .map(|own| (0, own)),
        );
        for (rank, folder) in or_itself(ranks, &folder) {
            let folder = if folder.ends_with(TENSORS) { folder } else { folder.join(TENSORS) };
            for file in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
                if let Some((call, name)) = parse(&file) {
                    saved.entry((step, call)).or_default().entry(rank).or_default().insert(name, file);
                }
            }
        }
    }
    saved
}

fn or_itself(folders: BTreeMap<usize, PathBuf>, path: &Path) -> BTreeMap<usize, PathBuf> {
    if folders.is_empty() { BTreeMap::from([(0, path.to_owned())]) } else { folders }
}

fn parse(file: &Path) -> Option<(usize, String)> {
    let name = file.file_name()?.to_str()?.strip_prefix("Module.")?.strip_suffix(".pt")?;
    let (module, rest) = name.rsplit_once(".forward.")?;
    let ((path, _class), (call, tensor)) = (module.rsplit_once('.')?, rest.split_once('.')?);
    // The fields of an output object go by their names.
    let tensor = if matches!(tensor, "output.0.logits" | "output.0.next_token_logits") { "output.0" } else { tensor };
    Some((call.parse().ok()?, format!("{path}.{tensor}")))
}
