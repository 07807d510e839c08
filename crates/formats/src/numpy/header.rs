//! The header of a `.npy` array, and putting its data in little-endian, row-major order.

use forebay_columns::Buffer;
use forebay_plan::{DType, Error, Result};
use serde::{Deserialize, Serialize};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The longest header.
pub const MAX_HEADER_BYTES: u64 = 64 << 10;
/// The most dimensions, as in NumPy.
const MAX_RANK: usize = 64;
const MAX_ELEMENTS: u64 = 1 << 48;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Element {
    Number(DType),
    /// Bytes, padded with zeros.
    Bytes,
    /// UTF-32, padded with zeros.
    Text,
    /// Something with no tensor form, and why.
    Other(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// Its own length, which is where the data starts.
    pub len: u64,
    pub element: Element,
    /// The bytes of one element.
    pub size: u64,
    /// The unit, if the elements count time.
    pub unit: Option<String>,
    pub big_endian: bool,
    /// Whether the first index varies fastest, in an array where that makes a difference.
    pub fortran: bool,
    pub shape: Vec<u64>,
}

impl Header {
    /// Parses the header that `bytes` begin with.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Some(rest) = bytes.strip_prefix(MAGIC) else {
            return Err(Error::data("this is not a NumPy array; pickles are never loaded"));
        };
        Self::parse_after_magic(rest)
            .ok_or_else(|| Error::data("the array's header is damaged or too long; save it again"))
    }

    fn parse_after_magic(bytes: &[u8]) -> Option<Self> {
        let (len, rest) = match bytes {
            [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
            [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
            _ => return None,
        };
        // A Python dict. The keys are sorted, so a record's field names come before the true keys.
        let text = String::from_utf8_lossy(rest.get(..len as usize)?);
        let value = |key: &str| {
            let after = |(start, _)| text[start + key.len()..].strip_prefix(['\'', '"']);
            let mut keys = text.rmatch_indices(key).filter_map(after);
            keys.find_map(|rest| rest.trim_start().strip_prefix(':')).map(str::trim_start)
        };
        let dims = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',');
        let dims = dims.map(|dim| dim.trim().trim_end_matches('L')).filter(|dim| !dim.is_empty());
        let shape = dims.map(|dim| dim.parse().ok()).collect::<Option<Vec<u64>>>()?;
        // Every product of dimensions has to fit, even beside a dimension of 0.
        let elements = shape.iter().try_fold(1u64, |all, &dim| all.checked_mul(dim.max(1)))?;
        if elements >= MAX_ELEMENTS || shape.len() > MAX_RANK {
            return None;
        }
        let fortran = match value("fortran_order")?.get(..4)? {
            "True" => shape.len() > 1 && shape.iter().filter(|&&dim| dim > 1).count() > 1,
            "Fals" => false,
            _ => return None,
        };
        let descr = value("descr")?;
        let descr = match descr.strip_prefix(['\'', '"']) {
            Some(quoted) => quoted.split(['\'', '"']).next()?,
            // A list of fields describes a structured dtype.
            None if descr.starts_with('[') => "V",
            None => return None,
        };
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let (code, unit) =
            code.split_once('[').map_or((code, None), |(code, unit)| (code, Some(unit)));
        let (kind, size) = code.split_at_checked(1)?;
        let size = u64::from(size.parse::<u32>().unwrap_or(0));
        let number = |name: &str| format!("{name}{}", size * 8).parse().ok().map(Element::Number);
        let element = match kind {
            "b" if size == 1 => Some(Element::Number(DType::Bool)),
            "i" | "M" | "m" => number("int"),
            "u" => number("uint"),
            "f" => number("float"),
            "S" if size > 0 => Some(Element::Bytes),
            "U" if size > 0 => Some(Element::Text),
            "O" => Some(Element::Other("it holds pickled objects, which are never loaded".into())),
            "V" => {
                Some(Element::Other("its dtype is structured; save each part as an array".into()))
            }
            _ => None,
        };
        Some(Self {
            len: (MAGIC.len() + bytes.len() - rest.len()) as u64 + u64::from(len),
            element: element.unwrap_or_else(|| Element::Other(format!("its dtype is {descr:?}"))),
            size: if kind == "U" { 4 * size } else { size },
            unit: unit.map(|unit| unit.trim_end_matches(']').to_owned()),
            big_endian: descr.starts_with('>'),
            fortran,
            shape,
        })
    }

    /// The bytes of the data.
    pub fn bytes(&self) -> Option<u64> {
        self.shape.iter().product::<u64>().checked_mul(self.size)
    }

    /// The elements in one row.
    pub fn row_len(&self) -> u64 {
        self.shape.iter().skip(1).product()
    }

    /// Whether the data can be used as it lies.
    pub fn is_native(&self) -> bool {
        !self.fortran && !self.big_endian && self.element != Element::Number(DType::Bool)
    }

    /// The data of `rows` rows in native order. `parts` are those rows as they lie: in one piece,
    /// or in a Fortran array perhaps in one piece for each element of a row.
    pub fn native(&self, parts: &mut [Buffer], rows: usize) -> Buffer {
        let (size, row_len) = (self.size as usize, self.row_len() as usize);
        let mut data = match parts {
            [whole] if !self.fortran => std::mem::take(whole),
            _ => {
                let (mut data, len) = (Buffer::stale(rows * row_len * size), rows * size);
                let pieces = parts.iter().flat_map(|part| part.chunks_exact(len.max(1)));
                for (number, piece) in pieces.enumerate() {
                    let index = self.row_major_index(number);
                    for (row, value) in piece.chunks_exact(size).enumerate() {
                        data[(row * row_len + index) * size..][..size].copy_from_slice(value);
                    }
                }
                data
            }
        };
        match self.element {
            Element::Number(DType::Bool) => {
                for byte in data.iter_mut() {
                    *byte = (*byte).min(1);
                }
            }
            Element::Number(_) if self.big_endian => swap_bytes(&mut data, size),
            Element::Text if self.big_endian => swap_bytes(&mut data, 4),
            _ => {}
        }
        data
    }

    /// Turns an element's index within a row from column-major order into row-major order.
    fn row_major_index(&self, column_major_index: usize) -> usize {
        let (mut rest, mut index) = (column_major_index, 0);
        for &dim in &self.shape[1..] {
            index = index * dim as usize + rest % dim as usize;
            rest /= dim as usize;
        }
        index
    }
}

#[inline]
fn swap_bytes(data: &mut [u8], element_size: usize) {
    for element in data.chunks_exact_mut(element_size) {
        element.reverse();
    }
}
