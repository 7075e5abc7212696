//! Downloads a model by id into the standard Hugging Face cache, which transformers shares.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hf_hub::Cache;
use hf_hub::api::sync::ApiBuilder;

use super::{INDEX_FILE, SINGLE_FILE};

pub fn is_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name)
}

/// The folder of the model's snapshot. A cached one is used without asking the network.
pub fn fetch(id: &str) -> Result<PathBuf> {
    let cache = cache();
    let snapshot = || Some(cache.model(id.into()).get("config.json")?.parent()?.to_owned());
    if let Some(folder) = snapshot().filter(|folder| is_whole(folder)) {
        return Ok(folder);
    }
    download(id, &cache).and_then(|()| snapshot().context("it has no config.json")).map_err(|error| {
        anyhow::anyhow!(
            "{id} is not a folder, and downloading it failed ({error}). Check the id, or get the model some other \
             way (`hf download {id} --local-dir DIR`) and pass its folder as MODEL"
        )
    })
}

fn cache() -> Cache {
    let from = |name, tail| std::env::var_os(name).map(|folder| Path::new(&folder).join(tail));
    from("HF_HUB_CACHE", "")
        .or_else(|| from("HF_HOME", "hub"))
        .or_else(|| from("XDG_CACHE_HOME", "huggingface/hub"))
        .map_or_else(Cache::default, Cache::new)
}

/// Another program may have cached only part of the model, such as its config.
fn is_whole(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).exists();
    let shards = || {
        let index: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.join(INDEX_FILE)).ok()?).ok()?;
        Some(index["weight_map"].as_object()?.values().all(|shard| shard.as_str().is_some_and(has)))
    };
    let has_tower =
        std::fs::read_to_string(folder.join("config.json")).is_ok_and(|json| json.contains("\"vision_config\""));
    let has_processor = has("processor_config.json") || has("preprocessor_config.json");
    has("tokenizer.json") && (has_processor || !has_tower) && (has(SINGLE_FILE) || shards() == Some(true))
}

fn download(id: &str, cache: &Cache) -> Result<()> {
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(|on| ["1", "true", "on", "yes"].contains(&&*on.to_lowercase())) {
        bail!("HF_HUB_OFFLINE is set");
    }
    let mut api = ApiBuilder::from_cache(cache.clone()).with_progress(std::io::stderr().is_terminal());
    if let Ok(endpoint) = std::env::var("HF_ENDPOINT") {
        api = api.with_endpoint(endpoint);
    }
    if let Ok(token) = std::env::var("HF_TOKEN") {
        api = api.with_token(Some(token));
    }
    let repo = api.build()?.model(id.into());
    let mut files: Vec<String> = repo.info()?.siblings.into_iter().map(|file| file.rfilename).collect();
    files.retain(|file| {
        !file.contains('/') && [".json", ".jinja", ".safetensors"].iter().any(|end| file.ends_with(end))
    });
    // Weights last: once they are there, so is everything else.
    files.sort_by_key(|file| file.ends_with(".safetensors"));
    crate::progress::note(format!("downloading {id} into {}", cache.path().display()));
    files.iter().try_for_each(|file| repo.get(file).map(drop))?;
    Ok(())
}
