//! The flags that say what the model is asked.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use super::values;
use crate::checkpoint::{DEFAULT_PICTURE, DEFAULT_PROMPT};
use crate::geometry::Size;
use crate::inputs::{Picture, Request};

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// One user turn, put through the model's chat template after the pictures
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Feed the prompt as it is, with no template and no start token
    #[arg(long)]
    raw: bool,

    /// A PNG, JPEG, WebP, GIF or PPM picture; can be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,

    /// A picture of one colour
    #[arg(long, value_name = "R,G,B", value_parser = values::colour, allow_hyphen_values = true)]
    solid: Option<[u8; 3]>,

    /// The size of the --solid picture [default: 448x448]
    #[arg(long, value_name = "HxW", value_parser = values::size, requires = "solid", allow_hyphen_values = true)]
    size: Option<Size>,

    /// No picture
    #[arg(long, conflicts_with_all = ["image", "solid"])]
    none: bool,

    /// Keep only the overview of each picture
    #[arg(long)]
    no_slices: bool,

    /// Take the ids, positions, pooled and deepstack rows from this dump, which tests the text layers alone
    #[arg(long, value_name = "DUMP", conflicts_with_all = ["prompt", "raw", "image", "solid", "none", "no_slices"])]
    pub inputs_from: Option<PathBuf>,
}

impl InputArgs {
    /// A suite's case names files relative to the suite. Those on the `common` command line stay as they are.
    pub(super) fn find_own_paths_in(&mut self, folder: &Path, common: &Self) {
        let single = [(&mut self.inputs_from, &common.inputs_from)];
        let own = single.into_iter().filter(|(own, common)| own != common).flat_map(|(own, _)| own);
        own.chain(&mut self.image[common.image.len()..]).for_each(|path| *path = folder.join(&path));
    }

    /// The pictures that the flags name. They are read before the model, so that a wrong path costs no download.
    pub fn pictures(&self) -> Result<Vec<Picture>> {
        let solid = self.solid.map(|colour| Picture::solid(colour, self.size.unwrap_or(Size::square(448))));
        self.image.iter().map(|path| Picture::open(path)).chain(solid).collect()
    }

    pub fn request(&self, mut pictures: Vec<Picture>, has_tower: bool) -> Result<Request> {
        if self.prompt.is_none() {
            let with_picture = has_tower && pictures.is_empty() && !self.none;
            pictures.extend(with_picture.then(|| Picture::decode(DEFAULT_PICTURE)).transpose()?);
            eprintln!("note: using the built-in prompt{}", if with_picture { " and picture" } else { "" });
        }
        let prompt = self.prompt.as_deref().unwrap_or(DEFAULT_PROMPT).to_owned();
        Ok(Request { prompt, raw: self.raw, slices: !self.no_slices, pictures })
    }
}
