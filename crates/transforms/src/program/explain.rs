//! A program as text.

use forebay_plan::{
    Field, Shape, Stage,
    stages::{ImageMode, Role},
};

use super::{Program, list};
use crate::{
    checker::End, context::StageRef, convert::Conversion, planner::Pass, section::Section,
};

impl Program {
    /// The plan, a line for each pass.
    pub fn explain(&self) -> Vec<String> {
        let mut read = format!("read: {}", list(&self.source_fields));
        if self.unread_fields > 0 {
            read += &format!(" ({} more never read)", self.unread_fields);
        }
        let mut lines = vec![read];
        let size = self.batcher.size;
        let mut fill = (self.batcher.mask.as_ref())
            .map(|mask| format!("batch: fill to {size} rows and add {mask}"));
        for section in &self.sections {
            match section.planned() {
                Some(planned) => lines.extend(planned.passes.iter().map(Pass::describe)),
                None => lines.extend(self.explain_deferred(section)),
            }
            match &section.end {
                End::Map(map) if map.is_dataset() => {
                    // Nothing is read before it.
                    lines = vec![format!("read: {}, a few records in each call", map.function)];
                }
                End::Load(load) => lines.push(load.describe()),
                End::Decode(decode) => {
                    lines.push(format!("decode_image: {}, unchanged", decode.field));
                }
                End::Map(map) => {
                    lines.extend(fill.take_if(|_| map.batched));
                    let unit = if map.batched { "batch" } else { "record" };
                    lines.push(format!("map: {}, on each {unit}", map.function));
                }
                End::Cache => {
                    let path = self.plan.cache().and_then(|(_, cache)| cache.path.as_deref());
                    let fields = self.cached_fields().map_or("all fields".into(), list);
                    lines.push(format!("cache: {fields}, in {}", path.unwrap_or("memory")));
                }
                // It has a pass of its own, which comes next.
                End::Join if self.plan.packing().is_some() => {}
                End::Join => lines.push("sliding_window: join consecutive records".into()),
                End::Collate => self.explain_batch(&mut lines),
                End::Last => {}
            }
        }
        let on_trainer = self.on_trainer.iter().map(Conversion::describe).chain(fill);
        lines.extend(on_trainer.map(|line| format!("on the trainer, {line}")));
        lines
    }

    fn explain_deferred(&self, section: &Section) -> impl Iterator<Item = String> {
        let stages = self.plan.stages()[section.stages.clone()].iter();
        let built_in =
            stages.filter(|stage| stage.role() == Role::Transform && stage.function().is_none());
        let built_in = built_in.filter(|stage| stage.root().is_none());
        let built_in = built_in.filter(
            |stage| !matches!(stage, Stage::DecodeImage(own) if own.mode == ImageMode::Unchanged),
        );
        let when = match self.maps().next() {
            Some(_) => "Python has given the fields",
            None => "the images have shown their dtype",
        };
        built_in.map(move |stage| format!("{}: planned when {when}", stage.kind()))
    }

    fn explain_batch(&self, lines: &mut Vec<String>) {
        lines.extend(self.unused_stages.iter().map(|StageRef { kind, number, .. }| {
            format!("{kind} (stage {}): not run, as nothing uses its result", number + 1)
        }));
        let padded = |name: &str| self.batcher.pad.contains_key(name);
        let describe = |field: &Field| match field.shape {
            Shape::Ragged(_) if padded(&field.name) => format!("{field} padded"),
            _ => field.to_string(),
        };
        lines.push(match &self.part {
            Some(part) => {
                format!("batch: {}", list(&part.fields.iter().map(describe).collect::<Vec<_>>()))
            }
            None if self.maps().next().is_none() => "batch: the fields of the records".into(),
            None => "batch: the fields that Python gives".into(),
        });
    }
}
