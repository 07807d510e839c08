//! Plain text: a record for each line.

use std::ops::Range;

use forebay_columns::{Buffer, RowError, Strings, View, Views};
use forebay_plan::{DType, Field, Result, Schema};
use forebay_storage::Cursor;

use crate::{
    Rows,
    builder::assemble,
    foreign::failed_download,
    format::{Format, Options, Wanted, has_extension, is_bare_shard},
    index::{Index, Offsets},
    merge::Rules,
    packing::Encoding,
    text::{NAME_THE_ENCODING, Text},
};

struct Lines(Option<Encoding>);

pub(crate) fn new(encoding: Option<Encoding>) -> Box<dyn Format> {
    Box::new(Lines(encoding))
}

fn schema() -> Schema {
    Schema::new(vec![Field::scalar("text", DType::Str)])
}

/// The length of the first line of `bytes`, without and with its end. As in Python, a line ends in
/// `\n`, `\r\n` or `\r`. `whole` says that no more bytes follow.
fn first_line(bytes: &[u8], whole: bool) -> Option<(usize, usize)> {
    let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
        return (whole && !bytes.is_empty()).then_some((bytes.len(), bytes.len()));
    };
    match bytes[end..] {
        [b'\r', b'\n', ..] => Some((end, end + 2)),
        [b'\r'] if !whole => None,
        _ => Some((end, end + 1)),
    }
}

/// Where each line of `bytes` lies, without its end.
fn lines(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        let (len, with_end) = first_line(&bytes[start..], true)?;
        next += with_end;
        Some(start..start + len)
    })
}

impl Format for Lines {
    fn schema(&self) -> Option<Schema> {
        Some(schema())
    }

    fn wanted(&self) -> fn(&str) -> bool {
        |name| has_extension(name, &["txt", "text"]) || is_bare_shard(name)
    }

    fn rules(&self) -> Rules<'_> {
        Rules { text: true, ..Rules::default() }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let (mut text, mut offsets) = (Text::new(cursor, self.0)?, Offsets::default());
        let warning = failed_download(text.window())
            .map(|kind| format!("this is {kind}; if a failed download left it, download it again"));
        loop {
            match first_line(text.window(), text.ends_row()) {
                Some((_, with_end)) => {
                    offsets.push(text.position());
                    text.consume(with_end);
                }
                None if text.ended => break,
                None => text.extend().map_err(|error| error.at_record(offsets.records()))?,
            }
        }
        let index = text.input.index(offsets, text.position(), schema(), options)?;
        Ok(Index { warnings: Vec::from_iter(warning), ..index })
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let bytes = std::mem::take(&mut buffers[0]).freeze();
        let (mut views, mut faults) = (Vec::with_capacity(wanted.rows()), Vec::new());
        let mut lines = lines(&bytes).skip(wanted.skipped() as usize);
        for (row, record) in wanted.records.clone().enumerate() {
            let mut line = lines.next().ok_or_else(|| wanted.mismatch(record))?;
            if let Err(error) = str::from_utf8(&bytes[line.clone()]) {
                let message = format!(
                    "the line is not UTF-8 at byte {}; {NAME_THE_ENCODING}, convert it, as with \
                     iconv -t UTF-8, or leave such lines out with skip_errors",
                    error.valid_up_to()
                );
                faults.push(RowError::new(row, message));
                line.end = line.start;
            }
            views.push(View::new(0, line));
        }
        let views = Views { buffers: vec![bytes.clone()], views };
        let column = Strings { dtype: DType::Str, views }.into();
        Ok(assemble(wanted.rows(), wanted.fields, [column], faults))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{Opened, gzip};

    #[test]
    fn every_line_is_a_record() {
        let text = b"\xef\xbb\xbfa\r\n\n b \rc\xff\n\r\nd";
        let files = [("0.txt", &text[..]), ("1.txt", b""), ("2.txt.gz", &gzip(text))];
        let data = Opened::new("read_text", "", &files).unwrap();
        assert_eq!(data.column("text"), ["a", "", " b ", "!", "", "d"].repeat(2));
    }

    #[test]
    fn a_line_end_may_straddle_two_reads() {
        let text = format!("{}\r\nb\r", "a".repeat((256 << 10) - 1));
        let data = Opened::new("read_text", "", &[("a.txt", text.as_bytes())]).unwrap();
        assert_eq!(data.column("text")[1..], ["b"]);
    }
}
