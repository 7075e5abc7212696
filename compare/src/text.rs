//! Names that release 0.1.0 exported by accident, kept for the programs that use them.

use std::borrow::Borrow;

use layerbisect_dump::words;

#[deprecated(note = "match `Advice::Explain` in `Report::advice`")]
pub const EXPLAIN_COMMAND: &str = "`probe --explain";

#[deprecated(note = "use `layerbisect_dump::words::relative_error`")]
pub fn error(value: f64) -> String {
    words::relative_error(value)
}

#[deprecated(note = "use `layerbisect_dump::words::ranges`")]
pub fn ranges(numbers: &[usize]) -> String {
    words::ranges(numbers)
}

#[deprecated(note = "use `layerbisect_dump::words::some_of`")]
pub fn some_of(names: &[impl Borrow<str>]) -> String {
    words::some_of(names)
}
