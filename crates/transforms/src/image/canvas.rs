//! One record's image on its way through a chain.

use forebay_columns::{Buffer, Column, Values};
use forebay_image::{DecodeOptions, Filter, Input, Renderer, Size, Step, probe};
use forebay_plan::DType;

use crate::rows::{RowWriter, reuse, value_bytes};

/// An image, and the steps that are yet to be applied to it.
pub(super) struct Canvas<'a> {
    input: Input<'a>,
    steps: Vec<Step>,
    /// The size after the steps.
    pub size: Size,
    /// `None` for an array of two dimensions.
    channels: Option<usize>,
    location: Location,
    /// The pixels between a stage that adjusts them and one that moves them, and a spare.
    scratch: [Buffer; 2],
}

/// Where the pixels are that the steps apply to.
#[derive(Clone, Copy, PartialEq)]
enum Location {
    Input,
    Scratch(Size),
    Output,
}

impl<'a> Canvas<'a> {
    pub fn new() -> Self {
        let size = Size { height: 0, width: 0 };
        let input = Input::Pixels { data: &[], size, channels: 0 };
        Self {
            input,
            steps: Vec::new(),
            size,
            channels: None,
            location: Location::Input,
            scratch: Default::default(),
        }
    }

    /// Starts over with a row of `column`.
    #[inline]
    pub fn load(
        &mut self,
        column: &'a Column,
        row: usize,
        decode: Option<DecodeOptions>,
    ) -> Result<(), String> {
        self.steps.clear();
        self.location = Location::Input;
        if let (Some(options), Values::Strings(strings)) = (decode, &column.values) {
            let bytes = strings.views.get(row);
            self.size = probe(bytes, options).map_err(|error| error.to_string())?;
            self.input = Input::Encoded(bytes, options);
            self.channels = Some(options.mode.channels());
            return Ok(());
        }
        let (data, shape) = column.array(row).ok_or("it does not hold an image")?;
        (self.size, self.channels) = match *shape {
            [height, width] if !data.is_empty() => (Size { height, width }, None),
            [height, width, channels] if !data.is_empty() => {
                (Size { height, width }, Some(channels))
            }
            _ => return Err(format!("its shape {shape:?} is not that of an image")),
        };
        // Wider values pass as more channels.
        let channels = self.channels.unwrap_or(1) * column.dtype().size().unwrap_or(1);
        self.input = Input::Pixels { data, size: self.size, channels };
        Ok(())
    }

    /// Queues steps. A mask holds labels, so its pixels are never blended.
    #[inline]
    pub fn push(&mut self, steps: &[Step], is_mask: bool) -> Result<(), String> {
        for &step in steps {
            self.size = self.size.after(&[step]).checked().map_err(|error| error.to_string())?;
            self.steps.push(match step {
                Step::Resize(size, _) if is_mask => Step::Resize(size, Filter::Nearest),
                step => step,
            });
        }
        Ok(())
    }

    /// Renders the image as a row of `writer`, unless it is there already.
    #[inline]
    pub fn write<'w>(
        &mut self,
        renderer: &mut Renderer,
        writer: &'w mut RowWriter,
        row: usize,
    ) -> Result<&'w mut [u8], String> {
        let shape = [self.size.height, self.size.width, self.channels()];
        let out = writer.next(row, &shape[..2 + usize::from(self.channels.is_some())])?;
        if self.location != Location::Output {
            self.render(renderer, out)?;
            self.location = Location::Output;
        }
        Ok(out)
    }

    /// Renders the image where further steps can read it. It must be uint8.
    pub fn render_to_scratch(&mut self, renderer: &mut Renderer) -> Result<&mut [u8], String> {
        if self.location == Location::Input || !self.steps.is_empty() {
            let len = value_bytes(DType::U8, &[self.size.pixels(), self.channels()])?;
            let mut spare = std::mem::take(&mut self.scratch[1]);
            self.render(renderer, reuse(&mut spare, len))?;
            self.scratch[1] = std::mem::replace(&mut self.scratch[0], spare);
            self.location = Location::Scratch(self.size);
            self.steps.clear();
        }
        Ok(&mut self.scratch[0])
    }

    #[inline]
    fn render(&self, renderer: &mut Renderer, out: &mut [u8]) -> Result<(), String> {
        let input = match self.location {
            Location::Scratch(size) => {
                Input::Pixels { data: &self.scratch[0], size, channels: self.channels() }
            }
            _ => self.input,
        };
        renderer.render(input, &self.steps, out).map_err(|error| error.to_string())
    }

    pub fn channels(&self) -> usize {
        self.channels.unwrap_or(1)
    }
}

/// The dtype of the images made from a column.
pub(super) fn pixel_dtype(column: &Column) -> DType {
    Some(column.dtype()).filter(|dtype| dtype.size().is_some()).unwrap_or(DType::U8)
}
