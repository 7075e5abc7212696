//! Samples the frames of a video. The rule is the same for every model, and `docs/inputs.md` states it.

mod ffmpeg;
mod gif;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{MAX_PIXELS, Picture};
use crate::checkpoint;

const FRAME_EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "webp", "ppm"];
const MAX_VIDEO_PIXELS: i64 = 4 * MAX_PIXELS;

/// Without its frames, this is a manifest's `video`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Video {
    #[serde(skip)]
    pub frames: Vec<Picture>,
    pub fps: f64,
    /// Frame i was taken at `samples[i] / fps` seconds.
    pub samples: Vec<u64>,
    /// How many frames in a row share one set of image rows.
    pub group: usize,
}

pub struct Sampling {
    pub fps: f64,
    pub max_groups: u64,
    pub largest_group: u64,
}

/// Frames, one every 1 / fps seconds.
trait Source {
    fn count(&self) -> u64;

    /// Samples are asked for in rising order.
    fn frame(&mut self, sample: u64) -> Result<Picture>;
}

impl Video {
    pub fn open(path: &Path, sampling: &Sampling) -> Result<Self> {
        let video = open_source(path, sampling.fps).and_then(|mut source| Self::thin(source.as_mut(), sampling));
        video.with_context(|| format!("cannot use the video {}", path.display()))
    }

    fn thin(source: &mut dyn Source, &Sampling { fps, max_groups, largest_group }: &Sampling) -> Result<Self> {
        let count = source.count();
        ensure!(count > 0, "it has no frames at {fps} a second; check it, or raise --fps");
        let group = count.div_ceil(max_groups).min(largest_group);
        let kept = count.min(max_groups * group);
        let middle_of_share = |index| (u128::from(2 * index + 1) * u128::from(count) / u128::from(2 * kept)) as u64;
        let samples: Vec<u64> = (0..kept).map(middle_of_share).collect();

        let mut frames: Vec<Picture> = Vec::new();
        for &sample in &samples {
            let frame = source.frame(sample)?;
            ensure!(frames.first().is_none_or(|first| first.size() == frame.size()), "its frames differ in size");
            ensure!(
                kept as i64 * frame.size().area() <= MAX_VIDEO_PIXELS,
                "its {kept} frames have more than {MAX_VIDEO_PIXELS} pixels; lower --max-frames"
            );
            frames.push(frame);
        }
        Ok(Self { frames, fps, samples, group: group as usize })
    }

    pub fn seconds(&self, frame: usize) -> f64 {
        self.samples[frame] as f64 / self.fps
    }
}

fn open_source(path: &Path, fps: f64) -> Result<Box<dyn Source>> {
    if path.is_dir() {
        return Ok(Box::new(frame_files(path)?));
    }
    Ok(match checkpoint::map(path)? {
        file if file.starts_with(b"GIF8") => Box::new(gif::Gif::open(file, fps)?),
        _ => Box::new(ffmpeg::Ffmpeg::open(path, fps)?),
    })
}

impl Source for Vec<PathBuf> {
    fn count(&self) -> u64 {
        self.len() as u64
    }

    fn frame(&mut self, sample: u64) -> Result<Picture> {
        Picture::open(&self[sample as usize])
    }
}

fn frame_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|path| {
        let is_frame =
            |extension| FRAME_EXTENSIONS.iter().any(|known| std::ffi::OsStr::eq_ignore_ascii_case(extension, known));
        path.extension().is_some_and(is_frame) && !name(path).starts_with('.')
    });
    files.sort_by_cached_key(|path| (with_padded_numbers(&name(path)), name(path)));
    Ok(files)
}

/// Makes `f2` sort before `f10`.
fn with_padded_numbers(name: &str) -> Vec<u8> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let zeros = |run: &[u8]| if run[0].is_ascii_digit() { 20_usize.saturating_sub(run.len()) } else { 0 };
    runs.flat_map(|run| std::iter::repeat_n(b'0', zeros(run)).chain(run.iter().copied())).collect()
}
