//! Finds what a dump's files hold. Whatever is not understood is listed, never dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::error::{Error, InFile, Result};
use crate::import::log::{self, Excerpt, Log};
use crate::import::names::{self, Slot};
use crate::import::{self, Form, table};
use crate::manifest::MANIFEST_FILE;
use crate::tensor::Bytes;
use crate::{Dtype, NameMap, Site, Tap, Tensor, side};

/// Logs, integer taps and side files are read into memory. These leave room for a prompt of a million rows.
const LARGEST_LOG: usize = 128 << 20;
const LARGEST_TABLE: usize = 512 << 20;
const MOST_INTEGERS: usize = 1 << 23;

#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub tensors: BTreeMap<Slot, Tensor>,
    pub excerpts: BTreeMap<Tap, Excerpt>,
    /// The taps that were saved as transformers' `hidden_states`.
    pub hidden_states: BTreeSet<Tap>,
    /// A log's `rows-argmax:` lines and its name, until the number of rows says whether they are chunks.
    pub argmax_lines: Option<(String, Vec<Vec<i64>>)>,
    /// The taps on which the ranks differ.
    pub copies: BTreeMap<Tap, Copies>,
    pub ignored: Vec<String>,
    pub notices: Vec<String>,
}

/// The versions of a tap that should be equal, and are not bit for bit. The closest to the reference is first.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Copies {
    /// Each with the ranks that made it.
    pub versions: Vec<(Vec<usize>, Tensor)>,
    /// Whether they are partial sums that the engine has not added up.
    pub is_unreduced: bool,
}

impl Contents {
    pub fn tensor(&self, tap: Tap) -> Option<&Tensor> {
        self.tensors.get(&Slot::Tap(tap))
    }

    pub fn insert(&mut self, mut slot: Slot, tensor: Tensor) -> Result<()> {
        if let Slot::HiddenState(tap) = slot {
            self.hidden_states.insert(tap);
            slot = Slot::Tap(tap);
        }
        let (origin, len) = (tensor.origin.clone(), tensor.len());
        if slot.is_copied() && len > MOST_INTEGERS {
            return Err(Error::new(
                origin,
                format!("has {len} values, past the limit of {MOST_INTEGERS} for this tap"),
            ));
        }
        let Some(other) = self.tensors.insert(slot, tensor) else { return Ok(()) };
        Err(Error::new(origin, format!("holds the same tap as {}; remove one of them", other.origin)))
    }

    /// Several lines are one for each chunk of `rows` rows in all, or the same line again.
    pub fn add_argmax(&mut self, origin: String, mut lines: Vec<Vec<i64>>, rows: Option<usize>) -> Result<()> {
        let (joined, count) = (lines.concat(), lines.len());
        lines.dedup();
        let line = match &lines[..] {
            _ if Some(joined.len()) == rows => &joined,
            [line] => line,
            _ => {
                let problem = format!("has {count} rows-argmax lines that differ and are not the chunks of one prompt");
                return Err(Error::new(origin, format!("{problem}; keep only the run to compare")));
            }
        };
        self.insert(Slot::Tap(Site::Argmax.into()), Tensor::of_integers(line, origin))
    }
}

struct Scanner<'a> {
    map: &'a NameMap,
    contents: Contents,
    /// The text files, each with the tap that its name says.
    texts: Vec<(String, Bytes, Option<Slot>)>,
}

/// `path` is a folder, or one file.
pub(crate) fn scan(path: &Path, map: &NameMap) -> Result<Contents> {
    let mut files = vec![path.to_owned()];
    if path.metadata().in_file(path)?.is_dir() {
        files = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()).in_file(path)?;
        files.sort();
    } else {
        // Says so if it is a pipe or a device, whatever its name.
        Bytes::map(path)?;
    }
    let mut scanner = Scanner { map, contents: Contents::default(), texts: Vec::new() };
    files.iter().try_for_each(|file| scanner.add_file(file))?;
    let logs = scanner.add_tables()?;
    scanner.add_logs(logs)?;
    scanner.contents.ignored.sort();
    Ok(scanner.contents)
}

impl Scanner<'_> {
    fn add_file(&mut self, path: &Path) -> Result<()> {
        let (name, shown) = (path.file_name().unwrap_or_default().to_string_lossy(), path.display().to_string());
        let (stem, suffix) = name.rsplit_once('.').unwrap_or((&name, ""));
        if name.eq_ignore_ascii_case(MANIFEST_FILE) || side::is_picture(&stem.to_lowercase()) {
            return Ok(());
        }
        let saved = names::saved_by_llama_debug(&name)
            .map(|site| (Slot::Tap(site.into()), Some(if site.is_integer() { Dtype::I32 } else { Dtype::F32 })));
        let own = self.map.resolve(&name, stem).or(saved);
        let form = match (Form::from_suffix(suffix), own) {
            (None | Some(Form::Bare(_)), Some((_, Some(dtype)))) => Some(Form::Bare(dtype)),
            (form, _) => form,
        };
        match form.filter(|_| !name.starts_with('.') && !path.is_dir()) {
            Some(Form::Text) => self.texts.push((shown, Bytes::map(path)?, own.map(|(slot, _)| slot))),
            Some(form) if form.is_archive() || own.is_some() => return self.add_entries(path, form, stem, own),
            None if own.is_some() && path.is_file() && !name.starts_with('.') => {
                self.contents
                    .ignored
                    .push(format!("{shown} (no type: end its name in .f32 or the like, or give one with --map)"));
            }
            _ => self.contents.ignored.push(shown),
        }
        Ok(())
    }

    /// `own` is what the file's name says that it holds.
    fn add_entries(&mut self, path: &Path, form: Form, stem: &str, own: Option<(Slot, Option<Dtype>)>) -> Result<()> {
        let map = self.map;
        let named = |entry: &str| {
            let nested = format!("{stem}.{entry}");
            map.resolve(entry, entry).or_else(|| map.resolve(&nested, &nested))
        };
        let entries = import::read(path, form, &|entry| own.is_some() || named(entry).is_some())?;
        let (shown, is_alone) = (path.display().to_string(), entries.len() == 1);
        if entries.iter().all(|(_, tensor)| tensor.is_none()) {
            let first = entries.first().map(|(name, _)| name).filter(|name| !name.is_empty());
            let example = first.map(|name| format!(", starting with {name}")).unwrap_or_default();
            self.contents.ignored.push(format!("{shown} (no entry is a tensor with a tap's name{example})"));
            return Ok(());
        }
        for (entry, tensor) in entries {
            match (own.filter(|_| is_alone).or_else(|| named(&entry)), tensor) {
                (Some((slot, dtype)), Some(tensor)) => self.contents.insert(slot, with_type(tensor, dtype)?)?,
                _ => self.contents.ignored.push(import::entry_origin(&shown, &entry)),
            }
        }
        Ok(())
    }

    /// Text gives only the taps that no other file holds. What is no table is handed back as a log.
    fn add_tables(&mut self) -> Result<Vec<(String, Log)>> {
        let held: BTreeSet<Slot> = self.contents.tensors.keys().copied().collect();
        let mut logs = Vec::new();
        for (origin, text, slot) in std::mem::take(&mut self.texts) {
            let slot = slot.filter(|slot| match *slot {
                Slot::HiddenState(tap) => !held.contains(&Slot::Tap(tap)),
                slot => !held.contains(&slot),
            });
            let table = match slot {
                Some(_) if text.len() > LARGEST_TABLE => {
                    let problem = format!("is past the limit of {} MB for text; save it as .npy", LARGEST_TABLE >> 20);
                    return Err(Error::new(origin, problem));
                }
                Some(slot) => table::parse(&text, !slot.is_copied(), &origin).transpose().map(|table| (slot, table)),
                None => None,
            };
            match table {
                Some((slot, Ok(tensor))) => self.contents.insert(slot, tensor)?,
                Some((_, Err(error))) if text.len() > LARGEST_LOG || log::parse(&text).is_empty() => return Err(error),
                _ if text.len() <= LARGEST_LOG => logs.push((origin, log::parse(&text))),
                _ => self.contents.ignored.push(format!("{origin} (a log of over {} MB)", LARGEST_LOG >> 20)),
            }
        }
        Ok(logs)
    }

    /// Logs come last, and give only the taps that no file holds.
    fn add_logs(&mut self, logs: Vec<(String, Log)>) -> Result<()> {
        let [ids, argmax] = [Site::Ids, Site::Argmax].map(|site| Slot::Tap(site.into()));
        let has_argmax_file = self.contents.tensors.contains_key(&argmax);
        for (origin, log) in logs {
            let mut is_used = !log.argmax.is_empty() && !has_argmax_file;
            if let Some(printed) = log.ids.filter(|_| !self.contents.tensors.contains_key(&ids)) {
                self.contents.insert(ids, Tensor::of_integers(&printed, origin.clone()))?;
                is_used = true;
            }
            if !log.argmax.is_empty() && !has_argmax_file {
                match self.contents.tensors.get(&ids).map(Tensor::len) {
                    None if log.argmax.iter().any(|line| *line != log.argmax[0])
                        && self.contents.argmax_lines.is_none() =>
                    {
                        self.contents.argmax_lines = Some((origin.clone(), log.argmax));
                    }
                    rows => self.contents.add_argmax(origin.clone(), log.argmax, rows)?,
                }
            }
            if !self.add_excerpts(log.excerpts, &origin) && !is_used {
                self.contents.ignored.push(origin);
            }
        }
        Ok(())
    }

    fn add_excerpts(&mut self, excerpts: Vec<(String, Excerpt)>, origin: &str) -> bool {
        let (mut is_used, mut repeats) = (false, false);
        for (name, excerpt) in excerpts {
            let Some((Slot::Tap(tap) | Slot::HiddenState(tap), _)) = self.map.resolve(&name, &name) else { continue };
            if !tap.site.is_integer() && !self.contents.tensors.contains_key(&Slot::Tap(tap)) {
                repeats |= self.contents.excerpts.insert(tap, excerpt).is_some();
                is_used = true;
            }
        }
        if repeats {
            self.contents.notices.push(format!(
                "{origin} prints more than one pass, and the last was read: a warm-up does no harm, but the prompt must fit one micro-batch"
            ));
        }
        is_used
    }
}

/// A rule's type overrides a header's, as for bf16 bits that NumPy had to save as uint16.
fn with_type(tensor: Tensor, dtype: Option<Dtype>) -> Result<Tensor> {
    match dtype {
        Some(dtype) if dtype.size() != tensor.dtype.size() => {
            Err(Error::new(&tensor.origin, format!("holds {}, not the {dtype} that --map gives it", tensor.dtype)))
        }
        Some(dtype) => Ok(Tensor { dtype, ..tensor }),
        None => Ok(tensor),
    }
}
