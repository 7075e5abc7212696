//! The flags that say what the model is asked.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use super::values;
use crate::checkpoint::{DEFAULT_PICTURE, DEFAULT_PROMPT};
use crate::geometry::Size;
use crate::inputs::{Chat, Picture, Request, Sampling, Video};
use crate::models::Model;
use crate::progress::note;

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// One user turn, put through the model's chat template after the pictures
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Feed the prompt as it is, with no template and no start token
    #[arg(long)]
    raw: bool,

    /// A PNG, JPEG, WebP, GIF, PPM, BMP or TIFF picture; can be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,

    /// A picture of one colour
    #[arg(long, value_name = "R,G,B", value_parser = values::colour, allow_hyphen_values = true)]
    solid: Option<[u8; 3]>,

    /// The size of the --solid picture [default: 448x448]
    #[arg(long, value_name = "HxW", value_parser = values::size, allow_hyphen_values = true)]
    size: Option<Size>,

    /// A folder of frames, a GIF, or any file that ffmpeg reads
    #[arg(long, value_name = "FILE")]
    pub video: Option<PathBuf>,

    /// Frames to take from each second of --video [default: 1]
    #[arg(long, value_name = "RATE", value_parser = values::rate, allow_hyphen_values = true)]
    fps: Option<f64>,

    /// Thin --video evenly to this many frames [default: 32]
    #[arg(long, value_name = "N", value_parser = values::frames, allow_hyphen_values = true)]
    max_frames: Option<u64>,

    /// An OpenAI-style chat request
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "raw", "none", "image", "solid", "video"])]
    pub messages: Option<PathBuf>,

    /// No picture
    #[arg(long, conflicts_with_all = ["image", "solid", "video"])]
    pub none: bool,

    /// Keep only the overview of each picture
    #[arg(long)]
    pub no_slices: bool,

    /// Take the ids, positions, pooled and deepstack rows from this dump, which tests the text layers alone
    #[arg(long, value_name = "DUMP", conflicts_with_all = ["prompt", "raw", "image", "solid", "video", "messages", "none"])]
    pub inputs_from: Option<PathBuf>,
}

impl InputArgs {
    /// A suite's case names files relative to the suite. Those on the `common` command line stay as they are.
    pub(super) fn find_own_paths_in(&mut self, folder: &Path, common: &Self) {
        let single = [
            (&mut self.video, &common.video),
            (&mut self.messages, &common.messages),
            (&mut self.inputs_from, &common.inputs_from),
        ];
        let own = single.into_iter().filter(|(own, common)| own != common).flat_map(|(own, _)| own);
        own.chain(&mut self.image[common.image.len()..]).for_each(|path| *path = folder.join(&path));
    }

    /// Whether they say what the model is asked.
    pub fn are_given(&self) -> bool {
        self.has_text() || !self.files().is_empty() || self.solid.is_some() || self.none || self.raw
    }

    pub fn has_text(&self) -> bool {
        self.prompt.is_some() || self.messages.is_some()
    }

    pub fn files(&self) -> Vec<&Path> {
        let others = [&self.video, &self.messages, &self.inputs_from].into_iter().flatten();
        self.image.iter().chain(others).map(PathBuf::as_path).collect()
    }

    /// The same flags for `reference`.
    pub fn flags(&self) -> Vec<String> {
        let shown = |path: &PathBuf| path.display().to_string();
        let mut values = vec![
            ("--prompt", self.prompt.clone()),
            ("--solid", self.solid.map(|[red, green, blue]| format!("{red},{green},{blue}"))),
            ("--size", self.size.map(|size| format!("{}x{}", size.height, size.width))),
            ("--fps", self.fps.map(|rate| rate.to_string())),
            ("--max-frames", self.max_frames.map(|count| count.to_string())),
            ("--video", self.video.as_ref().map(shown)),
            ("--messages", self.messages.as_ref().map(shown)),
            ("--inputs-from", self.inputs_from.as_ref().map(shown)),
        ];
        values.extend(self.image.iter().map(|image| ("--image", Some(shown(image)))));
        let joined = |(flag, value): (&str, Option<String>)| Some(format!("{flag}={}", value?));
        let switches = [("--raw", self.raw), ("--none", self.none), ("--no-slices", self.no_slices)];
        let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into());
        values.into_iter().filter_map(joined).chain(switches).collect()
    }

    /// What can be read before the model is, so that a wrong path costs no download.
    pub fn read(&self) -> Result<Request> {
        // Not clap's `requires`: in a suite, the case may bring the other flag.
        ensure!(self.size.is_none() || self.solid.is_some(), "--size needs --solid");
        ensure!(self.fps.is_none() || self.video.is_some(), "--fps needs --video");
        ensure!(self.max_frames.is_none() || self.video.is_some(), "--max-frames needs --video");
        let (chat, pictures) = match &self.messages {
            Some(path) => Chat::read(path).map(|(chat, pictures)| (Some(chat), pictures))?,
            None => {
                let solid = self.solid.map(|colour| Ok(Picture::solid(colour, self.size.unwrap_or(Size::square(448)))));
                (None, self.image.iter().map(|path| Picture::open(path)).chain(solid).collect::<Result<_>>()?)
            }
        };
        let prompt = self.prompt.as_deref().unwrap_or(DEFAULT_PROMPT).to_owned();
        Ok(Request { prompt, raw: self.raw, slices: !self.no_slices, pictures, video: None, chat })
    }

    /// Adds what depends on the model: the video's frames and the built-in picture.
    pub fn complete(&self, mut request: Request, model: &Model) -> Result<Request> {
        if let Some(path) = &self.video {
            let largest_group = model.video_processor()?.1.largest_group();
            let (fps, max_groups) = (self.fps.unwrap_or(1.0), self.max_frames.unwrap_or(32));
            request.video = Some(Video::open(path, &Sampling { fps, max_groups, largest_group })?);
        }
        if !self.has_text() {
            let with_picture = model.vision.is_some() && request.all_pictures().next().is_none() && !self.none;
            request.pictures.extend(with_picture.then(|| Picture::decode(DEFAULT_PICTURE)).transpose()?);
            note(format!("using the built-in prompt{}", if with_picture { " and picture" } else { "" }));
        }
        Ok(request)
    }
}
