//! One field's values for a run of rows.

use bytemuck::Pod;
use forebay_plan::DType;

use crate::{Buffer, RowError, Views};

/// A Rust number type with a [`DType`].
pub trait Element: Pod {
    /// The matching dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {
        $(impl Element for $type { const DTYPE: DType = DType::$dtype; })*
    };
}
elements!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64);

/// Numbers in one contiguous little-endian array. Booleans are bytes of 0 or 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    /// The type of the numbers.
    pub dtype: DType,
    /// The dimensions, rows first.
    pub shape: Vec<usize>,
    /// The numbers, in row-major order.
    pub data: Buffer,
}

impl Dense {
    /// An array whose bytes the caller must all write.
    pub fn stale(dtype: DType, shape: Vec<usize>) -> Self {
        let size = dtype.size().expect("dense columns hold numbers");
        Self { dtype, data: Buffer::stale(size * shape.iter().product::<usize>()), shape }
    }

    /// A copy of `values`, one to a row.
    pub fn copy_of<T: Element>(values: &[T]) -> Self {
        Self { dtype: T::DTYPE, shape: vec![values.len()], data: Buffer::copy_of(values) }
    }

    /// The bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.dtype.size().unwrap_or(0) * self.shape[1..].iter().product::<usize>()
    }

    /// The numbers, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        (self.dtype == T::DTYPE).then(|| self.data.typed())
    }
}

/// The shapes of the rows of [`Arrays`].
#[derive(Clone, Debug, PartialEq)]
pub enum Shapes {
    /// Every row has this shape.
    Same(Vec<usize>),
    /// Each row has its own.
    Each(Vec<Vec<usize>>),
}

impl Shapes {
    /// One row's shape.
    pub fn get(&self, row: usize) -> &[usize] {
        match self {
            Self::Same(shape) => shape,
            Self::Each(shapes) => &shapes[row],
        }
    }
}

/// The shape that all rows share, or the first row that has another.
pub fn common_shape(shapes: &[Vec<usize>]) -> Result<&[usize], RowError> {
    let Some(first) = shapes.first() else { return Ok(&[]) };
    for (row, shape) in shapes.iter().enumerate() {
        if shape != first {
            let problem = format!("its shape is {shape:?}, but its batch began with {first:?}");
            return Err(RowError::new(row, problem));
        }
    }
    Ok(first)
}

/// One array for each row, wherever it lies and however it is aligned.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrays {
    /// The type of the numbers.
    pub dtype: DType,
    /// The rows' shapes.
    pub shapes: Shapes,
    /// The rows' bytes.
    pub views: Views,
}

impl Arrays {
    /// The shape that all rows share, or the first row that has another.
    pub fn common_shape(&self) -> Result<&[usize], RowError> {
        match &self.shapes {
            Shapes::Same(shape) => Ok(shape),
            Shapes::Each(shapes) => common_shape(shapes),
        }
    }

    /// Copies the rows into one array.
    pub fn stack(&self) -> Result<Dense, RowError> {
        let shape = [&[self.views.len()], self.common_shape()?].concat();
        let mut data = Buffer::with_capacity(self.views.value_bytes());
        for row in self.views.iter() {
            data.extend_from_slice(row);
        }
        Ok(Dense { dtype: self.dtype, shape, data })
    }
}

/// One byte string, or one UTF-8 string, for each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Strings {
    /// [`DType::Bytes`] or [`DType::Str`].
    pub dtype: DType,
    /// The values.
    pub views: Views,
}

/// A list of any length for each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Ragged {
    /// Row `i` holds items `offsets[i]..offsets[i + 1]`. The first offset is 0.
    pub offsets: Vec<i64>,
    /// The items of all rows: dense numbers or strings.
    pub items: Box<Column>,
}

/// The values of a [`Column`].
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Values {
    Dense(Dense),
    Arrays(Arrays),
    Strings(Strings),
    Ragged(Ragged),
}

/// One field's values for a run of rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// The values. A missing one is a placeholder: zero, NaN or empty.
    pub values: Values,
    /// For each row, whether its value is missing. `None` if no value is.
    pub nulls: Option<Vec<bool>>,
}

macro_rules! into_column {
    ($($variant:ident),*) => {$(
        impl From<$variant> for Column {
            fn from(values: $variant) -> Self {
                Self { values: Values::$variant(values), nulls: None }
            }
        }
    )*};
}
into_column!(Dense, Arrays, Strings, Ragged);

impl Column {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        match &self.values {
            Values::Dense(dense) => dense.shape[0],
            Values::Arrays(Arrays { views, .. }) | Values::Strings(Strings { views, .. }) => {
                views.len()
            }
            Values::Ragged(ragged) => ragged.offsets.len() - 1,
        }
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        match &self.values {
            Values::Dense(Dense { dtype, .. })
            | Values::Arrays(Arrays { dtype, .. })
            | Values::Strings(Strings { dtype, .. }) => *dtype,
            Values::Ragged(ragged) => ragged.items.dtype(),
        }
    }

    /// Whether a row's value is missing.
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls[row])
    }

    /// One row's bytes and shape, if the column is [`Dense`] or [`Arrays`].
    #[inline]
    pub fn array(&self, row: usize) -> Option<(&[u8], &[usize])> {
        match &self.values {
            Values::Dense(dense) => {
                let len = dense.row_bytes();
                Some((&dense.data[row * len..][..len], &dense.shape[1..]))
            }
            Values::Arrays(arrays) => Some((arrays.views.get(row), arrays.shapes.get(row))),
            Values::Strings(_) | Values::Ragged(_) => None,
        }
    }

    /// The bytes of memory that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        match &self.values {
            Values::Dense(dense) => dense.data.capacity(),
            Values::Arrays(Arrays { views, .. }) | Values::Strings(Strings { views, .. }) => {
                views.held_bytes()
            }
            Values::Ragged(ragged) => size_of_val(&ragged.offsets[..]) + ragged.items.held_bytes(),
        }
    }

    /// Lets go of shared buffers that are much larger than the values.
    pub fn compact(&mut self) {
        match &mut self.values {
            Values::Dense(_) => {}
            Values::Arrays(Arrays { views, .. }) | Values::Strings(Strings { views, .. }) => {
                views.compact();
            }
            Values::Ragged(ragged) => ragged.items.compact(),
        }
    }
}
