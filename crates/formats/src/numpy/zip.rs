//! Finding the arrays in an `.npz` file, which is a zip archive.

use std::{
    cell::RefCell,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
};

use forebay_plan::{Error, Result};
use forebay_storage::Cursor;
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

const MAX_DIRECTORY_BYTES: u64 = 16 << 20;
/// The closing records, and the longest comment after them.
const MAX_TAIL_BYTES: u64 = (64 << 10) + 128;
/// Holds any entry of the directory, whose name, extra fields and comment take up to 64 KiB each.
const BUFFER_BYTES: usize = 3 * (64 << 10);

/// How the closing record begins, in zip and in zip64.
const CLOSING_SIGNATURES: [&[u8; 4]; 2] = [b"PK\x05\x06", b"PK\x06\x06"];

/// One array in the archive.
pub struct Member {
    pub name: String,
    /// Where its bytes lie in the file.
    pub stored: Range<u64>,
    /// Its size once inflated.
    pub size: u64,
    pub checksum: u32,
    pub deflated: bool,
}

/// What the directory says of one array.
struct Entry {
    name: String,
    location: ZipArchiveEntryWayfinder,
    checksum: u32,
    deflated: bool,
}

/// Reads zeros past the end of the file, so that an archive which has lost only its closing comment
/// still opens.
struct ArchiveReader<'a>(RefCell<&'a mut Cursor>);

impl ReaderAt for ArchiveReader<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut cursor = self.0.borrow_mut();
        if offset >= cursor.size() {
            out.fill(0);
            return Ok(out.len());
        }
        cursor.seek(SeekFrom::Start(offset))?;
        cursor.read(out)
    }
}

/// The members whose names end in `.npy`, without that ending.
pub fn arrays(cursor: &mut Cursor) -> Result<Vec<Member>> {
    let file_size = cursor.size();
    let mut buffer = vec![0; BUFFER_BYTES];
    let archive = ZipLocator::new()
        .max_search_space(MAX_TAIL_BYTES)
        .locate_in_reader(ArchiveReader(RefCell::new(cursor)), &mut buffer, file_size)
        .map_err(|(_, error)| from_zip(error))?;
    let mut members = Vec::new();
    for Entry { name, location, checksum, deflated } in read_directory(&archive, &mut buffer)? {
        let (start, end) = archive.get_entry(location).map_err(from_zip)?.compressed_data_range();
        let size = location.uncompressed_size_hint();
        if end > file_size || (!deflated && size != end - start) {
            return Err(damaged());
        }
        members.push(Member { name, stored: start..end, size, checksum, deflated });
    }
    Ok(members)
}

/// Reads the whole directory before any member, since each jump in a file in a store is a request.
fn read_directory(archive: &ZipArchive<ArchiveReader>, buffer: &mut [u8]) -> Result<Vec<Entry>> {
    let mut records = archive.entries(buffer);
    let mut arrays = Vec::new();
    loop {
        let record = match records.next_entry() {
            Ok(Some(record)) => record,
            Ok(None) => break,
            Err(error) if met_closing_record(&error) => break,
            Err(error) => return Err(from_zip(error)),
        };
        if record.central_directory_offset() - archive.directory_offset() > MAX_DIRECTORY_BYTES {
            return Err(Error::data(
                "the archive's directory is over 16 MiB; save fewer arrays in it",
            ));
        }
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        let Some(name) = path.strip_suffix(".npy") else { continue };
        if name.starts_with("__MACOSX/") {
            continue;
        }
        let deflated = record.compression_method() == CompressionMethod::DEFLATE;
        let stored = record.compression_method() == CompressionMethod::STORE;
        if record.flags().is_encrypted() || !(deflated || stored) {
            return Err(Error::data(
                "the archive is encrypted or oddly compressed; save it with numpy.savez",
            ));
        }
        let location = record.wayfinder();
        arrays.push(Entry { name: name.to_owned(), location, checksum: record.crc32(), deflated });
    }
    Ok(arrays)
}

/// Whether the directory ran into a closing record, which rawzip does not expect if that record
/// disagrees with the last one in the file. Every entry has been read by then.
fn met_closing_record(error: &rawzip::Error) -> bool {
    matches!(error.kind(), rawzip::ErrorKind::InvalidSignature { actual, .. } if CLOSING_SIGNATURES.contains(&&actual.to_le_bytes()))
}

fn damaged() -> Error {
    Error::data("the archive is damaged or cut short; copy the file again")
}

/// The storage fault inside `error`, if there is one. Otherwise the archive is at fault.
fn from_zip(error: rawzip::Error) -> Error {
    if let rawzip::ErrorKind::IO(io_error) = error.kind()
        && let Some(fault) = io_error.get_ref().and_then(|inner| inner.downcast_ref::<Error>())
    {
        return fault.clone();
    }
    damaged().caused_by(error)
}
