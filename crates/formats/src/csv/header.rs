//! Finding a table's separator and its header.

use std::collections::{BTreeMap, HashSet};

use forebay_plan::{Error, Result, strip_byte_order_mark};
use serde::{Deserialize, Serialize};

use super::{
    Csv, comma_number,
    split::{Dialect, Split, is_blank, width},
};
use crate::{
    merge::MAX_FIELDS,
    number::Number,
    text::{NAME_THE_ENCODING, Text, excerpt},
};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The rows that the guesses rest on.
const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 4 << 20;

struct Row {
    start: usize,
    end: usize,
    cells: Vec<Vec<u8>>,
    /// The cells up to the last one that is not empty.
    width: usize,
}

pub struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// The columns up to the last one that the file names.
    pub named: usize,
    /// The columns that every row has. The header may end in spare ones, which few rows use.
    pub required: usize,
    pub warning: Option<String>,
    pub line: Line,
}

impl Header {
    /// That of a file that has `count` columns and names none.
    fn absent(dialect: Dialect, count: usize) -> Self {
        let names = (1..=count).map(|number| format!("column_{number}")).collect();
        Self { dialect, names, named: count, required: count, warning: None, line: Line::default() }
    }
}

/// The header as it is written, which comes again wherever files have been joined.
#[derive(Default, Serialize, Deserialize)]
pub struct Line(String);

impl Line {
    #[inline]
    pub fn is(&self, row: &[u8]) -> bool {
        !self.0.is_empty() && strip_byte_order_mark(row).trim_ascii() == self.0.as_bytes()
    }
}

fn sample(text: &Text, dialect: Dialect) -> Vec<Row> {
    let (mut rows, mut cells, mut scratch, mut start) = (Vec::new(), Vec::new(), Vec::new(), 0);
    while rows.len() < SAMPLE_ROWS {
        let bytes = &text.window()[start..];
        let Split::Row(len) = dialect.split(bytes, text.ends_row(), &mut cells) else { break };
        if !is_blank(&bytes[..len], &cells) {
            let texts = cells.iter().map(|cell| cell.text(bytes, &mut scratch).to_vec()).collect();
            rows.push(Row { start, end: start + len, cells: texts, width: width(&cells) });
        }
        start += len;
    }
    rows
}

/// How often the commonest value occurs, and that value. The larger one wins a tie.
fn commonest(values: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts.into_iter().map(|(value, count)| (count, value)).max().unwrap_or_default()
}

/// How well a separator fits the sample. Scores compare field by field, from the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SeparatorScore {
    /// The share of rows that have the usual number of cells.
    percent_regular: usize,
    header_is_regular: bool,
    /// Whether it is a tab that does more than pad another separator.
    is_tab: bool,
    /// The share of cells that hold numbers.
    percent_numbers: usize,
    /// The usual number of cells in a row.
    cells: usize,
}

/// The separator that cuts the most rows into the same number of cells.
fn guess_separator(text: &Text, quotes: bool) -> u8 {
    let score = |separator: u8| {
        let rows = sample(text, Dialect { separator, quotes });
        let counts = rows.iter().map(|row| row.cells.len()).filter(|&cells| cells > 1);
        let (count, cells) = commonest(counts);
        // A header of one name above text with a semicolon in every line is still one column.
        let headed = rows.first().is_some_and(|row| row.cells.len() == cells);
        // Commas may be decimal ones, or part of the text between tabs.
        let all = || rows.iter().flat_map(|row| &row.cells);
        let is_number = |cell: &&Vec<u8>| {
            number(cell).is_some() || str::from_utf8(cell).ok().and_then(comma_number).is_some()
        };
        let numbers = 100 * all().filter(is_number).count() / all().count().max(1);
        let is_padding = |row: &Row| matches!(row.cells[0].last(), Some(b',' | b';' | b'|'));
        let is_tab = separator == b'\t' && !rows.iter().all(is_padding);
        if count == 0 || 2 * count < rows.len() {
            return None;
        }
        Some(SeparatorScore {
            percent_regular: 100 * count / rows.len(),
            header_is_regular: headed,
            is_tab,
            percent_numbers: numbers,
            cells,
        })
    };
    let scores = SEPARATORS.iter().rev().filter_map(|&c| Some((score(c)?, c)));
    scores.max_by_key(|(score, _)| *score).map_or(b',', |(_, separator)| separator)
}

fn number(cell: &[u8]) -> Option<Number> {
    if !cell.iter().any(u8::is_ascii_digit) {
        return None;
    }
    Number::parse(str::from_utf8(cell).ok()?)
}

/// Whether this row has numbers, and nothing else about it suggests names.
fn looks_like_data(row: &Row, next: Option<&Row>) -> bool {
    let below = |column: usize| next.and_then(|next| number(next.cells.get(column)?));
    let cells = || row.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty());
    let names_numbers =
        cells().any(|(column, cell)| number(cell).is_none() && below(column).is_some());
    let numbers: Vec<_> = cells().filter_map(|(_, cell)| number(cell)).collect();
    let counts =
        numbers.len() > 2 && numbers.iter().copied().eq((0..).map(Number::Int).take(numbers.len()));
    let years = numbers.len() > 1 && numbers.iter().all(|n| matches!(n, Number::Int(1900..2100)));
    !(numbers.is_empty() || names_numbers || counts || years)
}

/// Reads far enough for a sample.
fn fill(text: &mut Text) -> Result<()> {
    let lines = |text: &Text| {
        memchr::memchr2_iter(b'\n', b'\r', text.window()).take(2 * SAMPLE_ROWS).count()
    };
    while !text.ended
        && (lines(text) < 2
            || (lines(text) < 2 * SAMPLE_ROWS && text.window().len() < SAMPLE_BYTES))
    {
        text.extend()?;
    }
    Ok(())
}

/// Passes over the comments at the top, which could fill the sample, and quotes the first. The last
/// stays, as it may be the header.
fn pass_comments(text: &mut Text) -> Result<Option<String>> {
    let is_comment = |line: &[u8]| matches!(line, [b'#', b' ' | b'#' | b'\t' | b'\r' | b'\n', ..]);
    let mut first = None;
    loop {
        fill(text)?;
        let window = text.window();
        let end = memchr::memchr2(b'\n', b'\r', window).unwrap_or(window.len());
        let next = window[end..].trim_ascii_start();
        if !is_comment(window) || !is_comment(next) {
            return Ok(first);
        }
        first.get_or_insert_with(|| excerpt(&window[..end]));
        text.consume(window.len() - next.len());
    }
}

/// Which row is the header, in a table that is usually `usual` cells wide.
fn find(rows: &[Row], usual: usize, window: &[u8]) -> usize {
    // Titles and notes above the header are narrower than the table, and group names have gaps.
    let wide = rows.iter().position(|row| row.width >= usual).unwrap_or(0);
    let (row, next) = (&rows[wide], rows.get(wide + 1));
    let has_gaps = |row: &Row| row.cells[1..row.width].iter().any(Vec::is_empty);
    let has_number = |row: &Row| row.cells.iter().any(|cell| number(cell).is_some());
    let only_names = |row: &Row| !has_gaps(row) && !has_number(row);
    if let Some(next) = next.filter(|next| next.width >= usual && only_names(next)) {
        let gap = |above: &Row, below: &Row| {
            let ends = &window[above.end - 1..below.start];
            let count = |end: u8| ends.iter().filter(|&&byte| byte == end).count();
            if ends.contains(&b'\n') { count(b'\n') } else { count(b'\r') }
        };
        let data = rows.get(wide + 2).filter(|row| has_number(row));
        let stands_apart = |data: &Row| gap(row, next) > gap(next, data);
        let is_title = |data| has_gaps(row) || window[row.start] == b'#' || stands_apart(data);
        // Where the last column is mostly empty, a title is as wide as most rows.
        let cells = commonest(rows.iter().map(|row| row.cells.len())).1;
        if data.is_some_and(is_title) || (row.cells.len() < next.width && next.width == cells) {
            return wide + 1;
        }
    }
    // The last columns may have no names. A title has only one cell.
    let above = wide.checked_sub(1).map(|above| &rows[above]);
    let is_full = |above: &Row| above.cells.len() >= usual && above.width >= 2.min(usual - 1);
    if above.is_some_and(is_full) && looks_like_data(row, next) { wide - 1 } else { wide }
}

/// Reads the header, and leaves `text` at the first record.
pub fn read(text: &mut Text, csv: &Csv) -> Result<Header> {
    let comment = if csv.header.is_none() { pass_comments(text)? } else { None };
    fill(text)?;
    let mut separator = csv.separator.map(|c| c as u8);
    // Excel's way of naming the separator.
    if let [b's', b'e', b'p', b'=', c, b'\r' | b'\n', ..] = *text.window()
        && c.is_ascii()
        && !b"\r\n\"".contains(&c)
    {
        separator.get_or_insert(c);
        text.consume(6);
    }
    let separator = separator.unwrap_or_else(|| guess_separator(text, csv.quotes));
    let dialect = Dialect { separator, quotes: csv.quotes };
    let rows = sample(text, dialect);
    let Some(first) = rows.first() else {
        return Ok(Header::absent(dialect, 0));
    };
    if csv.header == Some(false) {
        let count = commonest(rows.iter().map(|row| row.cells.len())).1.min(MAX_FIELDS);
        return Ok(Header::absent(dialect, count));
    }

    let usual = commonest(rows.iter().map(|row| row.width)).1;
    let header_row = if csv.header == Some(true) { 0 } else { find(&rows, usual, text.window()) };
    let row = &rows[header_row];
    let quote = |row: &Row| excerpt(text.window()[row.start..row.end].trim_ascii());
    let bad = |problem: &str| Err(Error::data(format!("the header {} {problem}", quote(row))));
    if row.width.max(usual) > MAX_FIELDS {
        return bad(&format!("has over {MAX_FIELDS} columns"));
    } else if str::from_utf8(&row.cells.concat()).is_err() || row.cells.concat().contains(&0) {
        return bad(&format!("is not UTF-8 text; {NAME_THE_ENCODING}"));
    } else if matches!(&row.cells[0][..], [b'{', b'"', ..]) {
        return bad("looks like JSON; use read_jsonl");
    } else if csv.header.is_none() && looks_like_data(row, rows.get(header_row + 1)) {
        return bad(match header_row {
            0 => "looks like data; pass header=False if the file has none, or else header=True",
            _ => "looks like data, and the lines above it have too few cells; name every column",
        });
    }
    let (mut names, mut taken) = (Vec::new(), HashSet::new());
    for (column, cell) in row.cells.iter().take(MAX_FIELDS).enumerate() {
        let mut name = String::from_utf8_lossy(cell).trim().to_owned();
        if name.is_empty() {
            name = format!("column_{}", column + 1);
        }
        while !taken.insert(name.clone()) {
            name = format!("{name}_{}", column + 1);
        }
        names.push(name);
    }
    let warning = comment.or_else(|| (header_row > 0).then(|| quote(first))).map(|first| {
        let header = quote(row);
        format!("the header is taken to be {header}, and the lines from {first} up to it are passed over")
    });
    let (named, required) = (row.width, row.width.max(usual).min(names.len()));
    // In a list of words, the header's own word is a value like any other.
    let line = if required > 1 { text.window()[row.start..row.end].trim_ascii() } else { b"" };
    let line = Line(String::from_utf8_lossy(line).into());
    text.consume(row.end);
    Ok(Header { dialect, names, named, required, warning, line })
}
