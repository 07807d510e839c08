//! CSV and its relatives: a record for each row under the header.

mod header;
mod split;

use forebay_columns::{Buffer, RowError};
use forebay_plan::{DType, Error, Field, Result, Schema, sources::CsvOptions};
use forebay_storage::Cursor;
use serde::{Deserialize, Serialize};

use self::split::{Cell, Dialect, Split, is_blank, width};
use crate::{
    Rows,
    builder::{Builder, Scalars, assemble, blank_row},
    foreign::check_is_data,
    format::{Format, Options, Wanted, has_extension, is_bare_shard},
    index::{Index, Offsets},
    merge::Rules,
    number::Number,
    packing::Encoding,
    selection::Selection,
    text::{Kinds, NAME_THE_ENCODING, Text, excerpt},
};

struct Csv {
    columns: Selection,
    separator: Option<char>,
    /// Whether the first row is the header. By default the header is searched for.
    header: Option<bool>,
    quotes: bool,
    encoding: Option<Encoding>,
}

pub(crate) fn new(options: &CsvOptions, encoding: Option<Encoding>) -> Result<Box<dyn Format>> {
    let &CsvOptions { ref columns, separator, header, quotes, .. } = options;
    if separator.is_some_and(|c| !c.is_ascii() || "\"\r\n".contains(c)) {
        let message = "separator must be one ASCII character, and no quote or line end";
        return Err(Error::pipeline(message));
    }
    Ok(Box::new(Csv { columns: Selection::new(columns), separator, header, quotes, encoding }))
}

#[derive(Serialize, Deserialize)]
struct Details {
    dialect: Dialect,
    /// The columns whose numbers are written like 3,14.
    decimal_commas: Vec<usize>,
    header: header::Line,
    /// The names of all columns, even of spare ones that are no fields.
    names: Vec<String>,
    /// See [`header::Header::required`].
    required: usize,
}

/// How to read one field.
struct Reading {
    /// `None` if only other shards have it.
    column: Option<usize>,
    decimal_comma: bool,
    /// Whether text such as NA is kept, as it is when the user has asked for strings.
    verbatim: bool,
}

/// Whether a cell says that its value is missing, in any column.
fn is_missing(cell: &[u8]) -> bool {
    matches!(
        cell,
        b"" | b"NA"
            | b"N/A"
            | b"n/a"
            | b"#N/A"
            | b"<NA>"
            | b"NULL"
            | b"null"
            | b"NaN"
            | b"nan"
            | b"\\N"
    )
}

/// Whether a cell means a missing value in a column of numbers. In one of text it is a real value.
fn is_missing_number(cell: &[u8]) -> bool {
    matches!(cell, b"-" | b"--" | b"?" | b".")
        || ["none", "na", "n/a", "null", "nan", "-nan"]
            .iter()
            .any(|word| word.as_bytes().eq_ignore_ascii_case(cell))
}

fn boolean(cell: &[u8]) -> Option<Number> {
    let is = |word: &str| word.as_bytes().eq_ignore_ascii_case(cell);
    if is("true") {
        Some(Number::Int(1))
    } else if is("false") {
        Some(Number::Int(0))
    } else {
        None
    }
}

/// A number like 3,14, and the count of its decimals.
fn comma_number(cell: &str) -> Option<(Number, usize)> {
    let (mut copy, comma) = ([0; 64], cell.find(',')?);
    let copy = copy.get_mut(..cell.len())?;
    copy.copy_from_slice(cell.as_bytes());
    copy[comma] = b'.';
    Some((Number::parse(str::from_utf8(copy).ok()?)?, cell.len() - comma - 1))
}

/// Whether a cell is a number written for people, like `$1,234.50`, `12 %` or `1 500 kg`.
fn is_formatted(cell: &str) -> bool {
    let cell = cell.trim_start_matches(['-', '−', '+', '(', '$', '€', '£', '¥', ' ']);
    let number = cell.trim_end_matches(|c: char| !c.is_ascii_digit());
    let unit = &cell[number.len()..];
    let mut groups = number.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']);
    let digits = |group: &str| !group.is_empty() && group.bytes().all(|c| c.is_ascii_digit());
    let ends = groups.next().is_some_and(digits) && groups.next_back().is_none_or(digits);
    ends && groups.all(|group| group.len() == 3 && digits(group))
        && unit.len() <= 5
        && !unit.starts_with(char::is_alphabetic)
        && !unit.as_bytes().windows(2).any(is_name_part)
}

/// Whether these two bytes begin a part of a name, as in `000001.jpg` or `12_a`, and so no unit.
fn is_name_part(pair: &[u8]) -> bool {
    matches!(pair, [b'.' | b'_' | b'-', letter] if letter.is_ascii_alphabetic())
}

/// What a scan has seen in one column.
#[derive(Clone, Default)]
struct Survey {
    kinds: Kinds,
    doubtful_missing: u64,
    /// The first cell that is taken for missing, though it could be a word: "null" is German for 0.
    missing_word: Option<String>,
    /// Numbers with a decimal comma, and whether any of them cannot be thousands instead.
    commas: u64,
    surely_decimal: bool,
    /// Numbers like 1.200, whose dot may stand for thousands.
    dotted: u64,
    /// Whether a whole number had a leading zero, as postal codes do.
    padded: bool,
    /// The texts that are numbers written for people, counted for as long as all are.
    formatted: u64,
}

impl Survey {
    #[inline]
    fn add(&mut self, cell: &str, record: u64, dialect: Dialect) {
        let bytes = cell.as_bytes();
        if is_missing(bytes) {
            let is_word = !cell.is_empty() && bytes.iter().all(u8::is_ascii_alphabetic);
            if is_word && self.missing_word.is_none() {
                self.missing_word = Some(cell.to_owned());
            }
            return;
        }
        if !bytes[bytes.len() - 1].is_ascii_digit() && is_missing_number(bytes) {
            self.doubtful_missing += 1;
        } else if let Some(number) = Number::parse(cell) {
            self.padded |=
                matches!(bytes, [b'0', b'0'..=b'9', ..]) && matches!(number, Number::Int(_));
            let is_dotted = matches!(bytes, [.., b'0'..=b'9', b'.', _, _, _] if bytes[0] != b'0');
            self.dotted += u64::from(is_dotted);
            self.kinds.number(number);
        } else if boolean(bytes).is_some() {
            self.kinds.bools += 1;
        } else {
            self.formatted += u64::from(self.formatted == self.kinds.texts && is_formatted(cell));
            self.kinds.text(bytes, record);
            if let (b';', Some((_, decimals))) = (dialect.separator, comma_number(cell)) {
                self.commas += 1;
                self.surely_decimal |=
                    decimals != 3 || cell.trim_start_matches('-').starts_with('0');
            }
        }
    }

    fn has_decimal_commas(&self) -> bool {
        self.surely_decimal
            && self.commas == self.kinds.texts
            && self.kinds.floats + self.kinds.bools == 0
    }

    /// In a file with decimal commas, takes dots that could all stand for thousands as text.
    fn doubt_dots(&mut self) {
        if self.dotted > 0 && self.dotted == self.kinds.floats {
            self.formatted += self.dotted;
            self.kinds.texts += self.dotted;
        }
    }

    fn dtype(&self) -> Option<DType> {
        match self.kinds.dtype() {
            _ if self.has_decimal_commas() => Some(DType::F64),
            Some(DType::I64) if self.padded => Some(DType::Str),
            None if self.doubtful_missing > 0 => Some(DType::Str),
            dtype => dtype,
        }
    }

    fn warning(&self, name: &str) -> Option<String> {
        if self.has_decimal_commas() {
            None
        } else if self.formatted > 0 && self.formatted == self.kinds.texts {
            Some(format!(
                "field {name:?} is read as text because its numbers have units, signs or separators \
                 that can be read in several ways; write them like -1234.5"
            ))
        } else {
            self.kinds.warning(name).or_else(|| self.missing_word_warning(name))
        }
    }

    fn missing_word_warning(&self, name: &str) -> Option<String> {
        let word = self.missing_word.as_ref().filter(|_| self.kinds.texts > 0)?;
        Some(format!(
            "field {name:?} holds text, in which {word:?} is read as a missing value; to keep it \
             as a word, give the dtype \"str\" in columns="
        ))
    }
}

/// In a table of one column, writers put `""` for a missing value, to tell it from a blank line.
fn is_record(row: &[u8], cells: &[Cell], columns: usize) -> bool {
    !is_blank(row, cells) || (columns == 1 && row.trim_ascii() == b"\"\"")
}

/// The row as text, or what is wrong with it.
fn check_row<'a>(
    row: &'a [u8],
    cells: &[Cell],
    required: usize,
    columns: usize,
) -> Result<&'a str, String> {
    if cells.len() < required || width(cells) > columns {
        let count = if cells.len() < required { cells.len() } else { width(cells) };
        let row = excerpt(row.trim_ascii());
        return Err(format!("the row {row} has {count} cells, but the header has {columns}"));
    }
    str::from_utf8(row).map_err(|_| format!("the row is not UTF-8; {NAME_THE_ENCODING}"))
}

/// Whether quotes have joined several lines, each of which would be a whole row by itself. Text
/// seldom holds tabs or bars, so with those for separators the quotes were probably plain text.
fn joins_whole_rows(row: &[u8], dialect: Dialect, columns: usize) -> bool {
    let row = &row[..row.len() - 1];
    if !matches!(dialect.separator, b'\t' | b'|') || memchr::memchr2(b'\n', b'\r', row).is_none() {
        return false;
    }
    let mut lines = row.split(|&c| c == b'\n' || c == b'\r').filter(|line| !line.is_empty());
    columns > 1
        && lines.all(|line| memchr::memchr_iter(dialect.separator, line).count() + 1 >= columns)
}

impl Reading {
    #[inline]
    fn push(
        &self,
        row: &str,
        cell: &Cell,
        scratch: &mut Vec<u8>,
        values: &mut Scalars,
    ) -> Option<()> {
        let text = row.get(cell.range.clone())?;
        let bytes = text.as_bytes();
        if bytes.is_empty() || (!self.verbatim && is_missing(bytes)) {
            values.push_missing();
        } else if values.dtype.size().is_none() {
            values.push_bytes(cell.text(row.as_bytes(), scratch));
        } else if !bytes[bytes.len() - 1].is_ascii_digit() && is_missing_number(bytes) {
            values.push_missing();
        } else {
            let comma = || comma_number(text).filter(|_| self.decimal_comma).map(|found| found.0);
            values.push_number(Number::parse(text).or_else(|| boolean(bytes)).or_else(comma)?)?;
        }
        Some(())
    }
}

impl Format for Csv {
    fn schema(&self) -> Option<Schema> {
        let fields =
            self.columns.columns.iter().map(|(name, dtype)| Some(Field::scalar(name, (*dtype)?)));
        fields.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).map(Schema::new)
    }

    fn wanted(&self) -> fn(&str) -> bool {
        |name| has_extension(name, &["csv", "tsv", "tab", "psv"]) || is_bare_shard(name)
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.columns), sparse: false, text: true }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let mut text = Text::new(cursor, self.encoding)?;
        check_is_data(text.window())?;
        let header::Header { dialect, names, named, required, warning, line } =
            header::read(&mut text, self)?;
        // The columns up to the last one that any row has a value in.
        let (mut used, mut first_joined) = (required, None);
        let surveyed: Vec<_> =
            (0..names.len()).filter(|&c| self.columns.covers(&names[c])).collect();
        let mut surveys = vec![Survey::default(); names.len()];
        let (mut offsets, mut cells, mut repeats) = (Offsets::default(), Vec::new(), 0);
        loop {
            let (window, record) = (text.window(), offsets.records());
            let len = match dialect.split(window, text.ends_row(), &mut cells) {
                Split::Row(len) => len,
                Split::Short if !text.ended => {
                    text.extend().map_err(|error| error.at_record(record))?;
                    continue;
                }
                Split::Short if window.is_empty() || text.input.is_cut() || options.truncated => {
                    break;
                }
                Split::Short | Split::Stray => {
                    return Err(Error::data(format!(
                        "a quote is not closed in the row {}; mend it, or pass quotes=False if \
                         quotes are plain text in this file",
                        excerpt(window)
                    ))
                    .at_record(record));
                }
            };
            if line.is(&window[..len]) {
                repeats += 1;
            } else if is_record(&window[..len], &cells, required) {
                offsets.push(text.position());
                if first_joined.is_none() && joins_whole_rows(&window[..len], dialect, required) {
                    first_joined = Some(record);
                }
                if let Ok(row) = check_row(&window[..len], &cells, required, names.len()) {
                    used = used.max(width(&cells));
                    for &column in surveyed.iter().take_while(|&&column| column < required) {
                        let cell = row.get(cells[column].range.clone()).unwrap_or_default();
                        surveys[column].add(cell, record, dialect);
                    }
                }
            }
            text.consume(len);
        }
        let mut index = text.input.index(offsets, text.position(), Schema::default(), options)?;
        index.warnings.extend(warning);
        if repeats > 0 {
            index.warnings.push(format!("rows that repeat the header are passed over: {repeats}"));
        }
        if let Some(record) = first_joined {
            index.warnings.push(format!(
                "in record {record}, quotes join lines that each look like a whole row; if quotes \
                 are plain text in this file, pass quotes=False"
            ));
        }
        if surveys.iter().any(Survey::has_decimal_commas) {
            for survey in &mut surveys {
                survey.doubt_dots();
            }
        }
        for (column, (name, survey)) in names[..used].iter().zip(&surveys).enumerate() {
            if column >= named {
                index.optional.push(name.clone());
            }
            if survey.kinds.long {
                index.long_integers.push(name.clone());
            }
            let given = self.columns.dtype(name);
            // Spare columns are mostly empty, which a field of integers could not be.
            let dtype = given.or(if column < required { survey.dtype() } else { Some(DType::Str) });
            index.schema.fields.push(Field::scalar(name, dtype.unwrap_or(DType::F64)));
            if dtype.is_none() {
                index.untyped.push(name.clone());
            }
            if given.is_none()
                && let Some(warning) = survey.warning(name)
            {
                index.warnings.push(warning);
            }
        }
        // With a dtype given, a few odd values no longer cast doubt on the commas.
        let commas =
            |&column: &usize| surveys[column].surely_decimal && surveys[column].kinds.floats == 0;
        let decimal_commas = surveyed.into_iter().filter(commas).collect();
        Ok(index.with_details(&Details { dialect, decimal_commas, header: line, names, required }))
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let (Details { dialect, header, names, required, .. }, readings): &(_, Vec<Reading>) =
            wanted.index.prepared(|| {
                let details: Details = wanted.index.details()?;
                let reading = |name: &str| {
                    let column = details.names.iter().position(|own| own == name);
                    let verbatim =
                        self.columns.dtype(name).is_some_and(|dtype| dtype.size().is_none());
                    let decimal_comma =
                        column.is_some_and(|column| details.decimal_commas.contains(&column));
                    Reading { column, decimal_comma, verbatim }
                };
                let readings = wanted.fields.iter().map(|field| reading(&field.name)).collect();
                Ok((details, readings))
            })?;
        let (rows, mut skipped) = (wanted.rows(), wanted.skipped());
        let mut builders: Vec<_> =
            wanted.fields.iter().map(|f| Builder::new(&f.field, rows)).collect();
        let (mut rest, mut row) = (&buffers[0][..], 0);
        let (mut cells, mut scratch, mut faults) =
            (Vec::with_capacity(names.len()), Vec::new(), Vec::new());
        while row < rows {
            let Split::Row(len) = dialect.split(rest, true, &mut cells) else {
                return Err(wanted.mismatch(wanted.records.start + row as u64));
            };
            let bytes = &rest[..len];
            rest = &rest[len..];
            if header.is(bytes) || !is_record(bytes, &cells, *required) {
                continue;
            } else if skipped > 0 {
                skipped -= 1;
                continue;
            }
            let outcome = check_row(bytes, &cells, *required, names.len()).and_then(|text| {
                for (reading, builder) in readings.iter().zip(&mut builders) {
                    let Some(column) = reading.column.filter(|&column| column < cells.len()) else {
                        builder.push_missing();
                        continue;
                    };
                    let (cell, dtype) = (&cells[column], builder.values.dtype);
                    reading.push(text, cell, &mut scratch, &mut builder.values).ok_or_else(
                        || {
                            let (name, value) =
                                (&names[column], excerpt(&bytes[cell.range.clone()]));
                            format!("field {name:?} holds {value}, which does not fit {dtype}")
                        },
                    )?;
                    builder.end_row();
                }
                Ok(())
            });
            if let Err(message) = outcome {
                blank_row(&mut builders, row);
                faults.push(RowError::new(row, message));
            }
            row += 1;
        }
        Ok(assemble(rows, wanted.fields, builders.into_iter().map(Builder::finish), faults))
    }
}

#[cfg(test)]
pub(crate) mod tests;
