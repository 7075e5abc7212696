//! A digest of everything that a reference depends on.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::cli::CheckCli;

/// In this variable, the `layerbisect` command gives the releases of the Python packages.
const LIBRARIES: &str = "LAYERBISECT_LIBRARIES";

pub struct Key(Sha256);

impl Key {
    /// Of the programs, the model and the engine's weights.
    pub fn of_model(cli: &CheckCli, checkpoint: &Checkpoint) -> Result<Self> {
        let mut key = Self(Sha256::new());
        key.add(env!("CARGO_PKG_VERSION"));
        key.add(std::env::var(LIBRARIES).unwrap_or_default());
        key.add(&checkpoint.name);
        key.add(format!("{:?}", (&cli.model.downsample, cli.model.device, cli.search.trust_remote_code)));
        match (checkpoint.revision(), checkpoint.folder()) {
            (Some(revision), _) => key.add(revision),
            (None, Some(folder)) => key.add_files(folder)?,
            (None, None) => {}
        }
        for weights in &cli.model.weights {
            key.add_files(weights)?;
            // A split file has further parts beside it, and an ONNX graph its data.
            let stem = weights.file_stem().unwrap_or_default().to_string_lossy();
            let start = stem.split("-00001-of-").next().unwrap_or_default();
            key.add_listed(weights.canonicalize()?.parent().unwrap_or(weights), start)?;
        }
        // Some templates write the date into the prompt.
        for file in ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"] {
            if String::from_utf8_lossy(checkpoint.find(file)?.unwrap_or_default()).contains("strftime_now") {
                key.add(jiff::Zoned::now().date().to_string());
            }
        }
        Ok(key)
    }

    pub fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(bytes.as_ref().len().to_le_bytes());
        self.0.update(bytes);
    }

    /// A file or those of a folder, each by its place, size and last change: reading weights would take too long.
    pub fn add_files(&mut self, path: &Path) -> Result<()> {
        let found = path.canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        let (file, path) = found.with_context(|| format!("cannot read {}", path.display()))?;
        if file.is_dir() {
            return self.add_listed(&path, "");
        }
        self.add(format!("{:?}", (path, file.len(), file.ctime(), file.ctime_nsec())));
        Ok(())
    }

    fn add_listed(&mut self, folder: &Path, start: &str) -> Result<()> {
        let listed = folder.read_dir().into_iter().flatten().flatten();
        let named = listed.filter(|file| file.file_name().to_string_lossy().starts_with(start));
        let mut files = Vec::from_iter(named.map(|file| file.path()).filter(|path| path.is_file()));
        files.sort();
        files.iter().try_for_each(|file| self.add_files(file))
    }

    pub fn finish(self) -> String {
        self.0.finalize().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
    }
}
