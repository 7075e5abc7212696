//! Which of the prompt's rows are text, and which belong to a picture or follow one.

use layerbisect_dump::Tap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    /// Text that no picture precedes.
    Text,
    Image,
    /// Text that can attend to a picture.
    AfterImage,
}

/// What the prompt's rows are.
#[derive(Debug, Clone, Default)]
pub struct RowLayout {
    pub kinds: Vec<RowKind>,
    /// The port's chunk size, where its manifest gives one.
    pub chunk: Option<usize>,
}

impl RowLayout {
    /// The kind of any tap's row. The tower's rows count as image rows.
    pub fn kind(&self, tap: Tap, row: usize) -> RowKind {
        match self.kinds.last() {
            _ if !tap.site.is_per_token() => RowKind::Image,
            Some(RowKind::Image | RowKind::AfterImage) if tap.decode => RowKind::AfterImage,
            _ => self.kinds.get(row).copied().unwrap_or(RowKind::Text),
        }
    }

    pub fn has_picture(&self) -> bool {
        self.kinds.contains(&RowKind::Image)
    }
}
