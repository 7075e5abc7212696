//! Keeps the report files off everything that the command reads.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::Options;

/// How each kind of report starts.
const OPENINGS: [&str; 3] = ["<!DOCTYPE html>", "<?xml", "## layerbisect"];
/// A suite holds dumps, and those hold files.
const DEPTH: usize = 2;

impl Options {
    /// Fails if `--html` names a file that these options read, one of the `inputs`, or a file in one of them.
    pub fn refuse_overwrites(&self, inputs: &[&Path]) -> Result<()> {
        refuse(self, &[], inputs)
    }
}

/// `more` are further report files, by their flags.
pub(crate) fn refuse(options: &Options, more: &[(&str, Option<&Path>)], inputs: &[&Path]) -> Result<()> {
    let reports = [("--html", options.html.as_deref())].into_iter().chain(more.iter().copied());
    // A terminal or a pipe loses nothing.
    let is_file = |path: &&Path| path.metadata().ok().is_none_or(|file| file.is_file());
    let reports: Vec<(&str, &Path)> = reports.filter_map(|(flag, path)| Some((flag, path.filter(is_file)?))).collect();
    let own = options.map.iter().map(Path::new).chain(options.floor_from.as_deref());
    let inputs: Vec<&Path> = inputs.iter().copied().chain(own).collect();
    for (index, &(flag, path)) in reports.iter().enumerate() {
        let shown = path.display();
        if let Some((other, _)) = reports[..index].iter().find(|(_, other)| is_same(other, path)) {
            bail!("{flag} {shown}: {other} writes that file too; give each its own");
        }
        let is_in = |input: &Path| !is_report(path) && holds(input, path, DEPTH);
        if let Some(input) = inputs.iter().find(|input| is_same(input, path) || is_in(input)) {
            bail!("{flag} {shown}: would overwrite the input {}; name another file", input.display());
        }
    }
    Ok(())
}

/// Through links too. A file that is not there yet, such as a first baseline, is known by its place.
fn is_same(a: &Path, b: &Path) -> bool {
    let identity = |file: Metadata| (file.dev(), file.ino());
    match (a.metadata(), b.metadata()) {
        (Ok(a), Ok(b)) => identity(a) == identity(b),
        (Err(_), Err(_)) => place(a) == place(b),
        _ => false,
    }
}

fn place(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved = |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.clone())
}

fn holds(folder: &Path, file: &Path, depth: usize) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    entries.any(|entry| is_same(&entry, file) || depth > 1 && holds(&entry, file, depth - 1))
}

/// An earlier report may be replaced wherever it lies, and so may a file that is empty or not there.
fn is_report(path: &Path) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(32).read_to_end(&mut start));
    start.is_empty() || OPENINGS.iter().any(|opening| start.starts_with(opening.as_bytes()))
}
