//! One record's image or clip on its way through a chain.

use std::ops::Range;

use forebay_columns::{Buffer, Column, Values, Views};
use forebay_image::{DecodeOptions, Input, Renderer, Size, Step, probe};
use forebay_plan::DType;

use crate::rows::{RowWriter, repeat_into, reuse, value_bytes};

/// The frames of a clip, or an image as one frame, and the steps that are yet to be applied.
pub(super) struct Canvas<'a> {
    frames: Vec<Input<'a>>,
    is_clip: bool,
    steps: Vec<Step>,
    /// The size after the steps.
    pub size: Size,
    /// `None` if the array has no dimension for them.
    channels: Option<usize>,
    pixel_bytes: usize,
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
        Self {
            frames: Vec::new(),
            is_clip: false,
            steps: Vec::new(),
            size: Size { height: 0, width: 0 },
            channels: None,
            pixel_bytes: 0,
            location: Location::Input,
            scratch: Default::default(),
        }
    }

    /// Starts over with a row of `column`. With `has_frames`, three dimensions make a clip.
    #[inline]
    pub fn load(
        &mut self,
        column: &'a Column,
        row: usize,
        decode: Option<DecodeOptions>,
        has_frames: bool,
    ) -> Result<(), String> {
        self.frames.clear();
        self.steps.clear();
        self.location = Location::Input;
        if let (Some(options), Some((files, rows))) = (decode, files_of(column, row)) {
            self.is_clip = matches!(column.values, Values::Ragged(_));
            return self.load_files(files, rows, options);
        }
        let (data, shape) = column.array(row).ok_or("it does not hold an image")?;
        let not_an_image = || format!("its shape {shape:?} is not that of an image");
        let (count, height, width, channels) = match *shape {
            [height, width] => (None, height, width, None),
            [frames, height, width] if has_frames => (Some(frames), height, width, None),
            [height, width, channels] => (None, height, width, Some(channels)),
            [frames, height, width, channels] => (Some(frames), height, width, Some(channels)),
            _ => return Err(not_an_image()),
        };
        (self.is_clip, self.size, self.channels) =
            (count.is_some(), Size { height, width }, channels);
        // Wider values pass as more channels.
        self.pixel_bytes = self.channels() * column.dtype().size().unwrap_or(1);
        let (len, size, channels) = (self.frame_bytes(), self.size, self.pixel_bytes);
        if len == 0 {
            return Err(not_an_image());
        }
        for frame in 0..count.unwrap_or(1) {
            self.frames.push(Input::Pixels { data: &data[frame * len..][..len], size, channels });
        }
        Ok(())
    }

    fn load_files(
        &mut self,
        files: &'a Views,
        rows: Range<usize>,
        options: DecodeOptions,
    ) -> Result<(), String> {
        if rows.is_empty() {
            return Err("its list has no frames".into());
        }
        self.pixel_bytes = options.mode.channels();
        self.channels = Some(self.pixel_bytes);
        for (frame, file) in rows.map(|row| files.get(row)).enumerate() {
            let size = probe(file, options).map_err(|error| self.in_frame(frame, error))?;
            if frame > 0 && size != self.size {
                let (own, first) = (describe(size), describe(self.size));
                return Err(self.in_frame(frame, format!("it is {own}, but the first is {first}")));
            }
            self.size = size;
            self.frames.push(Input::Encoded(file, options));
        }
        Ok(())
    }

    #[cold]
    fn in_frame(&self, frame: usize, problem: impl std::fmt::Display) -> String {
        if self.is_clip { format!("frame {frame}: {problem}") } else { problem.to_string() }
    }

    /// Queues a step.
    #[inline]
    pub fn push(&mut self, step: Step) -> Result<(), String> {
        self.size = self.size.after(&[step]).checked().map_err(|error| error.to_string())?;
        self.steps.push(step);
        Ok(())
    }

    /// Queues a step, and if it pads, carries it out with `fill` in place of zeros.
    pub fn push_filling(
        &mut self,
        step: Step,
        fill: &[u8],
        renderer: &mut Renderer,
    ) -> Result<(), String> {
        let before = self.size;
        self.push(step)?;
        let Step::Crop { top, left, size } = step else { return Ok(()) };
        let shown = |offset: isize, side: usize, len: usize| {
            let within = |position: isize| (position - offset).clamp(0, len as isize) as usize;
            within(0)..within(side as isize)
        };
        let rows = shown(top, before.height, size.height);
        let columns = shown(left, before.width, size.width);
        if rows.len() * columns.len() == size.pixels() || fill.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        let pixel = self.pixel_bytes;
        let lines = self.render_to_scratch(renderer)?.chunks_exact_mut(size.width * pixel);
        for (y, line) in (0..size.height).cycle().zip(lines) {
            let kept = if rows.contains(&y) { columns.clone() } else { 0..0 };
            repeat_into(&mut line[..kept.start * pixel], fill);
            repeat_into(&mut line[kept.end * pixel..], fill);
        }
        Ok(())
    }

    /// Renders the frames as a row of `writer`, unless they are there already.
    #[inline]
    pub fn write<'w>(
        &mut self,
        renderer: &mut Renderer,
        writer: &'w mut RowWriter,
        row: usize,
    ) -> Result<&'w mut [u8], String> {
        let shape = [self.frames.len(), self.size.height, self.size.width, self.channels()];
        let dims = usize::from(!self.is_clip)..3 + usize::from(self.channels.is_some());
        let out = writer.next(row, &shape[dims])?;
        if self.location != Location::Output {
            self.render(renderer, out)?;
            self.location = Location::Output;
        }
        Ok(out)
    }

    /// Renders the frames where further steps can read them.
    pub fn render_to_scratch(&mut self, renderer: &mut Renderer) -> Result<&mut [u8], String> {
        if self.location == Location::Input || !self.steps.is_empty() {
            let len = value_bytes(DType::U8, &[self.frames.len(), self.frame_bytes()])?;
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
        let (len, channels) = (self.frame_bytes(), self.pixel_bytes);
        for (frame, &input) in self.frames.iter().enumerate() {
            let input = match self.location {
                Location::Scratch(size) => {
                    let len = size.pixels() * channels;
                    Input::Pixels { data: &self.scratch[0][frame * len..][..len], size, channels }
                }
                _ => input,
            };
            let rendered = renderer.render(input, &self.steps, &mut out[frame * len..][..len]);
            rendered.map_err(|error| self.in_frame(frame, error))?;
        }
        Ok(())
    }

    pub fn channels(&self) -> usize {
        self.channels.unwrap_or(1)
    }

    /// The bytes in one frame after the steps.
    pub fn frame_bytes(&self) -> usize {
        self.size.pixels() * self.pixel_bytes
    }
}

/// The image files in a row: one, or the items of a list.
pub(super) fn files_of(column: &Column, row: usize) -> Option<(&Views, Range<usize>)> {
    match &column.values {
        Values::Strings(files) => Some((&files.views, row..row + 1)),
        Values::Ragged(ragged) => {
            let items = ragged.offsets[row] as usize..ragged.offsets[row + 1] as usize;
            Some((files_of(&ragged.items, 0)?.0, items))
        }
        Values::Dense(_) | Values::Arrays(_) => None,
    }
}

pub(super) fn describe(size: Size) -> String {
    format!("{} by {}", size.height, size.width)
}

/// The dtype of the images made from a column.
pub(super) fn pixel_dtype(column: &Column) -> DType {
    Some(column.dtype()).filter(|dtype| dtype.size().is_some()).unwrap_or(DType::U8)
}
