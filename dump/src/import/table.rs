//! Numbers as text: what `np.savetxt`, pandas, a spreadsheet or a loop of `printf` writes.

use crate::error::{Error, Result};
use crate::text::decode;
use crate::{Dtype, Tensor};

/// None if no line is made of numbers. `holds_floats` is false for ids and positions.
pub(crate) fn parse(bytes: &[u8], holds_floats: bool, origin: &str) -> Result<Option<Tensor>> {
    let text = decode(bytes);
    let lines = text.lines().zip(1..).flat_map(|(line, number)| line.split('\r').map(move |line| (line, number)));
    let (mut data, mut rows, mut width, mut has_index) = (Vec::new(), 0, 0, false);
    for (line, number) in lines {
        let cells = cells(line.split('#').next().unwrap_or_default());
        let values: std::result::Result<Vec<f32>, &str> =
            cells.iter().skip(has_index.into()).map(|cell| value(cell).ok_or(*cell)).collect();
        let problem = match values {
            Ok(values) if values.is_empty() => continue,
            // pandas names the columns by their numbers, after an empty cell if the rows are numbered too.
            Ok(_) if rows == 0 && holds_floats && counts_up(&cells) => continue,
            Ok(values) if rows == 0 || values.len() == width => {
                (rows, width) = (rows + 1, values.len());
                data.extend(values.into_iter().flat_map(f32::to_le_bytes));
                continue;
            }
            Ok(values) => format!("has {} values, and the lines before it {width}", values.len()),
            Err(_) if rows == 0 && is_heading(&cells) => {
                has_index = cells[0].is_empty();
                continue;
            }
            Err("...") => "has `...` in place of values; save the whole tensor with np.savetxt or np.save".to_owned(),
            Err(cell) => format!("has `{}`, which is not a number", cell.chars().take(20).collect::<String>()),
        };
        return Err(Error::new(origin, format!("line {number} {problem}")));
    }
    // One line or one column may be any tensor, flattened.
    let shape = (rows > 1 && width > 1).then(|| vec![rows, width]);
    (rows > 0).then(|| Ok(Tensor { shape, ..Tensor::bare(data.into(), Dtype::F32, origin.to_owned())? })).transpose()
}

fn cells(line: &str) -> Vec<&str> {
    let is_wrapping = |c: char| c.is_whitespace() || "\"[]".contains(c);
    let cells: Vec<&str> = match [';', '\t', ','].into_iter().find(|&separator| line.contains(separator)) {
        Some(separator) => line.split(separator).collect(),
        None => line.trim_matches(is_wrapping).split_whitespace().collect(),
    };
    let mut cells: Vec<&str> = cells.into_iter().map(|cell| cell.trim_matches(is_wrapping)).collect();
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    cells
}

/// A comma that separates nothing is a decimal one.
fn value(cell: &str) -> Option<f32> {
    cell.parse().or_else(|_| cell.replace(',', ".").parse()).ok()
}

fn counts_up(cells: &[&str]) -> bool {
    cells.len() > 1 && cells.iter().enumerate().all(|(column, cell)| *cell == column.to_string())
}

/// A first row with a slip in it must not pass for one.
fn is_heading(cells: &[&str]) -> bool {
    match cells {
        ["", names @ ..] if names == ["0"] || counts_up(names) => true,
        _ => 2 * cells.iter().filter(|cell| value(cell).is_some()).count() < cells.len(),
    }
}
