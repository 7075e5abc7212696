//! What a model is asked, and how a dump's manifest keeps that.

use anyhow::{Context, Result, ensure};
use layerbisect_dump::{Dump, Request as Described};
use serde::de::DeserializeOwned;
use serde_json::Map;

use super::{Chat, Picture, Video};

#[derive(Clone)]
pub struct Request {
    /// The text of the one user turn, which follows the pictures and the video.
    pub prompt: String,
    /// Whether to skip the chat template.
    pub raw: bool,
    pub slices: bool,
    pub pictures: Vec<Picture>,
    pub video: Option<Video>,
    /// A whole conversation, in place of that one turn.
    pub chat: Option<Chat>,
}

impl Request {
    /// The request that made a dump. `None` if the dump doesn't say, or was written without its pictures.
    pub fn from_dump(dump: &Dump) -> Result<Option<Self>> {
        let Some(manifest) = dump.manifest() else { return Ok(None) };
        let described = &manifest.request;
        let damaged = || format!("the manifest of {} describes no valid request", dump.path().display());
        let chat: Option<Chat> = other_key(described, "messages").with_context(damaged)?;
        let mut video: Option<Video> = other_key(described, "video").with_context(damaged)?;
        let lacks_pictures = described.pictures.is_empty() && !manifest.image_spans.is_empty();
        if lacks_pictures || (described.prompt.is_none() && chat.is_none()) {
            return Ok(None);
        }
        let mut pictures = dump.pictures().iter().map(|path| Picture::open(path)).collect::<Result<Vec<_>>>()?;
        if let Some(video) = &mut video {
            video.frames = pictures.split_off(pictures.len().saturating_sub(video.samples.len()));
            let is_whole = !video.frames.is_empty() && video.frames.len() == video.samples.len();
            ensure!(is_whole && video.group > 0 && video.fps > 0.0, damaged());
        }
        let prompt = described.prompt.clone().unwrap_or_default();
        Ok(Some(Self { prompt, raw: described.raw, slices: !described.no_slices, pictures, video, chat }))
    }

    /// For a manifest. The dump's writer adds the names of the pictures.
    pub fn describe(&self) -> Result<Described> {
        let mut other = Map::new();
        if let Some(chat) = &self.chat {
            other.insert("messages".into(), serde_json::to_value(chat)?);
        }
        if let Some(video) = &self.video {
            other.insert("video".into(), serde_json::to_value(video)?);
        }
        let prompt = self.chat.is_none().then(|| self.prompt.clone());
        Ok(Described { prompt, raw: self.raw, no_slices: !self.slices, other, ..Described::default() })
    }

    pub fn conversation(&self) -> Chat {
        let one_turn = || Chat::one_turn(self.pictures.len(), self.video.iter().len(), &self.prompt);
        self.chat.clone().unwrap_or_else(one_turn)
    }

    /// Another request with the same ids.
    pub fn with_negatives(&self) -> Self {
        let mut other = self.clone();
        let frames = other.video.iter_mut().flat_map(|video| &mut video.frames);
        other.pictures.iter_mut().chain(frames).for_each(|picture| *picture = picture.negative());
        other
    }

    /// The pictures, then the video's frames.
    pub fn all_pictures(&self) -> impl Iterator<Item = &Picture> {
        self.pictures.iter().chain(self.video.iter().flat_map(|video| &video.frames))
    }
}

fn other_key<T: DeserializeOwned>(described: &Described, key: &str) -> serde_json::Result<Option<T>> {
    serde_json::from_value(described.other.get(key).cloned().unwrap_or_default())
}
