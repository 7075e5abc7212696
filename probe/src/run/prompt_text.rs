//! The prompt's text: the template, then each picture's and the video's text in place of its mark.

use anyhow::{Result, ensure};

use super::prompt::View;
use crate::inputs::{Chat, Processor, Request, VideoProcessor};
use crate::models::{Model, Turns, Vision};

pub(super) fn tokenise(model: &Model, request: &Request, views: &[View]) -> Result<Vec<i64>> {
    let vision = model.vision.as_ref();
    let mut text = match request.raw {
        true => vision.map_or_else(String::new, |vision| lacking_placeholders(vision, request)) + &request.prompt,
        false => model.template.render(&for_template(vision, request.conversation()))?,
    };
    let Some(vision) = vision else { return model.tokenizer.encode(&text, false) };

    let (pictures, frames) = views.split_at(views.partition_point(|view| !view.is_video));
    if let Some(video) = vision.video.as_ref().filter(|_| !frames.is_empty()) {
        text = expand_video(video.processor.as_ref(), &text, frames, vision.processor.mark())?;
    }
    text = expand_pictures(vision.processor.as_ref(), text, pictures)?;
    // transformers' processors let the tokenizer add its special tokens unless the template has begun with one.
    let begun = model.tokenizer.special_tokens().get("bos_token").is_some_and(|bos| text.starts_with(bos));
    model.tokenizer.encode(&text, !request.raw && (vision.turns != Turns::Parts || !begun))
}

fn for_template(vision: Option<&Vision>, mut chat: Chat) -> Chat {
    let Some(vision) = vision else { return chat.with_string_content("", "") };
    let Turns::Strings { can_think } = vision.turns else { return chat };
    if can_think {
        chat.chat_template_kwargs.get_or_insert_default().entry("enable_thinking").or_insert(false.into());
    }
    chat.with_string_content(vision.processor.mark(), vision.video.as_ref().map_or("", |video| video.processor.mark()))
}

/// What goes in front of a raw prompt that doesn't place all its pictures, or its video.
fn lacking_placeholders(vision: &Vision, request: &Request) -> String {
    let lacking = |count: usize, mark: &str| count.saturating_sub(request.prompt.matches(mark).count());
    let pictures = vision.processor.placeholder().repeat(lacking(request.pictures.len(), vision.processor.mark()));
    let video = vision.video.as_ref().map(|video| &video.processor);
    let video = video.map(|video| video.placeholder().repeat(lacking(request.video.iter().len(), video.mark())));
    pictures + &video.unwrap_or_default()
}

fn expand_video(processor: &dyn VideoProcessor, text: &str, frames: &[View], picture_mark: &str) -> Result<String> {
    let mark = processor.mark();
    // Each group of frames brings its own markers.
    let text = text.replace(&processor.placeholder(), mark);
    let pieces: Vec<&str> = text.split(mark).collect();
    ensure!(pieces.len() == 2, "the prompt holds {mark} {} times for one --video", pieces.len() - 1);
    ensure!(!pieces[1].contains(picture_mark), "--video must follow the pictures; put {mark} after them in the prompt");
    Ok(pieces.join(&frames.iter().map(|view| view.text.as_str()).collect::<String>()))
}

fn expand_pictures(processor: &dyn Processor, text: String, pictures: &[View]) -> Result<String> {
    let (mark, count) = (processor.mark(), pictures.len());
    // A mark that is no token of its own is plain text where there is no picture.
    if count == 0 && mark != processor.pad() {
        return Ok(text);
    }
    let marks = text.matches(mark).count();
    ensure!(
        marks == count,
        "the prompt holds {mark} {marks} times for {count} pictures; that text stands for a picture"
    );
    let expansions = pictures.iter().map(|view| view.text.as_str()).chain([""]);
    Ok(text.split(mark).zip(expansions).flat_map(|(text, picture)| [text, picture]).collect())
}
