//! layerbisect's dump format: a folder with one file for each tapped tensor, and an optional manifest.
//!
//! [`DumpWriter`] streams a dump to disk and [`Dump`] maps one. `docs/dump-format.md` is the specification.

#[cfg(target_endian = "big")]
compile_error!("dumps are little-endian and are used in place, so big-endian machines are not supported");

mod dumpers;
mod error;
mod folder;
mod import;
mod manifest;
mod name_map;
mod positions;
mod precision;
mod ranks;
mod reader;
mod scan;
mod side;
mod table;
mod tap;
mod tap_set;
mod tensor;
mod text;
pub mod words;
mod writer;

pub use error::{Error, Result};
pub use import::log::{Excerpt, Shown};
pub use manifest::{ArgmaxFloor, Floor, ImageSpan, Manifest, Request, RowFloor, Spread};
pub use name_map::NameMap;
pub use precision::Precision;
pub use reader::Dump;
pub use scan::Copies;
pub use side::{TOP_K, TopK};
pub use tap::{Part, Site, Stage, Tap};
pub use tap_set::TapSet;
pub use tensor::{Dtype, Tensor};
pub use text::decode as decode_text;
pub use writer::DumpWriter;
