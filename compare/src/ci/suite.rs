//! Suites: two folders that each hold one dump for every case.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressFinish, ProgressIterator};
use layerbisect_dump::{Dump, NameMap};

use super::{Gatekeeper, judge};
use crate::words::some_of;
use crate::{Options, Report};

#[derive(Debug)]
pub(crate) struct Case {
    pub name: String,
    pub result: CaseResult,
    pub time: Duration,
}

/// The texts say what happened.
#[derive(Debug)]
pub(crate) enum CaseResult {
    Compared(Box<Report>),
    /// The suite has this case, and a side lacks its dump.
    Missing(String),
    Error(String),
    /// Only the port has this case.
    Unchecked(String),
}

impl Case {
    /// The one case of a run that is no suite.
    pub fn alone(ours: &Path, result: CaseResult, start: Instant) -> Self {
        Self { name: ours.display().to_string(), result, time: start.elapsed() }
    }

    pub fn report(&self) -> Option<&Report> {
        if let CaseResult::Compared(report) = &self.result { Some(report) } else { None }
    }

    pub fn exit_code(&self) -> u8 {
        match &self.result {
            CaseResult::Compared(report) => report.exit_code(),
            CaseResult::Missing(_) => 1,
            CaseResult::Error(_) => 2,
            CaseResult::Unchecked(_) => 0,
        }
    }
}

/// The gravest of the cases' codes: an error, then a failure, then an open question.
pub(crate) fn exit_code(cases: &[Case]) -> u8 {
    [2, 1, 3].into_iter().find(|&code| cases.iter().any(|case| case.exit_code() == code)).unwrap_or(0)
}

/// The sub-folders of a folder that is not itself a dump. None if it is not a suite.
pub(crate) fn case_names(reference: &Path, options: &Options) -> Option<BTreeSet<String>> {
    Some(sub_folders(reference)).filter(|names| !names.is_empty() && !is_dump(reference, options))
}

pub(super) fn run(
    reference: &Path,
    ours: &Path,
    names: &BTreeSet<String>,
    options: &Options,
    gatekeeper: &mut Gatekeeper,
) -> Result<Vec<Case>> {
    ours.metadata().with_context(|| ours.display().to_string())?;
    ensure!(
        ours.is_dir() && (names.iter().any(|name| !forms_of(ours, name).is_empty()) || !is_dump(ours, options)),
        "{} is a suite ({}), and {} is one dump; name one case's folder, or two suites",
        reference.display(),
        some_of(&Vec::from_iter(names.iter().cloned())),
        ours.display()
    );
    let recorded = gatekeeper.begin_suite()?;
    let all: BTreeSet<String> =
        names.iter().cloned().chain(recorded.iter().cloned()).chain(sub_folders(ours)).collect();
    let cases = all.into_iter().progress().with_finish(ProgressFinish::AndClear).map(|name| {
        let start = Instant::now();
        let result = match (names.contains(&name), forms_of(ours, &name).is_empty()) {
            (true, false) => match run_case(reference, ours, &name, options, gatekeeper) {
                Ok(report) => CaseResult::Compared(Box::new(report)),
                Err(error) => CaseResult::Error(format!("{error:#}")),
            },
            (true, true) => CaseResult::Missing(format!("{} has no dump of this case.", ours.display())),
            (false, _) if recorded.contains(&name) => {
                CaseResult::Missing(format!("The baseline has this case, and {} does not.", reference.display()))
            }
            (false, _) => CaseResult::Unchecked(format!("{} has no such case.", reference.display())),
        };
        Case { name, result, time: start.elapsed() }
    });
    Ok(cases.collect())
}

fn run_case(
    reference: &Path,
    ours: &Path,
    name: &str,
    options: &Options,
    gatekeeper: &mut Gatekeeper,
) -> Result<Report> {
    let floor_from = options.floor_from.as_ref().map(|suite| dump_of(suite, name, options)).transpose()?;
    let dump = dump_of(ours, name, options)?;
    judge(&reference.join(name), &dump, name, &Options { floor_from, ..options.clone() }, gatekeeper)
}

/// A folder that can't be read counts as a dump, so that opening it says why.
fn is_dump(folder: &Path, options: &Options) -> bool {
    let map = NameMap::from_arguments(&options.map).map(|map| map.sparing_taps());
    !map.and_then(|map| Dump::open_with(folder, &map)).is_ok_and(|dump| dump.is_empty() && dump.manifest().is_none())
}

fn sub_folders(folder: &Path) -> BTreeSet<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| !name.starts_with('.'))
        .collect()
}

/// A case's folder, archives and log, as far as they are there.
fn forms_of(suite: &Path, name: &str) -> Vec<PathBuf> {
    let forms = ["", ".npz", ".safetensors", ".pt", ".pth", ".log"].map(|suffix| suite.join(format!("{name}{suffix}")));
    forms.into_iter().filter(|path| path.exists()).collect()
}

/// Of two dumps, one is an earlier run's, and nothing says which. A log that holds no tap is no dump.
fn dump_of(suite: &Path, name: &str, options: &Options) -> Result<PathBuf> {
    let forms = forms_of(suite, name);
    let dumps: Vec<&PathBuf> = forms.iter().filter(|path| forms.len() == 1 || is_dump(path, options)).collect();
    if let [first, second, ..] = dumps[..] {
        bail!("{} and {} are both dumps of this case; remove the stale one", first.display(), second.display());
    }
    Ok(dumps.first().copied().or(forms.first()).cloned().unwrap_or_else(|| suite.join(name)))
}
