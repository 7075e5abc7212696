//! The two backends of `--explain`: our own forward for our own families, and transformers for any model.

pub mod native;
pub mod worker;
