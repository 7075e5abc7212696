//! The baseline file: which rows of each case agreed when it was recorded. `docs/ci.md` specifies it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use layerbisect_dump::decode_text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const FORMAT: &str = "layerbisect-baseline";
const VERSION: u64 = 1;
/// Millions of rows.
const MAX_BYTES: u64 = 64 << 20;

/// The name of a case that is not part of a suite.
pub(super) const ALONE: &str = ".";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub(super) struct Baseline {
    pub cases: BTreeMap<String, Record>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// The [`fingerprint`] of the reference's ids.
    pub prompt: String,
    /// That of the reference's argmax. Unlike a model's name, it is the same wherever the checkpoint was kept.
    pub reference: String,
    pub rows: usize,
    /// Every other row agreed.
    pub disagree: BTreeSet<usize>,
}

/// The first 16 hex digits of the SHA-256 of the values as little-endian i64.
pub(super) fn fingerprint(values: &[i64]) -> String {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Baseline {
    /// None if the file is absent or empty.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let read = || match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
            Ok(file) if !file.is_file() => bail!("is not a regular file"),
            Ok(file) if file.len() > MAX_BYTES => {
                bail!("is larger than the {} MB that a baseline may take", MAX_BYTES >> 20)
            }
            Ok(file) if file.len() == 0 => Ok(None),
            Ok(_) => Self::parse(&std::fs::read(path)?).map(Some),
        };
        read().with_context(|| format!("--baseline {}", path.display()))
    }

    /// Replaces the file in one step, so that an interrupted run leaves the old one.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let folder = path.parent().context("is not a file's name")?;
            std::fs::create_dir_all(folder)?;
            // Unlike a plain temporary file, this one gets the usual permissions.
            let mut file = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
            file.write_all(self.to_json().as_bytes())?;
            file.persist(&path)?;
            anyhow::Ok(())
        };
        write().with_context(|| format!("--baseline {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        const REMEDY: &str = "delete it, or name another file, and record one with --update-baseline";
        let json: Value = match serde_json::from_str(&decode_text(bytes)) {
            Ok(json) => json,
            Err(error) => bail!("is not valid JSON ({error}); {REMEDY}"),
        };
        match json["version"].as_u64().filter(|_| json["format"] == FORMAT) {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => {
                bail!("has format version {newer}, and this build reads {VERSION}; update layerbisect")
            }
            _ => bail!("is not a baseline; {REMEDY}"),
        }
        let baseline = Self::deserialize(json).or_else(|error| bail!("is damaged ({error}); {REMEDY}"))?;
        for (name, Record { rows, disagree, .. }) in &baseline.cases {
            ensure!(
                disagree.last().is_none_or(|last| last < rows),
                "case {name} lists a row past its {rows}; {REMEDY}"
            );
        }
        Ok(baseline)
    }

    /// Sorted, with one row a line, so that a diff shows each row won or lost.
    fn to_json(&self) -> String {
        format!("{:#}\n", json!({"format": FORMAT, "version": VERSION, "cases": self.cases}))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn baselines() -> impl Strategy<Value = Baseline> {
        let record = (1..5000usize, any::<[i64; 2]>()).prop_flat_map(|(rows, [id, choice])| {
            prop::collection::btree_set(0..rows, 0..=rows.min(20)).prop_map(move |disagree| Record {
                prompt: fingerprint(&[id]),
                reference: fingerprint(&[choice]),
                rows,
                disagree,
            })
        });
        prop::collection::btree_map(".{0,12}", record, 0..4).prop_map(|cases| Baseline { cases })
    }

    fn reversed(json: Value) -> Value {
        match json {
            Value::Object(keys) => keys.into_iter().rev().map(|(key, value)| (key, reversed(value))).collect(),
            Value::Array(items) => items.into_iter().rev().collect(),
            other => other,
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn reads_the_same_however_it_was_saved(baseline in baselines()) {
            let text = baseline.to_json();
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let reordered = reversed(serde_json::from_str(&text)?).to_string();
            for bytes in [text.into_bytes(), windows.into_bytes(), utf16, reordered.into_bytes()] {
                prop_assert_eq!(&Baseline::parse(&bytes).unwrap(), &baseline);
            }
        }

        #[test]
        fn a_cut_file_is_refused(baseline in baselines(), at: prop::sample::Index) {
            let text = baseline.to_json();
            prop_assert!(Baseline::parse(&text.as_bytes()[..at.index(text.len() - 1)]).is_err());
        }

        #[test]
        fn a_changed_byte_never_gives_a_row_out_of_range(
            baseline in baselines(),
            at: prop::sample::Index,
            byte in b' '..=b'~',
        ) {
            let mut bytes = baseline.to_json().into_bytes();
            *at.get_mut(&mut bytes) = byte;
            for record in Baseline::parse(&bytes).unwrap_or_default().cases.values() {
                prop_assert!(record.disagree.iter().all(|&row| row < record.rows));
            }
        }
    }
}
