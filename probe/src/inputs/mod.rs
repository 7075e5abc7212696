//! From a request to what a model is fed: ids, pixels and positions.

mod chat;
mod jpeg;
mod json_file;
mod layout;
mod llama_cpp;
mod packing;
mod picture;
mod pillow;
mod pixels;
mod positions;
mod processors;
mod request;
mod template;
mod tokenizer;
mod video;
mod watchdog;

pub use chat::Chat;
pub use json_file::read_json;
pub use layout::{Crop, Layout, Slicing};
pub use packing::Packing;
pub use picture::{MAX_PIXELS, Picture};
pub use pixels::{CLIP_STATISTICS, Filter, HALF_STATISTICS, Library, PixelSpec, Statistics};
pub use positions::{Position, PositionScheme, continue_positions, next_position};
pub use processors::{Frames, Pairs, Processor, Slices, Tiles, VideoProcessor, Whole};
pub use request::Request;
pub use template::Template;
pub use tokenizer::Tokenizer;
pub use video::{Sampling, Video};
