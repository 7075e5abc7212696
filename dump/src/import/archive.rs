//! The zip files that `.npz` and `torch.save` are.

use std::io::{Cursor, Read};

use zip::{CompressionMethod, ZipArchive};

use crate::tensor::Bytes;

/// An archive may unpack to this much, since a plain picture's pixels shrink a thousandfold...
const FREE_BYTES: u64 = 256 << 20;
/// ...and beyond that to this many times its size. Activations hardly compress at all.
const MOST_RATIO: u64 = 20;

pub(super) struct Archive<'a> {
    file: &'a Bytes,
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// How many more bytes may be unpacked.
    budget: u64,
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a Bytes) -> Result<Self, String> {
        let zip =
            ZipArchive::new(Cursor::new(&file[..])).map_err(|error| format!("is damaged or cut short: {error}"))?;
        let budget = FREE_BYTES + MOST_RATIO * file.len() as u64;
        let archive = Self { file, zip, budget };
        if archive.zip.decompressed_size().is_some_and(|size| size > budget.into()) {
            return Err(archive.too_large());
        }
        Ok(archive)
    }

    pub fn names(&self) -> Vec<String> {
        (0..self.zip.len()).filter_map(|index| Some(self.zip.name_for_index(index)?.ok()?.into_owned())).collect()
    }

    /// An entry's bytes, in place unless they are compressed.
    pub fn read(&mut self, name: &str) -> Result<Bytes, String> {
        let too_large = self.too_large();
        let entry = self.zip.by_name(name).map_err(|error| format!("can't be unpacked: {error}"))?;
        let size = entry.size();
        if entry.compression() == CompressionMethod::Stored {
            let in_place = entry.data_start().and_then(|start| self.file.slice(start as usize, size as usize));
            return in_place.ok_or_else(|| "is cut short".to_owned());
        }
        self.budget = self.budget.checked_sub(size).ok_or(too_large)?;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(size as usize + 1)
            .map_err(|_| "is too large to unpack in memory; save it uncompressed")?;
        // Asking for one byte more reaches the end of the stream, where the checksum is verified.
        entry.take(size + 1).read_to_end(&mut bytes).map_err(|error| format!("can't be unpacked: {error}"))?;
        if bytes.len() as u64 == size {
            Ok(bytes.into())
        } else {
            Err("unpacks to another size than it claims".to_owned())
        }
    }

    /// Counts a copy of some entry's values as unpacked.
    pub fn charge(&mut self, bytes: usize) -> Result<(), String> {
        self.budget =
            self.budget.checked_sub(bytes as u64).ok_or("has views too large to copy; save them contiguous")?;
        Ok(())
    }

    fn too_large(&self) -> String {
        let (free, packed) = (FREE_BYTES >> 20, self.file.len());
        format!(
            "its {packed} bytes unpack to over {free} MB and {MOST_RATIO} times their size; if that is real data, save it uncompressed"
        )
    }
}
