//! JSON files that people write by hand, as their editors and shells save them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::checkpoint;

/// Room for a request with some dozens of photos as data URLs.
const MAX_BYTES: usize = 256 << 20;

pub fn read_json(path: &Path) -> Result<Value> {
    let bytes = checkpoint::map(path)?;
    ensure!(bytes.len() <= MAX_BYTES, "{} is larger than the limit of {} MB", path.display(), MAX_BYTES >> 20);
    serde_json::from_str(&layerbisect_dump::decode_text(bytes))
        .with_context(|| format!("{} is not valid JSON", path.display()))
}
