//! Takes each row of a part through a chain's stages.

use std::{cell::Cell, sync::Arc};

use forebay_columns::{Column, RowError, Table, prefetch};
use forebay_image::{Adjustment, Affine, Filter, Renderer, Step};

use super::{
    Action, Boxes, Chain, Geometry, Paint, boxes,
    canvas::{Canvas, describe, pixel_dtype},
    chain::{Link, Track},
};
use crate::{
    context::{Context, StageRef, Stopwatch, fault, take_column},
    rows::{self, RowWriter},
};

/// Longer rows give the CPU time to notice that they are read in order.
const MAX_PREFETCH_BYTES: usize = 8 << 10;
const PREFETCH_ROWS: usize = 2;

thread_local!(static RENDERER: Cell<Option<Box<Renderer>>> = const { Cell::new(None) });

impl Chain {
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
        let take_boxes = |(field, origin): &(Arc<str>, StageRef)| {
            let boxes = take_column(table, field).and_then(|column| Boxes::read(column, field));
            boxes.map_err(|error| origin.annotate(error))
        };
        let mut boxes = self.box_fields.iter().map(take_boxes).collect::<Result<Vec<_>, _>>()?;
        // A panic drops the renderer, with whatever state it was left in.
        let mut renderer = RENDERER.take().unwrap_or_default();
        if self.shares.is_due(self.tracks.iter().any(|track| track.decode.is_some())) {
            renderer.start_timing();
        }
        let outputs = Run::new(self, &inputs, &mut boxes, &mut renderer, context).all(stopwatch);
        // A bad first record leaves it running.
        renderer.stop_timing();
        RENDERER.set(Some(renderer));
        self.shares.lap(stopwatch, self.tracks[0].origin.index);
        for (track, output) in self.tracks.iter().zip(outputs?) {
            table.columns.insert(0, (track.field.clone(), output.finish()));
        }
        for ((field, _), boxes) in self.box_fields.iter().zip(boxes) {
            table.set(field.clone(), boxes.finish());
        }
        Ok(())
    }
}

/// One run of a chain. Its lists have an entry for each track.
struct Run<'a> {
    chain: &'a Chain,
    inputs: &'a [Column],
    canvases: Vec<Canvas<'a>>,
    writers: Vec<RowWriter>,
    boxes: &'a mut [Boxes],
    renderer: &'a mut Renderer,
    context: &'a Context<'a>,
    row: usize,
    steps: Vec<Step>,
    adjustments: Vec<Adjustment>,
}

impl<'a> Run<'a> {
    fn new(
        chain: &'a Chain,
        inputs: &'a [Column],
        boxes: &'a mut [Boxes],
        renderer: &'a mut Renderer,
        context: &'a Context<'a>,
    ) -> Self {
        let rows = context.records.len();
        // The size that a stage gives depends on the size before it, and never on its draws.
        let uniform = inputs.iter().all(rows::is_uniform);
        let writer = |(track, input): (&Track, &Column)| {
            RowWriter::new(pixel_dtype(input), rows, track.fixed || uniform || rows == 1)
        };
        Self {
            chain,
            inputs,
            canvases: inputs.iter().map(|_| Canvas::new()).collect(),
            writers: chain.tracks.iter().zip(inputs).map(writer).collect(),
            boxes,
            renderer,
            context,
            row: 0,
            steps: Vec::new(),
            adjustments: Vec::new(),
        }
    }

    /// Renders every row.
    fn all(mut self, stopwatch: &mut Stopwatch) -> Result<Vec<RowWriter>, RowError> {
        let chain = self.chain;
        for row in 0..self.context.records.len() {
            self.row = row;
            self.context.set_row(row);
            self.load()?;
            for (place, link) in chain.links.iter().enumerate() {
                self.check_sizes(link)?;
                match &link.op.action {
                    Action::Decode(_) => {}
                    Action::Geometry(geometry) => self.move_pixels(link, &**geometry)?,
                    Action::Paint(paint, p) => self.paint(place, &**paint, *p, stopwatch)?,
                }
            }
            for (index, track) in chain.tracks.iter().enumerate() {
                let writer = &mut self.writers[index];
                let written = self.canvases[index].write(self.renderer, writer, row);
                written.map(drop).map_err(|why| self.fail(track.origin, index, why))?;
            }
            if row == 0
                && let Some(shares) = self.renderer.stop_timing()
            {
                chain.shares.record(shares);
            }
        }
        Ok(self.writers)
    }

    #[inline]
    fn load(&mut self) -> Result<(), RowError> {
        let ahead = (self.row + PREFETCH_ROWS).min(self.context.records.len() - 1);
        for (index, (track, input)) in self.chain.tracks.iter().zip(self.inputs).enumerate() {
            if let Some((ahead, _)) = input.array(ahead)
                && ahead.len() <= MAX_PREFETCH_BYTES
            {
                prefetch(ahead);
            }
            let loaded = self.canvases[index].load(input, self.row, track.decode, track.has_frames);
            loaded.map_err(|why| self.fail(track.origin, index, why))?;
            track.check_values_survive(input, self.row);
        }
        Ok(())
    }

    #[inline]
    fn check_sizes(&self, link: &Link) -> Result<(), RowError> {
        let size = |track: usize| self.canvases[track].size;
        let image = link.tracks[0];
        let Some(&mask) = link.tracks[1..].iter().find(|&&mask| size(mask) != size(image)) else {
            return Ok(());
        };
        let (own, name, other) = (describe(size(mask)), &link.op.image, describe(size(image)));
        let shapes = "a mask is [height, width], and several are [count, height, width, 1]";
        let problem = format!("the mask is {own}, but {name:?} is {other}; {shapes}");
        Err(self.fail(link.origin, mask, problem))
    }

    /// Queues a stage's steps on the image and its masks, and applies them to its boxes.
    #[inline]
    fn move_pixels(&mut self, link: &Link, geometry: &dyn Geometry) -> Result<(), RowError> {
        let Link { origin, op, tracks, .. } = link;
        let (image, size) = (tracks[0], self.canvases[tracks[0]].size);
        self.steps.clear();
        let drawn =
            geometry.draw(size, &mut self.context.draws(origin.key, self.row), &mut self.steps);
        drawn.map_err(|why| self.fail(*origin, image, why))?;
        for &step in &self.steps {
            self.canvases[image].push(step).map_err(|why| self.fail(*origin, image, why))?;
            for (&track, mask) in tracks[1..].iter().zip(&op.masks) {
                let step = match step {
                    Step::Resize(size, _) => Step::Resize(size, Filter::Nearest),
                    step => step,
                };
                let pushed = self.canvases[track].push_filling(step, &mask.fill, self.renderer);
                pushed.map_err(|why| self.fail(*origin, track, why))?;
            }
        }
        for &index in link.boxes.iter().filter(|_| !self.steps.is_empty()) {
            let change = |edges| boxes::after_steps(edges, size, &self.steps);
            self.boxes[index].change(self.row, op.box_format, change);
        }
        Ok(())
    }

    /// Applies the adjustments of the stage at `place` in the chain.
    fn paint(
        &mut self,
        place: usize,
        paint: &dyn Paint,
        p: f64,
        stopwatch: &mut Stopwatch,
    ) -> Result<(), RowError> {
        let chain = self.chain;
        let Link { origin, op, tracks, boxes } = &chain.links[place];
        let image = tracks[0];
        let (size, channels) = (self.canvases[image].size, self.canvases[image].channels());
        if !matches!(channels, 1 | 3) {
            return Err(self.fail(
                *origin,
                image,
                format!("it has {channels} channels, not 1 or 3"),
            ));
        }
        let mut draws = self.context.draws(origin.key, self.row);
        self.adjustments.clear();
        paint.draw(size, &mut draws, &mut self.adjustments);
        // This is drawn last, so that `p` decides only whether an image gets its adjustments.
        if !draws.chance(p) {
            return Ok(());
        }

        let adjustments = std::mem::take(&mut self.adjustments);
        let mut has_lapped = false;
        self.change_frames(place, image, |renderer, frame| {
            if !std::mem::replace(&mut has_lapped, true) {
                chain.shares.lap(stopwatch, chain.tracks[image].origin.index);
            }
            for &adjustment in &adjustments {
                renderer.adjust(frame, size, channels, adjustment);
            }
        })?;
        for map in adjustments.iter().filter_map(|adjustment| adjustment.affine(size)) {
            for (&track, mask) in tracks[1..].iter().zip(&op.masks) {
                self.warp_mask(place, track, map, &mask.fill)?;
            }
            for &index in boxes {
                let change = |edges| boxes::after_warp(edges, size, map);
                self.boxes[index].change(self.row, op.box_format, change);
            }
        }
        self.adjustments = adjustments;
        stopwatch.lap(origin.index);
        Ok(())
    }

    fn warp_mask(
        &mut self,
        place: usize,
        track: usize,
        map: Affine,
        fill: &[u8],
    ) -> Result<(), RowError> {
        let (size, pixel) =
            (self.canvases[track].size, fill.repeat(self.canvases[track].channels()));
        self.change_frames(place, track, |renderer, frame| renderer.warp(frame, size, map, &pixel))
    }

    /// Renders a track as far as the stage at `place`, and has `change` work on each frame in place.
    fn change_frames(
        &mut self,
        place: usize,
        track: usize,
        mut change: impl FnMut(&mut Renderer, &mut [u8]),
    ) -> Result<(), RowError> {
        let mut later =
            self.chain.links[place..].iter().filter(|link| link.tracks.contains(&track));
        let is_moved_later = later.any(|link| matches!(link.op.action, Action::Geometry(_)));
        let canvas = &mut self.canvases[track];
        let frame_bytes = canvas.frame_bytes();
        let pixels = match is_moved_later {
            true => canvas.render_to_scratch(self.renderer),
            false => canvas.write(self.renderer, &mut self.writers[track], self.row),
        };
        match pixels {
            Ok(pixels) => {
                pixels.chunks_exact_mut(frame_bytes).for_each(|frame| change(self.renderer, frame));
                Ok(())
            }
            Err(why) => Err(self.fail(self.chain.tracks[track].origin, track, why)),
        }
    }

    #[cold]
    fn fail(&self, origin: StageRef, track: usize, why: String) -> RowError {
        origin.annotate(fault(self.row, &self.chain.tracks[track].field, why))
    }
}
