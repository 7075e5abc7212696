//! Parsers for the flags' values. Each message names its flag, since clap shows it as the reason.

use std::time::Duration;

use tch::Device;

use crate::geometry::Size;
use crate::inputs::MAX_PIXELS;

pub fn chunk(text: &str) -> Result<usize, &'static str> {
    text.parse::<u32>().map(|rows| rows as usize).map_err(|_| "--chunk wants a row count (0: one call)")
}

pub fn steps(text: &str) -> Result<usize, &'static str> {
    text.parse::<u32>().map(|steps| steps as usize).map_err(|_| "--decode wants a number of steps")
}

pub fn requests(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|count| (1..=100_000).contains(count)).ok_or("--repeat wants a number from 1 to 100000")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it wants a number of seconds from 0 to 10000000")
}

pub fn gigabytes(text: &str) -> Result<u64, &'static str> {
    let size = text.parse().ok().filter(|size: &f64| (0.0..=1e6).contains(size));
    size.map(|size| (size * 1e9) as u64).ok_or("--cache-limit wants a number of gigabytes, such as 10 or 0.5")
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.001..=1000.0).contains(rate));
    rate.ok_or("--fps wants a number of frames per second from 0.001 to 1000")
}

pub fn frames(text: &str) -> Result<u64, &'static str> {
    text.parse()
        .ok()
        .filter(|count| (1..=100_000).contains(count))
        .ok_or("--max-frames wants a number from 1 to 100000")
}

pub fn colour(text: &str) -> Result<[u8; 3], &'static str> {
    let channels: Option<Vec<u8>> = text.split(',').map(|channel| channel.trim().parse().ok()).collect();
    channels.and_then(|channels| channels.try_into().ok()).ok_or("--solid wants R,G,B, each from 0 to 255")
}

pub fn size(text: &str) -> Result<Size, String> {
    let edge = |text: &str| text.trim().parse::<i32>().ok().filter(|&edge| edge > 0).map(i64::from);
    let size = text.split_once(['x', 'X']).and_then(|(height, width)| Some(Size::new(edge(height)?, edge(width)?)));
    size.filter(|size| size.area() <= MAX_PIXELS).ok_or(format!("--size wants HxW, of at most {MAX_PIXELS} pixels"))
}

pub fn device(text: &str) -> Result<Device, &'static str> {
    match text {
        "cpu" => Ok(Device::Cpu),
        "mps" => Ok(Device::Mps),
        "cuda" => Ok(Device::Cuda(0)),
        _ => {
            let index = text.strip_prefix("cuda:").and_then(|index| index.parse::<u8>().ok());
            index.map(|index| Device::Cuda(index.into())).ok_or("--device wants cpu, cuda, cuda:N or mps")
        }
    }
}
