//! The user's request as a server takes it, and the same with other pictures.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::inputs::{Picture, Request};

/// The tile of many towers. A larger picture would only take longer.
const SIDE: u32 = 512;

/// A square of smooth colours, which every way of resizing leaves alike.
pub fn with_own_picture() -> Request {
    let ramp = |place: u32| (40 + place * 176 / SIDE) as u8;
    let picture = Picture::from_pixels(RgbImage::from_fn(SIDE, SIDE, |x, y| Rgb([ramp(x), 40, ramp(y) / 2])));
    let prompt = "Describe the colours of this picture.".into();
    Request { prompt, raw: false, slices: true, pictures: vec![picture], video: None, chat: None }
}

/// OpenAI's form: pictures are data URLs, a message of text alone is a string, and a tool's arguments are JSON text.
pub fn as_sent(request: &Request) -> Result<Value> {
    let (chat, mut pictures) = (request.conversation(), request.pictures.iter());
    let mut messages = Value::from(chat.messages);
    for message in messages.as_array_mut().into_iter().flatten() {
        for part in message["content"].as_array_mut().into_iter().flatten().filter(|part| part["type"] == "image") {
            let Some(picture) = pictures.next() else { break };
            let kind = if picture.extension == "jpg" { "jpeg" } else { picture.extension };
            let url = format!("data:image/{kind};base64,{}", STANDARD.encode(picture.file()?));
            *part = json!({"type": "image_url", "image_url": {"url": url}});
        }
        if let Some([only]) = message["content"].as_array().map(Vec::as_slice)
            && only["type"] == "text"
        {
            message["content"] = only["text"].clone();
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
        }
    }
    let mut sent = json!({"messages": messages});
    if let Some(tools) = chat.tools {
        sent["tools"] = tools.into();
    }
    if let Some(variables) = chat.chat_template_kwargs.filter(|variables| !variables.is_empty()) {
        sent["chat_template_kwargs"] = variables.into();
    }
    Ok(sent)
}
