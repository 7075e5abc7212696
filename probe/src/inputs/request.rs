use anyhow::Result;
use layerbisect_dump::Dump;
use serde_json::{Value, json};

use super::Picture;

/// One user turn: pictures, then text.
#[derive(Clone)]
pub struct Request {
    pub prompt: String,
    /// Whether to skip the chat template.
    pub raw: bool,
    pub slices: bool,
    pub pictures: Vec<Picture>,
}

impl Request {
    /// What made a dump, if its manifest says.
    pub fn from_dump(dump: &Dump) -> Result<Option<Self>> {
        let Some(request) = dump.manifest().map(|manifest| &manifest.request) else { return Ok(None) };
        let pictures = dump.pictures().iter().map(|path| Picture::open(path)).collect::<Result<_>>()?;
        Ok(request.prompt.clone().map(|prompt| Self { prompt, raw: request.raw, slices: !request.no_slices, pictures }))
    }

    /// A vision model's template takes a list of parts, and a text model's a string.
    pub fn messages(&self, in_parts: bool) -> Value {
        let pictures = self.pictures.iter().map(|_| json!({"type": "image"}));
        let parts: Value = pictures.chain([json!({"type": "text", "text": self.prompt})]).collect();
        json!([{"role": "user", "content": if in_parts { parts } else { json!(self.prompt) }}])
    }
}
