//! `torch.save` files: a tensor, or dicts and lists of them.

use std::collections::BTreeMap;
use std::path::Path;

use super::archive::Archive;
use super::fp8::Element;
use super::pickle::{self, Id, Node, Pickle};
use super::strided::Stored;
use super::{Entries, entry_origin};
use crate::Dtype;
use crate::error::{Error, InFile, Result};
use crate::tensor::Bytes;

/// A pickle can refer to one list many times over, or to itself, so the walk is bounded, not the file.
const MOST_ENTRIES: usize = 100_000;
const LONGEST_NAME: usize = 256;

/// Where a tensor's elements are in the archive.
struct Placed<'a> {
    storage: &'a str,
    element: Element,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

pub(super) fn read(file: &Bytes, origin: &str, wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let (mut archive, folder, program) = open(file, origin)?;
    let big_endian = archive.read(&format!("{folder}/byteorder")).is_ok_and(|order| *order == *b"big");
    let (pickle, leaves) = parse(&program, origin)?;
    let entries = leaves.into_iter().map(|(name, id)| {
        let Some(Placed { storage, element, offset, shape, strides }) = placed(&pickle, id).filter(|_| wanted(&name))
        else {
            return Ok((name, None));
        };
        let (origin, dtype) = (entry_origin(origin, &name), element.stored());
        let storage = archive.read(&format!("{folder}/data/{storage}")).in_file(&origin)?;
        let data =
            offset.checked_mul(dtype.size()).and_then(|start| storage.slice(start, storage.len().checked_sub(start)?));
        let stored = Stored {
            data: data.ok_or("is cut short").in_file(&origin)?,
            dtype,
            shape,
            strides: Some(strides),
            big_endian,
        };
        archive.charge(stored.bytes_to_copy()).in_file(&origin)?;
        let tensor = stored.into_tensor(origin)?;
        if matches!(element, Element::Fp8(_)) {
            archive.charge(2 * tensor.len()).in_file(tensor.origin())?;
        }
        Ok((name, Some(element.read(tensor)?)))
    });
    entries.collect()
}

/// The texts and whole numbers in a file, by the keys that lead to them.
pub(crate) fn plain_values(path: &Path) -> Result<BTreeMap<String, String>> {
    let (file, origin) = (Bytes::map(path)?, path.display().to_string());
    let (_, _, program) = open(&file, &origin)?;
    let (pickle, leaves) = parse(&program, &origin)?;
    let plain = leaves.into_iter().filter(|(_, id)| matches!(pickle.nodes[*id], Node::Text(_) | Node::Integer(_)));
    Ok(plain.map(|(name, id)| (name, key(&pickle.nodes[id]))).collect())
}

/// Gives the archive, the folder in it, and the pickle.
fn open<'a>(file: &'a Bytes, origin: &str) -> Result<(Archive<'a>, String, Bytes)> {
    if !file.starts_with(b"PK") {
        return Err(Error::new(origin, "is not in the zip format that torch.save writes by default; save it again"));
    }
    let mut archive = Archive::open(file).in_file(origin)?;
    let names = archive.names();
    let folder =
        names.iter().find_map(|name| name.strip_suffix("/data.pkl")).ok_or("has no data.pkl").in_file(origin)?;
    let program = archive.read(&format!("{folder}/data.pkl")).in_file(origin)?;
    Ok((archive, folder.to_owned(), program))
}

fn parse<'a>(program: &'a [u8], origin: &str) -> Result<(Pickle<'a>, Vec<(String, Id)>)> {
    let pickle = pickle::parse(program).ok_or("holds a pickle that is damaged or over 8 MB").in_file(origin)?;
    let leaves = leaves(&pickle).ok_or("holds too many or too deeply nested objects for a dump").in_file(origin)?;
    Ok((pickle, leaves))
}

/// Everything that is not a container, under the keys and indices that lead to it, joined with dots.
fn leaves(pickle: &Pickle) -> Option<Vec<(String, Id)>> {
    let (mut leaves, mut pending) = (Vec::new(), vec![(String::new(), pickle.root)]);
    let mut seen = 0;
    while let Some((name, id)) = pending.pop() {
        let is_number = |&item: &Id| matches!(pickle.nodes[item], Node::Integer(_) | Node::Other);
        let children: Vec<(String, Id)> = match &pickle.nodes[id] {
            Node::Sequence(items) if !items.first().is_none_or(is_number) => {
                items.iter().enumerate().map(|(index, &item)| (index.to_string(), item)).collect()
            }
            Node::Dict(items) => items.chunks_exact(2).map(|pair| (key(&pickle.nodes[pair[0]]), pair[1])).collect(),
            _ => {
                leaves.push((name, id));
                continue;
            }
        };
        seen += children.len();
        if seen > MOST_ENTRIES || name.len() > LONGEST_NAME {
            return None;
        }
        let path = |key: String| if name.is_empty() { key } else { format!("{name}.{key}") };
        pending.extend(children.into_iter().rev().map(|(key, child)| (path(key), child)));
    }
    Some(leaves)
}

fn key(node: &Node) -> String {
    match node {
        Node::Text(text) => text.chars().take(LONGEST_NAME).collect(),
        Node::Integer(number) => number.to_string(),
        _ => "?".to_owned(),
    }
}

/// The arguments of `id`, if it is a call of that function of `torch._utils`.
fn arguments_of<'a>(pickle: &'a Pickle, id: Id, function: &str) -> Option<&'a [Id]> {
    let Node::Call { callee, arguments } = pickle.nodes[id] else { return None };
    matches!(pickle.nodes[callee], Node::Global { module: "torch._utils", name } if name == function).then_some(())?;
    sequence(pickle, arguments)
}

fn sequence<'a>(pickle: &'a Pickle, id: Id) -> Option<&'a [Id]> {
    if let Node::Sequence(items) = &pickle.nodes[id] { Some(items) } else { None }
}

fn placed<'a>(pickle: &'a Pickle, id: Id) -> Option<Placed<'a>> {
    let id = arguments_of(pickle, id, "_rebuild_parameter").and_then(<[Id]>::first).map_or(id, |&inner| inner);
    // The newer types have no storage class, and come as the seventh argument of another function.
    let newer = arguments_of(pickle, id, "_rebuild_tensor_v3");
    let &[storage, offset, shape, strides, ..] = newer.or(arguments_of(pickle, id, "_rebuild_tensor_v2"))? else {
        return None;
    };
    let Node::Persistent(storage) = pickle.nodes[storage] else { return None };
    let &[_, class, key, ..] = sequence(pickle, storage)? else { return None };
    let class = newer.map_or(Some(&class), |arguments| arguments.get(6)).copied()?;
    let (&Node::Global { name: class, .. }, &Node::Text(storage)) = (&pickle.nodes[class], &pickle.nodes[key]) else {
        return None;
    };
    let size = |id: Id| if let Node::Integer(size) = pickle.nodes[id] { usize::try_from(size).ok() } else { None };
    let sizes = |id: Id| {
        sequence(pickle, id).filter(|axes| axes.len() <= 64)?.iter().map(|&id| size(id)).collect::<Option<Vec<_>>>()
    };
    Some(Placed {
        storage,
        element: dtype(class).map(Element::Plain).or_else(|| Element::named(class))?,
        offset: size(offset)?,
        shape: sizes(shape)?,
        strides: sizes(strides)?,
    })
}

fn dtype(storage_class: &str) -> Option<Dtype> {
    Some(match storage_class.strip_suffix("Storage")? {
        "Float" => Dtype::F32,
        "Double" => Dtype::F64,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::Bf16,
        "Long" => Dtype::I64,
        "Int" => Dtype::I32,
        "Short" => Dtype::I16,
        "Char" => Dtype::I8,
        "Byte" => Dtype::U8,
        _ => return None,
    })
}
