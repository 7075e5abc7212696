//! Writes the report files.

use std::fs::{File, create_dir_all};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Who may read a file that is new.
#[derive(Clone, Copy)]
pub(super) enum Access {
    /// For the page, which holds the prompt and the pictures as a dump does.
    Owner = 0o600,
    /// What the umask allows: CI systems often collect results as another user.
    Usual = 0o666,
}

/// Writes in place, so that a job summary's file and /dev/stdout work too.
pub(super) fn write(flag: &str, path: Option<&Path>, access: Access, render: impl FnOnce() -> String) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    let text = render();
    let write = || {
        path.parent().map(create_dir_all).transpose()?;
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(access as u32)
            .open(path)?
            .write_all(text.as_bytes())
    };
    write().with_context(|| format!("{flag} {}", path.display()))
}
