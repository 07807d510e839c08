//! What a member's extension makes of its bytes.

use std::{io::Read, ops::Range};

use bytes::Bytes;
use forebay_columns::{Arrays, Buffer, Column, Dense, Shapes, Strings, View, Views};
use forebay_plan::{DType, Field, Result, Shape, human_bytes, strip_byte_order_mark};

use super::tar::Member;
use crate::{
    builder::nulls,
    format::MAX_RECORD_BYTES,
    input::{Input, Stream},
    number::{Number, convert_bytes},
    numpy::header::{Element, Header},
    packing::Codec,
};

/// Shorter values are copied, so that a label does not keep a whole block alive.
const MIN_SHARED: usize = 2048;
/// How much of an array is read for its header.
const HEAD_BYTES: u64 = 4096;

/// The part of an extension that names the type, and whether the member is compressed.
fn kind(extension: &str) -> (&str, bool) {
    let inner = extension.strip_suffix(".gz");
    (inner.unwrap_or(extension).rsplit('.').next().unwrap_or_default(), inner.is_some())
}

/// The field for an extension, and whether that settles its type.
pub fn field(extension: &str) -> (Field, bool) {
    let (dtype, shape) = match kind(extension).0 {
        "cls" => (DType::I64, Shape::SCALAR),
        "txt" | "json" => (DType::Str, Shape::SCALAR),
        "npy" => (DType::F32, Shape::Unknown),
        _ => (DType::Bytes, Shape::SCALAR),
    };
    let typed = shape == Shape::SCALAR;
    (Field::new(extension, dtype, shape), typed)
}

/// The field that this member would make, if it is a valid array. `input` is at its data.
pub fn array_field(extension: &str, member: &Member, input: &mut Input) -> Result<Option<Field>> {
    let ("npy", compressed) = kind(extension) else { return Ok(None) };
    let mut head = vec![0; (member.data.end - member.data.start).min(HEAD_BYTES) as usize];
    input.read(&mut head)?;
    // A missing array gets a placeholder of this shape, so the claim has to be plausible.
    let stored = member.data.end - member.data.start;
    let room = if compressed { stored.saturating_mul(1032) } else { stored };
    let room = room.min(MAX_RECORD_BYTES);
    if compressed {
        let packed = std::mem::take(&mut head);
        // The stream breaks off here, and whatever else is wrong with it shows when it is read.
        let _ = Codec::Gzip
            .decoder(&packed[..])
            .and_then(|s| s.take(HEAD_BYTES).read_to_end(&mut head));
    }
    Ok(match Header::parse(&head) {
        Ok(ref header @ Header { element: Element::Number(dtype), ref shape, .. })
            if header.bytes().is_some_and(|len| len <= room) =>
        {
            let shape = Shape::Array(shape.iter().map(|&dim| Some(dim as usize)).collect());
            Some(Field::new(extension, dtype, shape))
        }
        _ => None,
    })
}

/// The members of one extension in a block.
pub struct MemberColumn<'a> {
    field: &'a Field,
    kind: &'a str,
    compressed: bool,
    /// Views of buffer 0 point here, and those of buffer 1 into the block.
    copies: Buffer,
    views: Vec<View>,
    missing: Vec<usize>,
    /// The shape of each array, unless the field fixes it.
    shapes: Vec<Vec<usize>>,
    fixed: Option<Vec<usize>>,
    inflated: Vec<u8>,
}

impl<'a> MemberColumn<'a> {
    pub fn new(field: &'a Field, rows: usize) -> Self {
        let (kind, compressed) = kind(&field.name);
        let size = field.dtype.size().unwrap_or(1);
        let fits =
            |dims: &[usize]| (dims.iter().product::<usize>() * size) as u64 <= MAX_RECORD_BYTES;
        Self {
            field,
            kind,
            compressed,
            copies: Buffer::default(),
            views: Vec::with_capacity(rows),
            missing: Vec::new(),
            shapes: Vec::new(),
            fixed: field.shape.dims().filter(|dims| fits(dims)),
            inflated: Vec::new(),
        }
    }

    pub fn push_key(&mut self, key: &str) {
        self.push_view(key.as_bytes(), None);
    }

    /// Adds the member of `row`, or says what is wrong with it.
    pub fn push(
        &mut self,
        row: usize,
        block: &[u8],
        data: Range<usize>,
        regular: bool,
    ) -> Result<(), String> {
        if self.views.len() > row {
            return Err("is in its sample twice".into());
        } else if !regular {
            return Err("is a link or a sparse file; make the archive again with tar \
                        --dereference --hard-dereference"
                .into());
        }
        self.pad(row);
        if !self.compressed {
            return self.push_value(&block[data.clone()], Some(data.end));
        }
        let mut inflated = std::mem::take(&mut self.inflated);
        inflated.clear();
        let read = |stream: Box<dyn Read + Send + '_>| {
            stream.take(MAX_RECORD_BYTES + 1).read_to_end(&mut inflated)
        };
        let outcome = match Codec::Gzip.decoder(&block[data]).and_then(read) {
            Ok(len) if len as u64 <= MAX_RECORD_BYTES => self.push_value(&inflated, None),
            Ok(_) => Err(format!("decompresses to over {}", human_bytes(MAX_RECORD_BYTES))),
            Err(error) => Err(format!("is not valid gzip data ({error})")),
        };
        self.inflated = inflated;
        outcome
    }

    /// `end` is where `bytes` end in the block, if they lie there.
    fn push_value(&mut self, bytes: &[u8], end: Option<usize>) -> Result<(), String> {
        let text = || str::from_utf8(strip_byte_order_mark(bytes)).map_err(|_| "is not UTF-8");
        match self.kind {
            "cls" => {
                let label: i64 =
                    text()?.trim().parse().map_err(|_| "does not hold a whole number")?;
                self.push_view(&label.to_le_bytes(), None);
            }
            "txt" | "json" => self.push_view(text()?.as_bytes(), end),
            "npy" => return self.push_array(bytes, end),
            _ => self.push_view(bytes, end),
        }
        Ok(())
    }

    fn push_array(&mut self, bytes: &[u8], end: Option<usize>) -> Result<(), String> {
        let header = Header::parse(bytes).map_err(|error| format!("is unreadable: {error}"))?;
        let Element::Number(dtype) = header.element else {
            return Err("does not hold plain numbers".into());
        };
        let data = &bytes[header.len as usize..];
        let data = header.bytes().and_then(|len| data.get(..len as usize)).ok_or("is cut short")?;
        let shape: Vec<_> = header.shape.iter().map(|&dim| dim as usize).collect();
        if self.fixed.as_ref().is_some_and(|fixed| *fixed != shape) {
            return Err(format!("has the shape {shape:?}, unlike the others"));
        }
        if header.is_native() && dtype == self.field.dtype {
            self.push_view(
                data,
                end.map(|end| end - (bytes.len() - header.len as usize - data.len())),
            );
        } else {
            let rows = shape.first().copied().unwrap_or(1);
            let (native, mut out) =
                (header.native(&mut [Buffer::copy_of(data)], rows), Buffer::default());
            if let Some(number) = convert_bytes(&native, dtype, self.field.dtype, &mut out) {
                return Err(format!("holds {number}, which does not fit {}", self.field.dtype));
            } else if out.len() as u64 > MAX_RECORD_BYTES {
                return Err(format!("takes over {}", human_bytes(MAX_RECORD_BYTES)));
            }
            self.push_view(&out, None);
        }
        if self.fixed.is_none() {
            self.shapes.push(shape);
        }
        Ok(())
    }

    fn push_view(&mut self, bytes: &[u8], end: Option<usize>) {
        self.views.push(match end {
            Some(end) if bytes.len() >= MIN_SHARED => View::new(1, end - bytes.len()..end),
            _ => {
                self.copies.extend_from_slice(bytes);
                View::new(0, self.copies.len() - bytes.len()..self.copies.len())
            }
        });
    }

    /// Adds placeholders up to `rows` rows.
    fn pad(&mut self, rows: usize) {
        let (dtype, mut first) = (self.field.dtype, None);
        while self.views.len() < rows {
            self.missing.push(self.views.len());
            if self.kind == "npy" && self.fixed.is_none() {
                let rank = if let Shape::Array(dims) = &self.field.shape { dims.len() } else { 1 };
                self.shapes.push(vec![0; rank]);
            }
            // Missing arrays share one placeholder, but labels have to lie in order.
            let view = first.filter(|_| self.kind != "cls").unwrap_or_else(|| {
                let start = self.copies.len();
                for _ in 0..self.fixed.as_ref().map_or(0, |dims| dims.iter().product::<usize>()) {
                    Number::placeholder(dtype).write(dtype, &mut self.copies);
                }
                View::new(0, start..self.copies.len())
            });
            self.views.push(*first.insert(view));
        }
    }

    pub fn finish(mut self, rows: usize, block: &Bytes) -> Column {
        self.pad(rows);
        let (dtype, nulls) = (self.field.dtype, nulls(rows, self.missing));
        if self.kind == "cls" {
            return Column {
                nulls,
                ..Dense { dtype, shape: vec![rows], data: self.copies }.into()
            };
        }
        let mut buffers = vec![self.copies.freeze()];
        if self.views.iter().any(|view| view.buffer == 1) {
            buffers.push(block.clone());
        }
        let views = Views { buffers, views: self.views };
        let column: Column = if self.kind == "npy" {
            let shapes = self.fixed.map_or(Shapes::Each(self.shapes), Shapes::Same);
            Arrays { dtype, shapes, views }.into()
        } else {
            Strings { dtype, views }.into()
        };
        Column { nulls, ..column }
    }
}
