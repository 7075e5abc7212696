//! Keeps references from one run to the next. They hold prompts and pictures, so only their owner can read them.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tempfile::TempDir;

const VARIABLE: &str = "LAYERBISECT_CACHE";

/// Every folder that the cache makes starts with one of these, and it removes no other.
const KEPT: &str = "reference-";
const AT_WORK: &str = "unfinished-";

/// A folder that has been at work for this long was left by a run that was killed.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

pub struct Cache {
    folder: PathBuf,
    /// In bytes.
    limit: u64,
}

struct Entry {
    path: PathBuf,
    used: SystemTime,
    bytes: u64,
}

impl Cache {
    pub fn open(limit: u64) -> Result<Self> {
        let given = std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let root = given.or_else(|| Some(dirs::cache_dir()?.join("layerbisect")));
        let folder = root.with_context(|| format!("there is no home folder; set {VARIABLE}"))?.join("references");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))).with_context(|| {
            format!("cannot keep references in {}; set {VARIABLE} to another folder", folder.display())
        })?;
        Ok(Self { folder, limit })
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// The reference with this key, if it is there. It then counts as just used.
    pub fn find(&self, key: &str) -> Option<PathBuf> {
        let path = self.place(key);
        File::open(&path).and_then(|folder| folder.set_modified(SystemTime::now())).ok().map(|()| path)
    }

    /// A folder that goes when it is dropped.
    pub fn workspace(&self) -> Result<TempDir> {
        let made = tempfile::Builder::new().prefix(AT_WORK).tempdir_in(&self.folder);
        made.with_context(|| format!("cannot write in {}; set {VARIABLE} to another folder", self.folder.display()))
    }

    /// Moves a finished dump in, in place of any with that key.
    pub fn keep(&self, key: &str, dump: &Path) -> Result<PathBuf> {
        let (path, replaced) = (self.place(key), self.workspace()?);
        _ = fs::rename(&path, replaced.path().join("replaced"));
        // Another run may have made the same one meanwhile.
        match fs::rename(dump, &path) {
            Err(error) if !path.is_dir() => Err(error).with_context(|| format!("cannot make {}", path.display())),
            _ => Ok(path),
        }
    }

    /// Removes the references that were used longest ago, until the rest are within the limit.
    pub fn trim(&self) {
        let is_abandoned = |entry: &Entry| entry.used.elapsed().is_ok_and(|age| age > ABANDONED);
        let mut removed = Vec::from_iter(self.entries(AT_WORK).into_iter().filter(is_abandoned));
        let mut kept = self.entries(KEPT);
        kept.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        while kept.iter().map(|entry| entry.bytes).sum::<u64>() > self.limit {
            removed.extend(kept.pop());
        }
        removed.iter().for_each(|entry| _ = fs::remove_dir_all(&entry.path));
    }

    /// Gives the number of bytes that it has removed.
    pub fn clear(&self) -> Result<u64> {
        let remove = |Entry { path, bytes, .. }| {
            fs::remove_dir_all(&path).map(|()| bytes).with_context(|| format!("cannot remove {}", path.display()))
        };
        [KEPT, AT_WORK].into_iter().flat_map(|prefix| self.entries(prefix)).map(remove).sum()
    }

    fn place(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{KEPT}{key}"))
    }

    fn entries(&self, prefix: &str) -> Vec<Entry> {
        let listed = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
        let entry = |found: fs::DirEntry| {
            let is_ours = found.file_name().to_str()?.starts_with(prefix) && found.file_type().ok()?.is_dir();
            let bytes = listed(&found.path()).filter_map(|file| Some(file.metadata().ok()?.len())).sum();
            is_ours.then_some(Entry { path: found.path(), used: found.metadata().ok()?.modified().ok()?, bytes })
        };
        listed(&self.folder).filter_map(entry).collect()
    }
}
