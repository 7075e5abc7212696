//! The two backends of `--explain`: our own forward for our own families, and transformers for any model.

mod job;
pub mod native;
pub mod worker;

pub use job::Job;
