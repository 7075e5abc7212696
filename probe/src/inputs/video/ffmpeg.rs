//! Any other video, as a stream of PPM frames from ffmpeg.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use image::codecs::pnm::PnmDecoder;
use image::{DynamicImage, ImageDecoder, RgbImage};
use tempfile::NamedTempFile;

use super::Source;
use crate::inputs::Picture;
use crate::inputs::picture::check_size;

pub struct Ffmpeg {
    count: u64,
    stream: Stream,
}

struct Stream {
    process: Child,
    frames: BufReader<ChildStdout>,
    /// A file, since a pipe that nobody reads would fill and stop ffmpeg.
    log: NamedTempFile,
    taken: u64,
}

impl Ffmpeg {
    /// Decoding twice, first to count, costs less than holding every frame of a long video.
    pub fn open(path: &Path, fps: f64) -> Result<Self> {
        let mut counting = Stream::start(path, fps)?;
        while counting.next()?.is_some() {}
        Ok(Self { count: counting.taken, stream: Stream::start(path, fps)? })
    }
}

impl Source for Ffmpeg {
    fn count(&self) -> u64 {
        self.count
    }

    fn frame(&mut self, sample: u64) -> Result<Picture> {
        loop {
            let frame = self.stream.next()?.context("it changed while it was read")?;
            if self.stream.taken > sample {
                return Ok(Picture::from_pixels(frame));
            }
        }
    }
}

impl Stream {
    fn start(path: &Path, fps: f64) -> Result<Self> {
        // Only files: a playlist could otherwise name addresses on the network.
        let (mut input, log) = (OsString::from("file:"), NamedTempFile::new()?);
        input.push(path);
        let mut process = Command::new("ffmpeg")
            .args(["-nostdin", "-v", "error", "-protocol_whitelist", "file", "-i"])
            .arg(input)
            .args(["-map", "0:v:0", "-vf", &format!("fps={fps}:round=up")])
            .args(["-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe", "-"])
            .stdout(Stdio::piped())
            .stderr(log.reopen()?)
            .spawn()
            .context("only ffmpeg can decode it; install that, or give a GIF or a folder of frames")?;
        let frames = BufReader::new(process.stdout.take().context("ffmpeg has no output")?);
        Ok(Self { process, frames, log, taken: 0 })
    }

    fn next(&mut self) -> Result<Option<RgbImage>> {
        if self.frames.fill_buf()?.is_empty() {
            let (status, mut problem) = (self.process.wait()?, String::new());
            _ = BufReader::new(self.log.as_file().take(1000)).read_line(&mut problem);
            ensure!(status.success(), "ffmpeg cannot decode it: {}", problem.trim());
            return Ok(None);
        }
        let decoder = PnmDecoder::new(&mut self.frames)?;
        check_size(decoder.dimensions().1, decoder.dimensions().0)?;
        self.taken += 1;
        Ok(Some(DynamicImage::from_decoder(decoder).context("ffmpeg stopped within a frame")?.into_rgb8()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
