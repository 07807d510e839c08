//! `mixup`: mixes each record of a batch with the one before it, as torchvision's MixUp and CutMix do.

use std::ops::Range;

use forebay_columns::{Column, Dense, RowError, Table};
use forebay_plan::{DType, Draws, Result, Shape, StageKey, stages};

use crate::{
    args::ensure,
    context::{Context, FILLER, Live, fault, take_column},
    convert::{blend, number},
    flat,
    image::image_type,
    op::{Op, TableOp},
    scope::{Scope, Type, distinct},
};

const MAX_CLASSES: usize = 1 << 24;
const MAX_ALPHA: f64 = 1e6;
/// With more, a last dimension is taken for the width.
const MAX_CHANNELS: usize = 4;

pub(super) fn plan(stage: stages::Mixup, key: StageKey, scope: &mut Scope) -> Result<Op> {
    let stages::Mixup { field, label, classes, alpha, cutmix_alpha } = &stage;
    distinct([field, label])?;
    ensure((1..=MAX_CLASSES).contains(classes), "classes must be from 1 to 16777216")?;
    let is_valid = |alpha: &&f64| **alpha == 0.0 || (1.0 / MAX_ALPHA..=MAX_ALPHA).contains(*alpha);
    ensure([alpha, cutmix_alpha].iter().all(is_valid), "an alpha must be 0, or from 1e-6 to 1e6")?;
    ensure(alpha + cutmix_alpha > 0.0, "alpha or cutmix_alpha must be above 0")?;

    let known =
        if *cutmix_alpha > 0.0 { image_type(scope, field)? } else { scope.numbers(field)? };
    if let Some(known) = &known {
        if matches!(known.shape, Shape::Ragged(_)) {
            return Err(known.refuse(field, "but records must have one shape; pad it in batch"));
        }
        if *alpha > 0.0 && known.dtype != DType::U8 && !known.dtype.is_float() {
            return Err(known.refuse(field, "but blending takes uint8 or floats; cast it first"));
        }
    }
    if let Some(known) = scope.numbers(label)? {
        let fits = match &known.shape {
            Shape::Array(dims) => match dims[..] {
                [] => true,
                [len] => len.is_none_or(|len| len == 1 || len == *classes),
                _ => false,
            },
            Shape::Ragged(_) => false,
            Shape::Unknown => true,
        };
        if !fits {
            return Err(known.refuse(label, &format!("but {}", label_shapes(*classes))));
        }
    }
    scope.set(label, Some(Type::new(DType::F32, Shape::Array(vec![Some(*classes)]))))?;
    let is_planar = known.is_some_and(|known| known.planar);
    Ok(Op::table(Mixup { stage, key, is_planar }))
}

fn label_shapes(classes: usize) -> String {
    format!("a label is a class's number, or a probability for each of the {classes} classes")
}

struct Mixup {
    stage: stages::Mixup,
    key: StageKey,
    is_planar: bool,
}

/// How the records of one batch are mixed.
enum Mix {
    Blend,
    /// These bytes of each record come from its partner.
    Paste(Vec<Range<usize>>),
}

impl Mixup {
    /// The mix for records of this shape, and the weight that a record keeps in it.
    fn draw(&self, shape: &[usize], dtype: DType, mut draws: Draws) -> Result<(Mix, f64), String> {
        let stages::Mixup { alpha, cutmix_alpha, .. } = self.stage;
        let picks_cutmix = draws.chance(0.5);
        if cutmix_alpha == 0.0 || (alpha > 0.0 && !picks_cutmix) {
            return Ok((Mix::Blend, draws.beta(alpha)));
        }
        // After Python, only the sizes tell where the channels are.
        let (planes, height, width, channels) = match *shape {
            [height, width] => (1, height, width, 1),
            [ref frames @ .., a, b, c] if frames.len() <= 1 => {
                let frames: usize = frames.iter().product();
                let is_planar = self.is_planar || (a <= MAX_CHANNELS && c > MAX_CHANNELS);
                if is_planar { (frames * a, b, c, 1) } else { (frames, a, b, c) }
            }
            _ => return Err(format!("its shape {shape:?} is not that of an image")),
        };
        let reach = 0.5 * (1.0 - draws.beta(cutmix_alpha)).sqrt();
        let [rows, columns] = [height, width].map(|side| {
            let (centre, half) =
                (draws.below(side as u64) as usize, (reach * side as f64) as usize);
            centre.saturating_sub(half)..side.min(centre + half)
        });
        let pixel = channels * dtype.size().unwrap_or(1);
        let mut lines = Vec::new();
        for plane in 0..planes {
            for start in rows.clone().map(|y| (plane * height + y) * width) {
                lines.push((start + columns.start) * pixel..(start + columns.end) * pixel);
            }
        }
        let pasted = (rows.len() * columns.len()) as f64 / (height * width).max(1) as f64;
        Ok((Mix::Paste(lines), 1.0 - pasted))
    }

    /// Adds `weight` times a row's probabilities to `out`.
    fn add_label(
        &self,
        labels: &Column,
        row: usize,
        weight: f64,
        out: &mut [f32],
    ) -> Result<(), RowError> {
        let refuse = |problem: String| Err(fault(row, &self.stage.label, problem));
        let (bytes, shape) = labels.array(row).unwrap_or_default();
        let mut values = vec![0.0; shape.iter().product()];
        number::load_floats(bytes, labels.dtype(), &mut values);
        match values[..] {
            _ if shape == [out.len()] && out.len() > 1 => {
                if let Some(value) = values.iter().find(|value| !(0.0..=1.0).contains(*value)) {
                    return refuse(format!("it holds {value}, but {}", label_shapes(out.len())));
                }
                out.iter_mut().zip(values).for_each(|(out, value)| *out += (weight * value) as f32);
            }
            [class] if class.fract() == 0.0 && (0.0..out.len() as f64).contains(&class) => {
                out[class as usize] += weight as f32;
            }
            [class] => return refuse(format!("{class} is no class from 0 to {}", out.len() - 1)),
            _ => return refuse(format!("its shape is {shape:?}, but {}", label_shapes(out.len()))),
        }
        Ok(())
    }
}

impl TableOp for Mixup {
    fn prune(&mut self, live: &mut Live) -> bool {
        let fields = [&self.stage.field, &self.stage.label];
        let needed = fields.iter().any(|field| live.contains(*field));
        if needed {
            live.extend(fields.map(String::clone));
        }
        needed
    }

    fn touches(&self, field: &str) -> bool {
        field == self.stage.field || field == self.stage.label
    }

    fn describe(&self) -> String {
        format!("{} and {}, on each batch", self.stage.field, self.stage.label)
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let stages::Mixup { field, label, classes, .. } = &self.stage;
        let labels = take_column(table, label)?;
        let mut mixed_labels = Dense::stale(DType::F32, vec![table.rows, *classes]);
        mixed_labels.data.fill(0);
        let real = context.records.iter().take_while(|&&record| record != FILLER).count();
        if real > 0 {
            let images = take_column(table, field)?;
            let shape = flat::shape(&images, 0);
            if let Some(row) = (1..table.rows).find(|&row| flat::shape(&images, row) != shape) {
                return Err(fault(row, field, "its shape differs from that of the batch's first"));
            }
            // The batch's first record stands for it in the draws.
            let drawn = self.draw(&shape, images.dtype(), context.draws(self.key, 0));
            let (mix, weight) = drawn.map_err(|why| fault(0, field, why))?;
            let partner = |row: usize| if row < real { (row + real - 1) % real } else { row };
            let outputs = mixed_labels.data.typed_mut().chunks_exact_mut(*classes);
            for (row, out) in outputs.take(real).enumerate() {
                self.add_label(&labels, row, weight, out)?;
                self.add_label(&labels, partner(row), 1.0 - weight, out)?;
            }
            let mut mixed = Dense::stale(images.dtype(), [vec![table.rows], shape].concat());
            let (len, dtype) = (mixed.row_bytes(), mixed.dtype);
            let image = |row: usize| images.array(row).unwrap_or_default().0;
            for row in 0..table.rows {
                let (own, other) = (image(row), image(partner(row)));
                let out = &mut mixed.data[row * len..][..len];
                match &mix {
                    Mix::Blend => blend(own, other, weight, dtype, out),
                    Mix::Paste(lines) => {
                        out.copy_from_slice(own);
                        for line in lines {
                            out[line.clone()].copy_from_slice(&other[line.clone()]);
                        }
                    }
                }
            }
            table.set(field.as_str(), mixed);
        }
        table.set(label.as_str(), mixed_labels);
        Ok(())
    }
}
