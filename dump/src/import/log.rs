//! What engines print: a `rows-argmax:` line, and the tensor print-outs of llama.cpp's debugging tools.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::text::decode;

/// llama.cpp prints this many values from each end of a long axis.
const CORNER: usize = 3;

/// The little that a print-out shows of a tensor of rows x width.
#[derive(Debug, Clone, PartialEq)]
pub struct Excerpt {
    pub rows: usize,
    pub width: usize,
    /// In the order of their rows.
    pub values: Vec<Shown>,
    /// Of all the tensor's values.
    pub sum: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shown {
    pub row: usize,
    pub column: usize,
    pub value: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// One for each `rows-argmax:` line.
    pub argmax: Vec<Vec<i64>>,
    pub ids: Option<Vec<i64>>,
    /// Under the engine's names, in the order printed.
    pub excerpts: Vec<(String, Excerpt)>,
}

impl Log {
    pub fn is_empty(&self) -> bool {
        self.argmax.is_empty() && self.ids.is_none() && self.excerpts.is_empty()
    }
}

static COLOUR: LazyLock<Regex> = LazyLock::new(|| regex("\x1b\\[[0-9;]*m"));
static TENSOR: LazyLock<Regex> = LazyLock::new(|| regex(r"(\S+) = \(\w+\) .* = \{(\d+), (\d+), 1, 1\}\s*$"));
static ID_COUNT: LazyLock<Regex> = LazyLock::new(|| regex(r"Token ids \((\d+)\):|number of input tokens = (\d+)"));
static ID: LazyLock<Regex> = LazyLock::new(|| regex(r"\((\d+)\)(?: |$)|^\s*(\d+)\s*$"));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

pub(crate) fn parse(bytes: &[u8]) -> Log {
    let text = decode(bytes);
    let text = if text.contains('\x1b') { COLOUR.replace_all(&text, "") } else { (*text).into() };
    let mut log = Log::default();
    let mut lines = text.split(['\n', '\r']).filter(|line| !line.is_empty());
    while let Some(line) = lines.next() {
        if let Some((_, numbers)) = line.split_once("rows-argmax:") {
            let words = numbers.split([' ', '\t', ',', '[', ']']).filter(|word| !word.is_empty());
            let row: Vec<i64> = words.map_while(|word| word.parse().ok()).collect();
            log.argmax.extend(Some(row).filter(|row| !row.is_empty()));
        } else if let Some(header) =
            Some(line).filter(|line| line.contains(") = {")).and_then(|line| TENSOR.captures(line))
        {
            let shape = header[3].parse().ok().zip(header[2].parse().ok());
            let excerpt = shape.and_then(|(rows, width)| excerpt(lines.clone(), rows, width));
            log.excerpts.extend(excerpt.map(|excerpt| (header[1].to_owned(), excerpt)));
        } else if let Some(header) =
            Some(line).filter(|line| line.contains("oken")).and_then(|line| ID_COUNT.captures(line))
        {
            log.ids = captured(&header).and_then(|count| ids(&mut lines, count));
        }
    }
    log
}

/// The number in whichever group matched.
fn captured<T: std::str::FromStr>(found: &regex_lite::Captures) -> Option<T> {
    found.iter().skip(1).flatten().next()?.as_str().parse().ok()
}

/// `llama-debug` lists `The(504) capital(3575)`, where a token may hold a newline; `llama-eval-callback`, an id a line.
fn ids<'a>(lines: &mut impl Iterator<Item = &'a str>, count: usize) -> Option<Vec<i64>> {
    let mut ids = Vec::new();
    while ids.len() < count {
        let before = ids.len();
        ids.extend(ID.captures_iter(lines.next()?).filter_map(|found| captured::<i64>(&found)));
        (ids.len() > before).then_some(())?;
    }
    (ids.len() == count).then_some(ids)
}

/// None if the print-out is cut short or does not fit its header.
fn excerpt<'a>(lines: impl Iterator<Item = &'a str>, rows: usize, width: usize) -> Option<Excerpt> {
    const MOST_LINES: usize = 2 * CORNER + 6;
    let (mut values, mut shown_rows) = (Vec::new(), shown(rows).into_iter());
    for line in lines.take(MOST_LINES).map(str::trim) {
        if let Some(sum) = line.strip_prefix("sum = ") {
            return (shown_rows.next().is_none() && !values.is_empty()).then_some(Excerpt {
                rows,
                width,
                values,
                sum: sum.parse().ok()?,
            });
        }
        let Some(numbers) = line.strip_prefix('[').and_then(|line| line.strip_suffix("],")) else { continue };
        let numbers = numbers.split(',').map(str::trim).filter(|&word| word != "...").map(|word| word.parse().ok());
        let (row, numbers, columns) = (shown_rows.next()?, numbers.collect::<Option<Vec<f64>>>()?, shown(width));
        (numbers.len() == columns.len()).then_some(())?;
        values.extend(columns.into_iter().zip(numbers).map(|(column, value)| Shown { row, column, value }));
    }
    None
}

/// The indices that are printed of an axis.
fn shown(len: usize) -> Vec<usize> {
    if len <= 2 * CORNER { (0..len).collect() } else { (0..CORNER).chain(len - CORNER..len).collect() }
}
