//! `decode_image`: turns the bytes of an image file into pixels.

use forebay_columns::{RowError, Table};
use forebay_image::{DecodeOptions, Mode, Sample, decode_unchanged};
use forebay_plan::{
    DType, Error, Plan, Result, Shape,
    stages::{self, ImageMode},
};

use crate::{
    Fault,
    context::{Context, StageRef, fault, take_column},
    image::{Action, ImageOp},
    op::Op,
    rows::{self, RowWriter},
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::DecodeImage, scope: &mut Scope) -> Result<Op> {
    let stages::DecodeImage { field, mode, apply_exif_orientation, draft } = stage;
    let mode = match mode {
        ImageMode::Rgb => Mode::Rgb,
        ImageMode::Gray => Mode::Gray,
        ImageMode::Rgba => Mode::Rgba,
        ImageMode::Unchanged => return Ok(Op::Nothing),
    };
    let mut dims = vec![None, None, Some(mode.channels())];
    if scope.get(&field)? == Some(Type::new(DType::Bytes, Shape::Ragged(Vec::new()))) {
        // A list of files makes a clip.
        dims.insert(0, None);
    } else {
        scope.bytes(&field)?;
    }
    scope.set(&field, Some(Type::new(DType::U8, Shape::Array(dims))))?;
    let action = Action::Decode(DecodeOptions { mode, apply_exif_orientation, draft });
    Ok(Op::Image(ImageOp::new(field, action, true)))
}

/// `decode_image(mode="unchanged")`. Only the files tell its dtype, so like a `map` it ends a
/// section, and the stages after it are planned when records arrive.
pub(crate) struct DecodeUnchanged {
    pub origin: StageRef,
    pub field: String,
    apply_exif_orientation: bool,
    skips_errors: bool,
}

impl DecodeUnchanged {
    pub fn new(stage: &stages::DecodeImage, plan: &Plan, index: usize) -> Self {
        Self {
            origin: StageRef::new(plan, index),
            field: stage.field.clone(),
            apply_exif_orientation: stage.apply_exif_orientation,
            skips_errors: plan.error_limit().is_some(),
        }
    }

    /// Takes `scope` from before the stage to after it.
    pub fn check(&self, plan: &Plan, scope: &mut Scope) -> Result<()> {
        let checked = scope.bytes(&self.field).and_then(|()| scope.set(&self.field, None));
        checked.map_err(|error| plan.stage_error(self.origin.index, error))
    }

    pub fn run(&self, table: &mut Table, context: &Context) -> Result<(), Fault> {
        let annotate = |error: RowError| self.origin.annotate(error);
        let bad = |row: usize, why: String| annotate(fault(row, &self.field, why));
        let column = take_column(table, &self.field).map_err(annotate)?;
        let files = rows::into_views(column, &self.field).map_err(annotate)?;
        let mut output = None;
        for (row, file) in files.iter().enumerate() {
            context.set_row(row);
            let image = decode_unchanged(file, self.apply_exif_orientation)
                .map_err(|error| bad(row, error.to_string()))?;
            let own = dtype(image.sample);
            let (first, writer) =
                output.get_or_insert_with(|| (own, RowWriter::new(own, files.len(), false)));
            if own != *first {
                let why = format!(
                    "the image holds {own}, but others hold {first}; save them all with one type"
                );
                // Which of them to skip would depend on how the batch is cut into parts.
                return Err(match bad(row, why) {
                    error if self.skips_errors => Error::data(error.message).into(),
                    error => error.into(),
                });
            }
            let shape = [image.size.height, image.size.width, image.channels];
            writer.next(row, &shape).map_err(|why| bad(row, why))?.copy_from_slice(&image.data);
        }
        let writer = output.map_or_else(|| RowWriter::new(DType::U8, 0, false), |output| output.1);
        table.set(self.field.as_str(), writer.finish());
        Ok(())
    }
}

fn dtype(sample: Sample) -> DType {
    match sample {
        Sample::U8 => DType::U8,
        Sample::I8 => DType::I8,
        Sample::U16 => DType::U16,
        Sample::I16 => DType::I16,
        Sample::U32 => DType::U32,
        Sample::I32 => DType::I32,
        Sample::F16 => DType::F16,
        Sample::F32 => DType::F32,
        Sample::F64 => DType::F64,
    }
}
