//! The unpacked bytes of a shard, front to back, as a scan sees them.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};

use forebay_plan::{Result, Schema, Summary};
use forebay_storage::{Cursor, from_io};

use crate::{
    foreign::{check_is_data, check_no_other_format, check_not_pointer},
    format::{Options, check_block_records, check_block_size},
    index::{Index, Offsets},
    packing::{Codec, Encoding, Packing, damaged},
};

const BUFFER_BYTES: usize = 128 << 10;

/// A reader that knows its position, and for which the end of the bytes is no error.
pub(crate) trait Stream {
    fn position(&self) -> u64;

    /// Fills `out`, or as much of it as there is left, and returns the count.
    fn read(&mut self, out: &mut [u8]) -> Result<usize>;

    /// Passes over `count` bytes, and returns whether there were that many.
    fn skip(&mut self, count: u64) -> Result<bool>;
}

impl Stream for io::Cursor<&[u8]> {
    fn position(&self) -> u64 {
        self.position()
    }

    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        Read::read(self, out).map_err(from_io)
    }

    fn skip(&mut self, count: u64) -> Result<bool> {
        let passed = count.min(self.get_ref().len() as u64 - self.position());
        self.set_position(self.position() + passed);
        Ok(passed == count)
    }
}

/// A shard that is being scanned.
pub(crate) struct Input {
    reader: Reader,
    packing: Packing,
    position: u64,
    /// Whether the packed stream broke off before its end.
    cut: bool,
}

enum Reader {
    Plain(Cursor),
    Packed(BufReader<Box<dyn Read + Send>>),
}

impl Reader {
    fn packed(stream: Box<dyn Read + Send>) -> Self {
        Self::Packed(BufReader::with_capacity(BUFFER_BYTES, stream))
    }
}

impl Input {
    /// Recognises compression by the first bytes, unless `is_plain` holds for them: a format's own
    /// start may look like a compressor's.
    pub fn new(mut cursor: Cursor, is_plain: fn(&[u8]) -> bool) -> Result<Self> {
        check_is_data(cursor.fill_buf().map_err(from_io)?)?;
        Self::unpacking(cursor, is_plain)
    }

    fn unpacking(mut cursor: Cursor, is_plain: fn(&[u8]) -> bool) -> Result<Self> {
        let (head, mut codec) = (cursor.fill_buf().map_err(from_io)?, None);
        if !is_plain(head) {
            check_no_other_format(head)?;
            codec = Codec::detect(head)?;
        }
        let reader = match codec {
            Some(codec) => Reader::packed(codec.decoder(cursor).map_err(damaged)?),
            None => Reader::Plain(cursor),
        };
        Ok(Self { reader, packing: Packing { codec, encoding: None }, position: 0, cut: false })
    }

    /// The same for text, which comes out as UTF-8. A web page passes, as it is text too.
    pub fn text(cursor: Cursor, named: Option<Encoding>) -> Result<Self> {
        // `x^2,y` begins like one of zlib's headers.
        let is_plain = |head: &[u8]| {
            let start = &head[..head.len().min(16)];
            start.starts_with(b"x^") && start.iter().all(|&c| (9..127).contains(&c))
        };
        let mut input = Self::unpacking(cursor, is_plain)?;
        let head = input.fill()?;
        check_not_pointer(head)?;
        check_no_other_format(head)?;
        input.packing.encoding = Encoding::of_text(head, named)?;
        if let Some(encoding) = input.packing.encoding {
            input.reader = Reader::packed(match input.reader {
                Reader::Plain(cursor) => encoding.decoder(cursor),
                Reader::Packed(stream) => encoding.decoder(stream),
            });
        }
        Ok(input)
    }

    pub fn is_cut(&self) -> bool {
        self.cut
    }

    #[inline]
    fn fill(&mut self) -> Result<&[u8]> {
        match &mut self.reader {
            Reader::Plain(cursor) => cursor.fill_buf().map_err(from_io),
            Reader::Packed(_) if self.cut => Ok(&[]),
            Reader::Packed(stream) => {
                check_block_size("the shard", self.position)?;
                match stream.fill_buf() {
                    Ok(bytes) => Ok(bytes),
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                        self.cut = true;
                        Ok(&[])
                    }
                    Err(error) => Err(damaged(error)),
                }
            }
        }
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.position += count as u64;
        match &mut self.reader {
            Reader::Plain(cursor) => cursor.consume(count),
            Reader::Packed(stream) => stream.consume(count),
        }
    }

    /// The index of `records` records in `bytes` bytes, after which `lost` bytes were unusable.
    pub fn finish(&self, records: u64, bytes: u64, lost: u64, options: Options) -> Result<Index> {
        let lost_bytes = lost.max(self.cut.into());
        if lost_bytes > 0 {
            options.accept_cut(records)?;
        }
        // A packed shard can only be read from its start, so all its records are one block.
        let mut blocks = Vec::new();
        if records > 0 && !self.packing.is_plain() {
            check_block_records("the shard", records)?;
            blocks.push(records);
        }
        let summary = Summary { records, bytes, blocks, lost_bytes };
        Ok(Index { summary, packing: self.packing, ..Index::default() })
    }

    /// The index of records that follow one another up to `end`. What was read after that is lost.
    pub fn index(
        &self,
        mut offsets: Offsets,
        end: u64,
        schema: Schema,
        options: Options,
    ) -> Result<Index> {
        offsets.finish(end);
        let index = self.finish(offsets.records(), end, self.position - end, options)?;
        Ok(Index { offsets, schema, ..index })
    }
}

impl Stream for Input {
    fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < out.len() {
            let bytes = self.fill()?;
            let count = bytes.len().min(out.len() - filled);
            if count == 0 {
                break;
            }
            out[filled..][..count].copy_from_slice(&bytes[..count]);
            self.consume(count);
            filled += count;
        }
        Ok(filled)
    }

    #[inline]
    fn skip(&mut self, mut count: u64) -> Result<bool> {
        if let Reader::Plain(cursor) = &mut self.reader {
            let passed = count.min(cursor.size() - self.position);
            self.position += passed;
            cursor.seek(SeekFrom::Start(self.position)).map_err(from_io)?;
            return Ok(passed == count);
        }
        while count > 0 {
            let passed = count.min(self.fill()?.len() as u64);
            if passed == 0 {
                return Ok(false);
            }
            self.consume(passed as usize);
            count -= passed;
        }
        Ok(true)
    }
}
