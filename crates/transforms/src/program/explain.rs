//! A program as text.

use forebay_plan::{Field, Sequence, Shape};

use super::{Program, list};
use crate::{checker::End, op::Origin, planner::Step, section::Section};

impl Program {
    /// The plan, a line for each step.
    pub fn explain(&self) -> Vec<String> {
        let mut read = format!("read: {}", list(&self.source_fields));
        if self.unread_fields > 0 {
            read += &format!(" ({} more never read)", self.unread_fields);
        }
        let mut lines = vec![read];
        for section in &self.sections {
            match section.planned() {
                Some(planned) => lines.extend(planned.steps.iter().map(Step::describe)),
                None => lines.extend(self.explain_deferred(section)),
            }
            match &section.end {
                End::Map(map) => {
                    let unit = if map.batched { "batch" } else { "record" };
                    lines.push(format!("map: {}, on each {unit}", map.function));
                }
                End::Cache => {
                    let path = self.cache.as_ref().and_then(|cache| cache.path.as_deref());
                    let fields = self.cached_fields().map_or("all fields".into(), list);
                    lines.push(format!("cache: {fields}, in {}", path.unwrap_or("memory")));
                }
                End::Collate => self.explain_batch(&mut lines),
                End::Last => {}
            }
        }
        lines
    }

    fn explain_deferred(&self, section: &Section) -> impl Iterator<Item = String> {
        let is_step = |kind: &str| {
            !Sequence::KINDS.contains(&kind) && !["map", "cache", "skip_errors"].contains(&kind)
        };
        let kinds = self.kinds[section.stages.clone()].iter().filter(move |kind| is_step(kind));
        kinds.map(|kind| format!("{kind}: planned when map's fields are known"))
    }

    fn explain_batch(&self, lines: &mut Vec<String>) {
        lines.extend(self.unused_stages.iter().map(|Origin { kind, index, .. }| {
            format!("{kind} (stage {}): not run, as nothing uses its result", index + 1)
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
            None => "batch: the fields that come of map".into(),
        });
        lines.extend(self.on_trainer.iter().map(|c| format!("on the trainer, {}", c.describe())));
        let place = if self.maps_batches() { "" } else { "on the trainer, " };
        lines.extend(self.batcher.mask.iter().map(|mask| {
            format!("{place}batch: fill to {} rows and add {mask}", self.batcher.size)
        }));
    }
}
