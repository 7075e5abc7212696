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
    /// A vision model's template takes a list of parts, and a text model's a string.
    pub fn messages(&self, in_parts: bool) -> Value {
        let pictures = self.pictures.iter().map(|_| json!({"type": "image"}));
        let parts: Value = pictures.chain([json!({"type": "text", "text": self.prompt})]).collect();
        json!([{"role": "user", "content": if in_parts { parts } else { json!(self.prompt) }}])
    }
}
