//! A conversation: one user turn, or an OpenAI-style chat request.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Picture, read_json};

/// As a manifest keeps it. Each message's content is a list of parts: texts, `{"type": "image"}` or a video.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Map<String, Value>>,
    pub tools: Option<Vec<Value>>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

impl Chat {
    pub fn one_turn(pictures: usize, videos: usize, text: &str) -> Self {
        let media = [vec![json!({"type": "image"}); pictures], vec![json!({"type": "video"}); videos]].concat();
        let parts = media.into_iter().chain([text_part(text)]).collect();
        let turn = Map::from_iter([("role".into(), json!("user")), ("content".into(), parts)]);
        Self { messages: vec![turn], ..Self::default() }
    }

    /// The conversation, and its pictures in the order of their parts.
    pub fn read(path: &Path) -> Result<(Self, Vec<Picture>)> {
        let (file, request) = (path.display(), read_json(path)?);
        let wanted =
            || format!(r#"{file} wants {{"messages": [...]}} with at least one message, and any "tools" as a list"#);
        let request = if request.is_object() { request } else { json!({"messages": request}) };
        let mut chat = Self::deserialize(request).with_context(wanted)?;
        ensure!(!chat.messages.is_empty(), wanted());
        chat.tools.take_if(|tools| tools.is_empty());
        chat.chat_template_kwargs.get_or_insert_default();

        let (folder, mut pictures) = (path.parent().unwrap_or(path), Vec::new());
        for (index, message) in chat.messages.iter_mut().enumerate() {
            normalise(message, folder, &mut pictures).with_context(|| format!("{file}: messages[{index}]"))?;
        }
        Ok((chat, pictures))
    }

    /// For a template that takes strings: each message's parts joined by newlines, with these marks for the media.
    pub fn with_string_content(mut self, picture: &str, video: &str) -> Self {
        for content in self.messages.iter_mut().filter_map(|message| message.get_mut("content")) {
            let texts = content.as_array().into_iter().flatten().map(|part| match part["type"].as_str() {
                Some("image") => picture,
                Some("video") => video,
                _ => part["text"].as_str().unwrap_or_default(),
            });
            *content = texts.collect::<Vec<_>>().join("\n").into();
        }
        self
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Brings a message into the form that templates expect, and takes its pictures out.
fn normalise(message: &mut Map<String, Value>, folder: &Path, pictures: &mut Vec<Picture>) -> Result<()> {
    ensure!(message.get("role").is_some_and(Value::is_string), r#"it has no "role""#);
    message.retain(|_, value| !value.is_null());
    let parts = match message.get("content") {
        Some(Value::Array(parts)) if !parts.is_empty() => parts.clone(),
        Some(Value::Array(_)) | None => vec![text_part("")],
        Some(text) => vec![json!({"type": "text", "text": text})],
    };
    let plain = |part: Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("image_url" | "image" | "input_image"), _) => {
            pictures.push(open_picture(&part, folder)?);
            Ok(json!({"type": "image"}))
        }
        (Some("text" | "input_text"), Some(text)) => Ok(text_part(text)),
        _ => bail!(r#"its content must be text, or a list of "text" and "image_url" parts"#),
    };
    message.insert("content".into(), parts.into_iter().map(plain).collect::<Result<_>>()?);
    message.get_mut("tool_calls").map_or(Ok(()), parse_arguments).context("it has a malformed tool call")
}

/// The API sends a call's arguments as JSON text, but templates expect an object.
fn parse_arguments(calls: &mut Value) -> Result<()> {
    for call in calls.as_array_mut().context(r#""tool_calls" must be a list"#)? {
        let function = call.get_mut("function").and_then(Value::as_object_mut).context(r#"it has no "function""#)?;
        let arguments = function.entry("arguments").or_insert(Value::Null);
        match arguments.as_str() {
            Some(text) if !text.is_empty() => *arguments = serde_json::from_str(text)?,
            None if !arguments.is_null() => {}
            _ => *arguments = json!({}),
        }
    }
    Ok(())
}

fn open_picture(part: &Value, folder: &Path) -> Result<Picture> {
    let source = ["image_url", "image", "url", "path"].into_iter().find_map(|key| part.get(key));
    let source = source.and_then(|source| source.get("url").unwrap_or(source).as_str());
    let source = source.context("a picture wants a local path or a data URL")?;
    if let Some((_, data)) = source.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
        let digits = data.replace(|c: char| c == '=' || c.is_ascii_whitespace(), "");
        let file = STANDARD_NO_PAD.decode(digits).context("it has a broken data URL")?;
        return Picture::decode(&file).context("cannot use the picture in its data URL");
    }
    if let Some(path) = source.strip_prefix("file://") {
        return Picture::open(&folder.join(&*percent_encoding::percent_decode_str(path).decode_utf8_lossy()));
    }
    let is_local = !source.starts_with("data:") && !source.contains("://");
    ensure!(is_local, "pictures are not downloaded; give a local path or a base64 data URL");
    Picture::open(&folder.join(source))
}
