//! SGLang's dumper names each file by its tags, as in `step=0___rank=1___dump_index=7___name=x___layer_id=3.pt`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Saved;
use crate::error::{Error, Result};
use crate::words::some_of;

struct File {
    step: usize,
    rank: usize,
    order: usize,
    name: String,
    path: PathBuf,
}

/// `path` is the folder of one run, or the dumper's own folder with one run in it.
pub(super) fn list(path: &Path) -> Result<Saved> {
    let mut files = files_in(path);
    if files.is_empty() && entries(path).all(|entry| entry.is_dir()) {
        let runs: Vec<PathBuf> = entries(path).filter(|run| entries(run).any(|file| parse(file).is_some())).collect();
        if runs.len() > 1 {
            let names = some_of(&Vec::from_iter(runs.iter().map(|run| run.display().to_string())));
            return Err(Error::new(path, format!("holds several runs of SGLang's dumper; give one of {names}")));
        }
        files = runs.iter().flat_map(|run| files_in(run)).collect();
    }
    files.sort_by_key(|file| file.order);
    let (mut saved, mut counts) = (Saved::new(), BTreeMap::new());
    for File { step, rank, name, path, .. } in files {
        let seen: &mut usize = counts.entry((step, rank, name.clone())).or_default();
        // Every module that is given these saves them again. The ids are later clamped in place, and only the layers
        // get all three planes of positions.
        let call = match name.as_str() {
            "input_ids" if *seen > 0 => continue,
            "positions" => 0,
            _ => *seen,
        };
        *seen += 1;
        saved.entry((step, call)).or_default().entry(rank).or_default().insert(name, path);
    }
    Ok(saved)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn files_in(folder: &Path) -> Vec<File> {
    entries(folder).filter_map(parse).collect()
}

fn parse(path: PathBuf) -> Option<File> {
    let stem = path.file_name()?.to_str()?.strip_suffix(".pt")?;
    let tags: BTreeMap<&str, &str> = stem.split("___").filter_map(|tag| tag.split_once('=')).collect();
    let [step, rank, order] = ["step", "rank", "dump_index"].map(|key| tags.get(key)?.parse().ok());
    let name = match (tags.get("name")?.strip_prefix("non_intrusive__"), tags["name"], tags.get("layer_id")) {
        (Some(module), ..) => match module.trim_end_matches(".next_token_logits") {
            alone if alone.ends_with(".output") => format!("{alone}.0"),
            other => other.replace(".inputs.", ".input."),
        },
        (None, name @ ("input_ids" | "positions"), _) | (None, name, None) => name.to_owned(),
        (None, name, Some(layer)) => format!("{name}.{layer}"),
    };
    Some(File { step: step?, rank: rank?, order: order?, name, path })
}
