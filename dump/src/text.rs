//! Text files as editors and shells save them.

use std::borrow::Cow;

/// Drops a byte order mark, and reads UTF-16 where one announces it, as PowerShell's `>` does.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
