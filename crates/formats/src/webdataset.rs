//! WebDataset: a tar archive in which neighbouring files with the same key make one sample.

mod member;
mod tar;

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
};

use forebay_columns::{Buffer, RowError};
use forebay_plan::{DType, Error, ErrorKind::Data, Field, Result, Schema};
use forebay_storage::Cursor;

use self::{
    member::MemberColumn,
    tar::{Member, Step, Tar},
};
use crate::{
    Rows,
    builder::assemble,
    format::{Format, Options, Wanted, check_record_size, has_extension, is_bare_shard},
    index::{Index, Offsets},
    input::{Input, Stream},
    merge::{Rules, widen},
};

const KEY: &str = "__key__";
/// The most extensions in a shard.
const MAX_EXTENSIONS: usize = 1024;
/// The keys that a scan remembers, to notice a sample whose files lie apart.
const MAX_REMEMBERED: usize = 1 << 20;

struct WebDataset;

pub(crate) fn new() -> Box<dyn Format> {
    Box::new(WebDataset)
}

/// Walks over the members that belong to samples.
#[derive(Default)]
struct Samples {
    tar: Tar,
    key: Vec<u8>,
    /// In lowercase.
    extension: String,
    /// Whether the latest member began a sample.
    is_first: bool,
}

impl Samples {
    fn next(&mut self, input: &mut impl Stream) -> Result<Step> {
        loop {
            let step = self.tar.next(input)?;
            let (Step::Member(_), name) = (&step, &self.tar.name) else { return Ok(step) };
            let base = memchr::memrchr(b'/', name).map_or(0, |slash| slash + 1);
            let Some(dot @ 1..) = memchr::memchr(b'.', &name[base..]) else { continue };
            let (key, extension) = (&name[..base + dot], &name[base + dot + 1..]);
            let is_litter = [&b"thumbs.db"[..], b"desktop.ini"]
                .iter()
                .any(|litter| litter.eq_ignore_ascii_case(&name[base..]));
            if is_litter
                || is_metadata(name, key)
                || extension.is_empty()
                || extension.eq_ignore_ascii_case(KEY.as_bytes())
            {
                continue;
            }
            self.is_first = self.key != key;
            key.clone_into(&mut self.key);
            self.extension.clear();
            self.extension.push_str(&String::from_utf8_lossy(extension));
            self.extension.make_ascii_lowercase();
            return Ok(step);
        }
    }
}

/// Whether a member describes the archive: it is in a folder like `__meta__`, which the webdataset
/// library passes over too, or it is a note such as `README.md` at the top.
fn is_metadata(name: &[u8], key: &[u8]) -> bool {
    let [name, key] = [name, key].map(|path| path.strip_prefix(b"./").unwrap_or(path));
    let top = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    matches!(top, [b'_', b'_', .., b'_', b'_'])
        || matches!(key, b"README" | b"LICENSE" | b"LICENCE")
}

struct ShardField {
    field: Field,
    /// Whether its extension or one of its members has shown its type.
    is_typed: bool,
}

/// The fields of a shard, one for each extension.
#[derive(Default)]
struct Fields(Vec<ShardField>);

impl Fields {
    /// Notes a member, and gives its field's index.
    fn add(&mut self, extension: &str, member: &Member, input: &mut Input) -> Result<usize> {
        let index = self.0.iter().position(|known| known.field.name == extension);
        let index = index.unwrap_or_else(|| {
            let (field, is_typed) = member::field(extension);
            self.0.push(ShardField { field, is_typed });
            self.0.len() - 1
        });
        if index >= MAX_EXTENSIONS {
            return Err(Error::data(format!(
                "the shard has over {MAX_EXTENSIONS} extensions; a key ends at the first dot of a \
                 file's name, so write the keys without dots"
            )));
        }
        if let Some(seen) = member::array_field(extension, member, input)? {
            let ShardField { field, is_typed } = &mut self.0[index];
            *field =
                if *is_typed { widen(field, &seen).unwrap_or_else(|| field.clone()) } else { seen };
            *is_typed = true;
        }
        Ok(index)
    }
}

impl Format for WebDataset {
    fn wanted(&self) -> fn(&str) -> bool {
        |name| has_extension(name, &["tar", "tgz", "tzst"]) || is_bare_shard(name)
    }

    fn rules(&self) -> Rules<'_> {
        Rules { sparse: true, ..Rules::default() }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let mut input = Input::new(cursor, tar::is_header)?;
        let (mut samples, mut fields) = (Samples::default(), Fields::default());
        // The sample being read, which counts only once it is known to be whole.
        let (mut offsets, mut open, mut end) = (Offsets::default(), None, 0);
        // By the hash of a key, a bit for each extension that it has had.
        let (mut seen, hasher) = (HashMap::new(), BuildHasherDefault::<DefaultHasher>::new());
        let mut key = 0;
        // The extensions of this sample, and those of earlier samples with its key. If the two sets
        // have nothing in common, they are halves of one sample, whose name is then in `apart`.
        let (mut own, mut earlier) = (0u64, 0);
        let mut apart = None;
        let last = loop {
            let record = offsets.records();
            let step = match samples.next(&mut input) {
                Err(error) if error.kind() == Data && options.truncated && open.is_some() => {
                    input.skip(u64::MAX)?;
                    Step::Cut
                }
                step => step.map_err(|error| error.at_record(record))?,
            };
            let within = matches!(step, Step::Member(_)) && !samples.is_first;
            if !within && earlier != 0 && earlier & own == 0 && !matches!(step, Step::Cut) {
                return Err(Error::data(format!(
                    "the files of sample {:?} are not next to each other; make the archive again \
                     with tar --sort=name",
                    apart.unwrap_or_default()
                ))
                .at_record(record));
            }
            let Step::Member(member) = step else { break step };
            let too_large = |error: Error| error.at_record(record);
            if samples.is_first {
                if let Some(start) = open.replace(member.start) {
                    check_record_size(member.start - start).map_err(too_large)?;
                    offsets.push(start);
                    if seen.len() < MAX_REMEMBERED {
                        seen.insert(key, earlier | own);
                    }
                }
                key = hasher.hash_one(&samples.key);
                own = 0;
                earlier = seen.get(&key).copied().unwrap_or(0);
                apart = (earlier != 0).then(|| String::from_utf8_lossy(&samples.key).into_owned());
            }
            end = member.data.end;
            check_record_size(end - open.unwrap_or(0))
                .map_err(|e| e.at_record(offsets.records()))?;
            own |= 1 << (fields.add(&samples.extension, &member, &mut input)? % 64);
        };
        let marked = matches!(last, Step::End { marked: true });
        let whole = marked || (matches!(last, Step::End { .. }) && !input.is_cut());
        match open {
            Some(start) if whole => offsets.push(start),
            Some(start) => end = start,
            None if !whole && input.position() < 512 && !options.truncated => {
                return Err(Error::data("this is not a tar file, or it is cut short"));
            }
            None => {}
        }
        offsets.finish(end);
        let lost = if whole { 0 } else { input.position() - end };
        let mut index = input.finish(offsets.records(), end, lost, options)?;
        if whole && !marked && end > 0 {
            index.warnings.push("the archive has no end mark, so it may be incomplete".into());
        }
        let mut all = vec![Field::scalar(KEY, DType::Str)];
        let mut untyped = Vec::new();
        for ShardField { field, is_typed } in fields.0 {
            if !is_typed {
                untyped.push(field.name.clone());
            }
            all.push(field);
        }
        let schema = Schema::new(all);
        Ok(Index { offsets, schema, untyped, ..index })
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let block = std::mem::take(&mut buffers[0]).freeze();
        let (mut input, mut samples) = (io::Cursor::new(&block[..]), Samples::default());
        let (rows, skipped) = (wanted.rows(), wanted.skipped() as usize);
        let mut columns: Vec<_> =
            wanted.fields.iter().map(|f| MemberColumn::new(&f.field, rows)).collect();
        let (mut faults, mut begun) = (Vec::new(), 0);
        let mismatch = || wanted.mismatch(wanted.records.start);
        while let Step::Member(member) =
            samples.next(&mut input).map_err(|error| mismatch().caused_by(error))?
        {
            begun += usize::from(samples.is_first);
            let Some(row) = begun.checked_sub(skipped + 1) else { continue };
            if row == rows {
                break;
            }
            let data = member.data.start as usize..member.data.end as usize;
            if data.end > block.len() {
                return Err(mismatch());
            }
            for (column, field) in columns.iter_mut().zip(wanted.fields) {
                if samples.is_first && &*field.name == KEY {
                    column.push_key(&String::from_utf8_lossy(&samples.key));
                } else if *field.name == samples.extension
                    && let Err(problem) = column.push(row, &block, data.clone(), member.regular)
                {
                    let name = String::from_utf8_lossy(&samples.tar.name);
                    faults.push(RowError::new(row, format!("{name:?} {problem}")));
                }
            }
        }
        if begun < skipped + rows {
            return Err(mismatch());
        }
        let columns = columns.into_iter().map(|column| column.finish(rows, &block));
        Ok(assemble(rows, wanted.fields, columns, faults))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use crate::{
        numpy::tests::npy,
        testing::{KEEP_CUT, Opened, gzip},
    };

    fn entry(name: &str, kind: u8, data: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; 512];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        bytes[124..135].copy_from_slice(format!("{:011o}", data.len()).as_bytes());
        bytes[148..157].copy_from_slice(&[32, 32, 32, 32, 32, 32, 32, 32, kind]);
        let sum: u32 = bytes.iter().map(|&byte| u32::from(byte)).sum();
        bytes[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        bytes.extend(data);
        bytes.resize(bytes.len().next_multiple_of(512), 0);
        bytes
    }

    pub fn archive() -> Vec<u8> {
        [
            entry("v1.0/", b'5', b""),
            entry("v1.0/a.cls", b'0', b"3\n"),
            entry("v1.0/._a.cls", b'0', b"litter"),
            entry("v1.0/a.TXT.gz", b'0', &gzip(b"hello")),
            entry("././@LongLink", b'L', b"long.npy\0"),
            entry("cut", b'0', &npy("'>i2'", true, "(2, 2)", &[0, 1, 0, 3, 0, 2, 0, 4])),
            entry("pax", b'x', "15 path=é.cls\n".as_bytes()),
            entry("cut", b'0', b"-7"),
            vec![0; 1024],
        ]
        .concat()
    }

    #[test]
    fn members_are_grouped_typed_and_may_be_missing() {
        let twice = [archive(), archive()].concat();
        let data =
            Opened::new("read_webdataset", "", &[("0.tar", &twice), ("1.tgz", &gzip(&archive()))]);
        let data = data.unwrap();
        assert_eq!(data.schema(), "__key__: str, cls: int64, txt.gz: str, npy: int16[2, 2]");
        assert_eq!(data.column("__key__"), ["v1.0/a", "long", "é"].repeat(3));
        assert_eq!(data.column("cls"), ["3", "-", "-7"].repeat(3));
        assert_eq!(data.column("txt.gz"), ["hello", "-", "-"].repeat(3));
        assert_eq!(data.column("npy"), ["-", "1 2 3 4", "-"].repeat(3));
    }

    #[test]
    fn a_bad_member_costs_its_sample() {
        let members = [
            ("a.cls", b'0', "x"),
            ("b.cls", b'1', ""),
            ("c.cls", b'0', "1"),
            ("d.cls", b'0', "1"),
            ("d.cls", b'0', "2"),
        ];
        let bytes = members.map(|(name, kind, data)| entry(name, kind, data.as_bytes())).concat();
        let data = Opened::new("read_webdataset", "", &[("0.tar", &bytes)]).unwrap();
        assert_eq!(data.column("cls"), ["!", "!", "1", "!"]);
    }

    #[test]
    fn scattered_and_cut_archives_are_refused() {
        let bytes = ["a.jpg", "b.jpg", "a.cls"].map(|name| entry(name, b'0', b"1")).concat();
        let error = Opened::error("read_webdataset", "", &[("0.tar", &bytes)]);
        assert!(error.contains("--sort=name"), "{error}");
        let bytes = archive();
        let cut = [("0.tar", &bytes[..bytes.len() - 1535])];
        assert!(Opened::error("read_webdataset", "", &cut).contains("record 2: the file is cut"));
        let kept = Opened::new("read_webdataset", KEEP_CUT, &cut).unwrap();
        assert_eq!(kept.column("__key__"), ["v1.0/a", "long"]);
    }
}
