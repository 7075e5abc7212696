use std::fmt::Display;
use std::path::Path;

/// What is wrong with a dump, and in which file.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct Error {
    file: String,
    problem: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(file: impl AsRef<Path>, problem: impl Display) -> Self {
        Self { file: file.as_ref().display().to_string(), problem: problem.to_string() }
    }
}

/// Names the file that a foreign error is about.
pub(crate) trait InFile<T> {
    fn in_file(self, file: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> InFile<T> for std::result::Result<T, E> {
    fn in_file(self, file: impl AsRef<Path>) -> Result<T> {
        self.map_err(|problem| Error::new(file, problem))
    }
}
