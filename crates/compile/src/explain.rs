//! A job's plan as text.

use forebay_plan::human_bytes;

use crate::{InputPlan, JobPlan, Reading};

impl JobPlan {
    /// The plan as text, with the [advice](Self::advice) for a process with `threads` threads.
    pub fn explain(&self, threads: usize) -> String {
        let mut lines: Vec<_> = self.inputs.iter().flat_map(|input| explain_input(input)).collect();
        lines.extend(self.program.explain());
        if self.program.maps().next().is_none() {
            let fields = self.program.schema().fields.iter().map(ToString::to_string);
            lines.push(format!("fields: {}", fields.collect::<Vec<_>>().join(", ")));
        }
        lines.extend(self.advice(threads).iter().map(|advice| format!("advice: {advice}")));
        lines.join("\n")
    }
}

fn explain_input(input: &InputPlan) -> [String; 3] {
    let manifest = &input.manifest;
    let source = format!(
        "{}: {} records in {} shards, {}",
        input.source.format.kind(),
        manifest.records(),
        manifest.shards.len(),
        human_bytes(manifest.bytes())
    );
    let reading = match input.read.reading {
        _ if manifest.resident => "from the trainer's memory".to_owned(),
        _ if input.read.has_imposed_blocks => format!(
            "a file's own blocks, each unpacked once, into memory or the spill folder; {} at a time",
            human_bytes(input.read.unpacked_bytes * input.order.interleave().unwrap_or(1)),
        ),
        Reading::Direct => "each batch's own records, read amplification 1.0".to_owned(),
        Reading::Windows => {
            let records = input.order.sizes().block.min(manifest.records());
            format!(
                "{} at a time into windows of {}; read amplification 1.0 for a service, and for \
                 each embedded rank",
                human_bytes(records * input.read.row_bytes),
                human_bytes(input.read.window_bytes),
            )
        }
    };
    [source, format!("order: {}", input.identity().order), format!("read: {reading}")]
}
