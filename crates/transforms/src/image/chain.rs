//! Runs consecutive image stages a row at a time, so that geometry fuses with decoding and pixels
//! stay in the CPU's cache.

use std::{
    cell::Cell,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use forebay_columns::{Column, RowError, Table, Values, prefetch};
use forebay_image::{Content, DecodeOptions, Mode, Renderer, Step, content};

use super::{
    Action, ImageOp,
    canvas::{Canvas, pixel_dtype},
    shares::Shares,
};
use crate::{
    op::{Context, StageRef, Stopwatch, fault, take_column},
    rows::{self, RowWriter},
};

/// Longer rows give the CPU time to notice that they are read in order.
const MAX_PREFETCH_BYTES: usize = 8 << 10;
const PREFETCH_ROWS: usize = 2;

thread_local!(static RENDERER: Cell<Option<Box<Renderer>>> = const { Cell::new(None) });

/// Image stages that run together.
#[derive(Default)]
pub(crate) struct Chain {
    tracks: Vec<Track>,
    links: Vec<Link>,
    shares: Shares,
}

/// One field of a chain.
struct Track {
    field: Arc<str>,
    decode: Option<DecodeOptions>,
    /// The stage that answers for the faults of rendering, and for time that is no resize's.
    origin: StageRef,
    resized: bool,
    /// Whether every row comes out with the same shape.
    fixed: bool,
    /// Whether a stage takes it for a mask.
    is_mask: bool,
    /// Set at the first image whose values decoding destroys.
    warning: OnceLock<String>,
}

impl Track {
    /// Notes an image that is no photo, if its values do not survive the mode.
    fn check_values_survive(&self, input: &Column, row: usize) {
        let (Some(options), Values::Strings(files), None) =
            (self.decode, &input.values, self.warning.get())
        else {
            return;
        };
        let loss = match content(files.views.get(row)) {
            Content::Measurements => "16-bit, 32-bit or float values, which are cut to 8 bits",
            // A photo or a drawing with a palette is wanted for its colours.
            Content::Indices if self.is_mask || options.mode == Mode::Gray => {
                "the indices of a palette, which are replaced by colours"
            }
            Content::Indices | Content::Colours => return,
        };
        self.warning.get_or_init(|| {
            format!(
                "decode_image (stage {}): field {:?} has images that hold {loss}; to keep the \
                 values of a mask or a depth map, pass mode=\"unchanged\"",
                self.origin.number + 1,
                self.field
            )
        });
    }
}

struct Link {
    origin: StageRef,
    op: ImageOp,
    /// The indices of the stage's fields among the tracks.
    tracks: Vec<usize>,
}

impl Chain {
    pub fn push(&mut self, origin: StageRef, op: ImageOp, fixed: bool) {
        let mut tracks = Vec::new();
        for field in &op.fields {
            let index = self.tracks.iter().take_while(|track| *track.field != **field).count();
            if index == self.tracks.len() {
                let field = field.as_str().into();
                self.tracks.push(Track {
                    field,
                    decode: None,
                    origin,
                    resized: false,
                    fixed,
                    is_mask: false,
                    warning: OnceLock::new(),
                });
            }
            let track = &mut self.tracks[index];
            track.fixed = fixed;
            track.is_mask |= *field != op.fields[0];
            match &op.action {
                Action::Decode(options) => track.decode = Some(*options),
                Action::Geometry(geometry) if geometry.resizes() => {
                    if track.decode.is_none() && !track.resized {
                        track.origin = origin;
                    }
                    track.resized = true;
                }
                _ => {}
            }
            tracks.push(index);
        }
        if matches!(&op.action, Action::Geometry(geometry) if geometry.resizes()) {
            self.shares.push(origin.index);
        }
        self.links.push(Link { origin, op, tracks });
    }

    /// Takes over the stages of a chain on other fields.
    pub fn append(&mut self, other: Self) {
        for mut link in other.links {
            for index in &mut link.tracks {
                *index += self.tracks.len();
            }
            self.links.push(link);
        }
        self.tracks.extend(other.tracks);
        self.shares.append(other.shares);
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.tracks.iter().map(|track| &*track.field)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.tracks.iter().filter_map(|track| track.warning.get().cloned())
    }

    pub fn is_heavy(&self) -> bool {
        self.links.iter().any(|link| link.op.heavy)
    }

    pub fn describe(&self) -> String {
        let kinds: Vec<_> = self.links.iter().map(|link| link.origin.kind).collect();
        let fused = if kinds.len() > 1 { ", in one pass" } else { "" };
        format!("{}: {}{fused}", kinds.join(" + "), self.fields().collect::<Vec<_>>().join(", "))
    }

    pub fn run(
        &self,
        table: &mut Table,
        context: &Context,
        stopwatch: &mut Stopwatch,
    ) -> Result<(), RowError> {
        let take = |track: &Track| {
            let column = take_column(table, &track.field);
            let column = column.and_then(|column| match rows::first_null(&column) {
                Some(row) => Err(rows::missing(row, &track.field)),
                None => Ok(column),
            });
            column.map_err(|error| track.origin.annotate(error))
        };
        let inputs = self.tracks.iter().map(take).collect::<Result<Vec<_>, _>>()?;
        // A panic drops the renderer, with whatever state it was left in.
        let mut renderer = RENDERER.take().unwrap_or_default();
        if self.shares.is_due(self.tracks.iter().any(|track| track.decode.is_some())) {
            renderer.start_timing();
        }
        let outputs = self.render(&inputs, &mut renderer, context, stopwatch);
        // A bad first record leaves it running.
        renderer.stop_timing();
        RENDERER.set(Some(renderer));
        self.shares.lap(stopwatch, self.tracks[0].origin.index);
        for (track, output) in self.tracks.iter().zip(outputs?) {
            table.columns.insert(0, (track.field.clone(), output.finish()));
        }
        Ok(())
    }

    fn render(
        &self,
        inputs: &[Column],
        renderer: &mut Renderer,
        context: &Context,
        stopwatch: &mut Stopwatch,
    ) -> Result<Vec<RowWriter>, RowError> {
        let rows = context.records.len();
        // The size that a stage gives depends on the size before it, and never on its draws.
        let uniform = inputs.iter().all(rows::is_uniform);
        let writer = |(track, input): (&Track, &Column)| {
            RowWriter::new(pixel_dtype(input), rows, track.fixed || uniform || rows == 1)
        };
        let mut writers: Vec<_> = self.tracks.iter().zip(inputs).map(writer).collect();
        let mut canvases: Vec<_> = inputs.iter().map(|_| Canvas::new()).collect();
        let (mut steps, mut adjustments) = (Vec::new(), Vec::new());
        for row in 0..rows {
            context.progress.store(row, Relaxed);
            let fail = |origin: StageRef, index: usize, why: String| {
                origin.annotate(fault(row, &self.tracks[index].field, why))
            };
            for (index, (track, input)) in self.tracks.iter().zip(inputs).enumerate() {
                if let Some((ahead, _)) = input.array((row + PREFETCH_ROWS).min(rows - 1))
                    && ahead.len() <= MAX_PREFETCH_BYTES
                {
                    prefetch(ahead);
                }
                let loaded = canvases[index].load(input, row, track.decode);
                loaded.map_err(|why| fail(track.origin, index, why))?;
                track.check_values_survive(input, row);
            }
            for (link, Link { origin, op, tracks }) in self.links.iter().enumerate() {
                let image = tracks[0];
                match &op.action {
                    Action::Decode(_) => {}
                    Action::Geometry(geometry) => {
                        steps.clear();
                        let mut draws = context.draws(origin.key, row);
                        (geometry.draw(canvases[image].size, &mut draws, &mut steps))
                            .map_err(|why| fail(*origin, image, why))?;
                        (self.queue(&steps, tracks, &mut canvases))
                            .map_err(|(index, why)| fail(*origin, index, why))?;
                    }
                    Action::Paint(paint) => {
                        let (canvas, renders) = (&mut canvases[image], self.tracks[image].origin);
                        let (size, channels) = (canvas.size, canvas.channels());
                        if !matches!(channels, 1 | 3) {
                            let why = format!("it has {channels} channels, not 1 or 3");
                            return Err(fail(*origin, image, why));
                        }
                        let pixels = if !self.moves_after(link, image) {
                            canvas.write(renderer, &mut writers[image], row)
                        } else {
                            canvas.render_to_scratch(renderer)
                        };
                        let pixels = pixels.map_err(|why| fail(renders, image, why))?;
                        self.shares.lap(stopwatch, renders.index);
                        adjustments.clear();
                        paint.draw(size, &mut context.draws(origin.key, row), &mut adjustments);
                        for &adjustment in &adjustments {
                            renderer.adjust(pixels, size, channels, adjustment);
                        }
                        stopwatch.lap(origin.index);
                    }
                }
            }
            for (index, (canvas, writer)) in canvases.iter_mut().zip(&mut writers).enumerate() {
                let written = canvas.write(renderer, writer, row);
                written.map_err(|why| fail(self.tracks[index].origin, index, why))?;
            }
            if row == 0
                && let Some(shares) = renderer.stop_timing()
            {
                self.shares.record(shares);
            }
        }
        Ok(writers)
    }

    /// Queues steps on an image and its masks, or says which of them refuses and why.
    #[inline]
    fn queue(
        &self,
        steps: &[Step],
        tracks: &[usize],
        canvases: &mut [Canvas],
    ) -> Result<(), (usize, String)> {
        let (image, size) = (tracks[0], canvases[tracks[0]].size);
        for &index in tracks {
            let (own, name) = (canvases[index].size, &self.tracks[image].field);
            if own != size {
                let why = format!(
                    "the mask is {} by {}, but {name:?} is {} by {}",
                    own.height, own.width, size.height, size.width
                );
                return Err((index, why));
            }
            canvases[index].push(steps, index != image).map_err(|why| (index, why))?;
        }
        Ok(())
    }

    /// Whether a stage after `link` moves the pixels of a track.
    fn moves_after(&self, link: usize, track: usize) -> bool {
        let mut later = self.links[link..].iter().filter(|later| later.tracks.contains(&track));
        later.any(|later| matches!(later.op.action, Action::Geometry(_)))
    }
}
