//! Typed access to a JSON settings file, with errors that name the file and the key.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Far above any real width or count, and low enough that products of a few sizes cannot overflow.
const MAX_SIZE: i64 = 1 << 20;

#[derive(Clone)]
pub struct Config {
    file: String,
    prefix: String,
    value: Value,
}

impl Config {
    pub fn parse(file: String, bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let value: Value = serde_json::from_slice(bytes).with_context(|| format!("{file} is not valid JSON"))?;
        ensure!(value.is_object(), "{file} must hold a JSON object");
        Ok(Self { file, prefix: String::new(), value })
    }

    /// The settings under `key`, which are empty if it is absent.
    pub fn section(&self, key: &str) -> Self {
        Self { file: self.file.clone(), prefix: format!("{}{key}.", self.prefix), value: self.value[key].clone() }
    }

    pub fn of_text_model(&self) -> Self {
        if self.has("text_config") { self.section("text_config") } else { self.clone() }
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value[key].is_null()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde::Deserialize::deserialize(&self.value[key]).map_err(|error| self.invalid(key, error))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(key, "it is missing"))
    }

    /// A width or a count.
    pub fn size(&self, key: &str, default: i64) -> Result<i64> {
        let size = self.or(key, default)?;
        self.check(key, (1..=MAX_SIZE).contains(&size), format!("{size} is not between 1 and {MAX_SIZE}"))?;
        Ok(size)
    }

    pub fn check(&self, key: &str, holds: bool, problem: impl std::fmt::Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.invalid(key, problem)) }
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: cannot use `{}{key}`: {problem}", self.file, self.prefix)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.value.as_object().into_iter().flatten()
    }
}
