//! Downloads a model by id into the standard Hugging Face cache, which transformers shares.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use hf_hub::api::sync::ApiBuilder;
use hf_hub::{Cache, Repo, RepoType};

use super::{INDEX_FILE, SINGLE_FILE, environment};

pub fn is_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name)
}

/// The commit, if the folder is a snapshot in the cache.
pub fn commit_of(folder: &Path) -> Option<String> {
    let name = folder.file_name()?.to_str().filter(|name| is_commit(name))?;
    folder.parent()?.ends_with("snapshots").then(|| name.to_owned())
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

/// The folder of the model's snapshot. A cached one is used without asking the network.
pub fn fetch(id: &str, revision: Option<&str>) -> Result<PathBuf> {
    let (cache, wanted) = (Cache::new(environment::cache()), revision.unwrap_or("main"));
    let is_name = |part: &str| !matches!(part, "" | "." | "..");
    ensure!(wanted.split('/').all(is_name), "--revision wants a branch, a tag or a commit");
    let root = cache.path().join(Repo::model(id.into()).folder_name());
    let named = std::fs::read_to_string(root.join("refs").join(wanted));
    let cached = Some(named.as_deref().unwrap_or(wanted).trim()).filter(|commit| is_commit(commit));
    if let Some(folder) = cached.map(|commit| root.join("snapshots").join(commit)).filter(|folder| is_whole(folder)) {
        return Ok(folder);
    }
    download(id, wanted, &cache, &root).map_err(|error| {
        let flag = revision.map(|revision| format!(" --revision {revision}")).unwrap_or_default();
        anyhow!(
            "{id} is not a folder, and downloading it failed ({error}). Check the id, or get the model some other \
             way (`hf download {id}{flag} --local-dir DIR`) and pass its folder as MODEL"
        )
    })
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
    has("config.json")
        && has("tokenizer.json")
        && (has_processor || !has_tower)
        && (has(SINGLE_FILE) || shards() == Some(true))
}

/// `root` is the model's folder in the cache.
fn download(id: &str, revision: &str, cache: &Cache, root: &Path) -> Result<PathBuf> {
    ensure!(!environment::is_offline(), "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set");
    let endpoint = environment::endpoint();
    let api = ApiBuilder::from_cache(cache.clone())
        .with_progress(std::io::stderr().is_terminal())
        .with_endpoint(endpoint.clone())
        .with_token(environment::token());
    let api = environment::with_proxy_for(&endpoint, || api.build())?;
    let at = |revision: &str| Repo::with_revision(id.into(), RepoType::Model, revision.into());
    let info = api.repo(at(revision)).info()?;
    ensure!(is_commit(&info.sha), "the hub gave no commit");
    let mut files: Vec<String> = info.siblings.into_iter().map(|file| file.rfilename).collect();
    ensure!(files.iter().any(|file| file == "config.json"), "it has no config.json");
    let folder = root.join("snapshots").join(&info.sha);
    files.retain(|file| {
        let is_wanted = [".json", ".jinja", ".safetensors"].iter().any(|end| file.ends_with(end));
        is_wanted && !file.contains('/') && !folder.join(file).exists()
    });
    // Weights last: once they are there, so is everything else.
    files.sort_by_key(|file| file.ends_with(".safetensors"));
    crate::progress::note(format!("downloading {id} into {}", cache.path().display()));
    // By the commit, since a branch may move between two files.
    files.iter().try_for_each(|file| api.repo(at(&info.sha)).download(file).map(drop))?;
    _ = std::fs::remove_file(root.join("refs").join(&info.sha));
    if revision != info.sha {
        cache.repo(at(revision)).create_ref(&info.sha)?;
    }
    Ok(folder)
}
