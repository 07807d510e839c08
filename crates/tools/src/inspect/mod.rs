//! `forebay inspect`: what is in a data set.

mod images;
mod layout;
mod packed;
mod python;
mod sample;
mod starter;

use std::{io::Write, path::PathBuf};

use forebay_columns::Table;
use forebay_compile::JobPlan;
use forebay_formats::IndexStore;
use forebay_formats::ledger::Ledger;
use forebay_plan::{Branch, Job, Manifest, Pipeline, Plan, Result, Source, human_bytes};
use forebay_storage::Storage;

use self::sample::Sample;
use crate::{
    source::{self, Data, unwritable},
    text::{count, quoted, say, some_of, visible},
    views,
};

/// Wider names push their line out rather than the whole column.
const MAX_COLUMN: usize = 40;
/// From this many files on, listing and opening them is worth avoiding.
const MANY_FILES: usize = 10_000;
/// The most sources of a `mix` or a `concat` to describe.
const MAX_SOURCES: usize = 16;

/// The arguments of `forebay inspect`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// Also save the pipeline to start from, as a new pipeline file
    #[arg(short, long, value_name = "FILE.toml")]
    output: Option<PathBuf>,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
}

pub(crate) async fn run(arguments: Arguments, storage: &Storage) -> Result<()> {
    let mut given = arguments.data.pipeline(storage).await?;
    if !arguments.data.is_pipeline_file() {
        given = layout::follow(given, storage).await?;
    }
    let (plan, index) = (Plan::new(given.clone())?, arguments.index.as_deref());
    let mut pipeline = given.clone();
    let is_bare_source =
        given.stages.is_empty() && plan.inputs().is_empty() && plan.datasets().is_empty();
    for branch in plan.branches().iter().take(MAX_SOURCES) {
        if let Some(dataset) = branch.plan.source().dataset() {
            let note = "only its Python code can tell its records, and `forebay preview` runs that";
            say(visible(&format!("{}: {note}", dataset.factory)));
            say("");
            continue;
        }
        let opened = open(branch.plan.source(), storage, index).await;
        let (job, sample) = opened.map_err(|error| branch.name_in(error))?;
        describe_source(branch, &job, &sample);
        if is_bare_source {
            pipeline = starter::pipeline(given.source.clone(), job.manifest(), &sample)?;
        }
    }
    if let rest @ 1.. = plan.branch_count().saturating_sub(MAX_SOURCES) {
        say(format_args!("and {}\n", count(rest as u64, "more source")));
    }
    if !plan.is_plain() {
        describe_views(&plan, storage, index).await?;
    }
    say(if is_bare_source { "# A pipeline to start from" } else { "# The file's pipeline" });
    say(python::script(&pipeline));
    if let Some(path) = arguments.output {
        let file = std::fs::File::create_new(&path);
        let written = file.and_then(|mut file| file.write_all(pipeline.to_toml().as_bytes()));
        written.map_err(|error| unwritable(path, error))?;
    }
    Ok(())
}

/// The pipeline that `inspect` would suggest for a source.
pub(crate) async fn suggest(
    given: Pipeline,
    storage: &Storage,
    index: Option<&str>,
) -> Result<Pipeline> {
    let given = layout::follow(given, storage).await?;
    let (job, sample) = open(Plan::new(given.clone())?.source(), storage, index).await?;
    starter::pipeline(given.source, job.manifest(), &sample)
}

/// A source's stored records, and the first few of them.
async fn open(source: &Source, storage: &Storage, index: Option<&str>) -> Result<(Job, Sample)> {
    let indexes = IndexStore::new(storage.clone(), index)?;
    let job = source::open(source.to_pipeline(), &source::options(index), storage).await?;
    let ledger = Ledger::of(job.manifest(), storage).await.ok().flatten();
    let sample = Sample::read(&job, ledger.as_ref(), storage, &indexes).await?;
    Ok((job, sample))
}

fn describe_source(branch: &Branch, job: &Job, sample: &Sample) {
    if !branch.label.is_empty() {
        say(visible(&branch.label));
    }
    summarise(job);
    list_fields(&sample.table, &sample.types());
    for (name, reason) in &job.manifest().schema.left_out {
        say(visible(&format!("  {name} is left out: {reason}")));
    }
    say("");
}

/// Says what the pipeline makes of the stored records, unless that takes running the file's code.
async fn describe_views(plan: &Plan, storage: &Storage, index: Option<&str>) -> Result<()> {
    let lines = if plan.branches().iter().any(measures_with_python) {
        vec!["only its Python code can tell, which `forebay index` runs".to_owned()]
    } else {
        let job = source::open(plan.pipeline().clone(), &source::options(index), storage).await?;
        for warning in job.data.iter().flat_map(|data| &data.view.warnings) {
            tracing::warn!("{warning}");
        }
        views::describe(&JobPlan::new(job, 1)?)?
    };
    say("what the pipeline gives of the stored records");
    for line in lines {
        say(format_args!("  {line}"));
    }
    say("");
    Ok(())
}

fn measures_with_python(branch: &Branch) -> bool {
    let mut from_first_function =
        branch.plan.stages().iter().skip_while(|stage| stage.function().is_none());
    branch.plan.source().dataset().is_some() || from_first_function.any(|stage| stage.is_measured())
}

fn summarise(job: &Job) {
    let (manifest, row) =
        (&**job.manifest(), |name, text: &str| say(format_args!("{name:<9}{text}")));
    let Manifest { shards, classes, .. } = manifest;
    let sizes = || shards.iter().map(|shard| shard.file.size);
    let [total, least, most] = [Some(sizes().sum()), sizes().min(), sizes().max()]
        .map(|bytes| human_bytes(bytes.unwrap_or(0)));
    let each = if shards.len() > 1 { format!(" ({least} to {most} each)") } else { String::new() };
    let records = manifest.records();
    let average = human_bytes(manifest.bytes() / records.max(1));
    row("format", job.plan.source().format.kind().trim_start_matches("read_"));
    row("files", &format!("{}, {total}{each}", count(shards.len() as u64, "file")));
    row("records", &format!("{}, {average} on average", count(records, "record")));
    if !classes.is_empty() {
        let names = some_of(classes.iter().map(|name| quoted(name)), classes.len());
        row("classes", &format!("{}: {names}", classes.len()));
    }
    let blocks: usize = shards.iter().map(|shard| shard.summary.blocks.len()).sum();
    if blocks > 0 {
        let blocks = count(blocks as u64, "block");
        row("note", &format!("compression or row groups make {blocks}, each unpacked as a whole"));
    }
    let lost: u64 = shards.iter().map(|shard| shard.summary.lost_bytes).sum();
    if lost > 0 {
        row("note", &format!("{} at the ends of cut files cannot be read", human_bytes(lost)));
    }
    if job.plan.source().format.has_one_record_per_file() && shards.len() >= MANY_FILES {
        row("note", "each record is a file; `forebay pack` makes shards, which open faster");
    }
    for warning in &manifest.warnings {
        row("note", &visible(warning));
    }
}

fn list_fields(table: &Table, types: &[(String, String)]) {
    say(if table.rows > 0 { "\nfields, and the first record" } else { "\nfields" });
    let names: Vec<_> = types.iter().map(|(name, _)| visible(name)).collect();
    let name_width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let name_width = name_width.min(MAX_COLUMN);
    let type_width = types.iter().map(|(_, kind)| kind.len()).max().unwrap_or(0);
    for (shown, (name, kind)) in names.iter().zip(types) {
        let value = table.get(name).filter(|_| table.rows > 0).map(sample::describe_first);
        let value = value.unwrap_or_default();
        say(format!("  {shown:name_width$}  {kind:type_width$}  {value}").trim_end());
    }
}
