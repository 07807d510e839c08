//! `forebay preview`: what the model will see, as a labelled grid or as text.

mod grid;
mod picture;
mod tokens;

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use forebay_client::Loader;
use forebay_columns::cell::{Cell, Number};
use forebay_columns::{Table, Values};
use forebay_plan::{Branch, Error, Plan, Result, stages};
use forebay_storage::Storage;

use self::{grid::Tile, picture::Look, tokens::Printer};
use crate::{
    inspect,
    source::{self, Data, stage, unwritable},
    text::{count, quoted, say, visible},
};

/// How many fields are shown unless some are named.
const MAX_PICTURES: usize = 10;
const MAX_FRAMES: usize = 4;
const MAX_LABELS: usize = 3;
const MAX_LABEL_BYTES: usize = 1024;

/// The arguments of `forebay preview`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// The PNG file to write
    #[arg(short, long, value_name = "FILE.png", default_value = "preview.png")]
    output: PathBuf,
    /// How many records to draw
    #[arg(short = 'n', long, value_name = "N", default_value = "16", value_parser = RangedU64ValueParser::<usize>::new().range(1..=256))]
    count: usize,
    /// A field to draw. May be repeated [default: those shaped like images]
    #[arg(long = "field", value_name = "FIELD")]
    fields: Vec<String>,
    /// A field to write under each record. May be repeated [default: the first scalars]
    #[arg(long = "label", value_name = "FIELD")]
    labels: Vec<String>,
    /// A tokenizer.json or its folder, to decode tokens with [default: the pipeline's]
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<String>,
    /// The loader's seed
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// The epoch whose first records are drawn
    #[arg(long, value_name = "N", default_value = "0")]
    epoch: u64,
    /// Read from this dispatcher [default: in this process]
    #[arg(long, env = "FOREBAY_SERVICE", value_name = "ADDR")]
    service: Option<String>,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
}

pub(crate) async fn run(arguments: Arguments, storage: &Storage) -> Result<()> {
    let Arguments { data, output, service, index, .. } = &arguments;
    if !output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
        return Err(Error::pipeline("the preview is a PNG file; give -o a name ending in .png"));
    }
    let mut pipeline = data.pipeline(storage).await?;
    if !data.is_pipeline_file() {
        pipeline = inspect::suggest(pipeline, storage, index.as_deref()).await?;
    }
    let plan = Plan::new(pipeline.clone())?;
    if plan.sequence().batching().is_none() {
        pipeline.stages.push(stage(stages::Batch::KIND, [("size", 1.into())]));
    }
    let service_address = service.as_deref().unwrap_or("");
    let options = source::options(index.as_deref()).service(service_address).seed(arguments.seed);
    let opened = forebay_client::Pipeline::from_parts(pipeline.clone(), None);
    let mut loader = Loader::open(&opened, options.prefetch(1)).await?;
    let (classes, branches) = (loader.classes().to_vec(), plan.branches());

    loader.set_epoch(arguments.epoch);
    let printer = Printer::of(&plan, arguments.tokenizer.as_deref(), storage).await?;
    let printer = printer.filter(|_| arguments.fields.is_empty());
    let (mut epoch, mut tiles, mut shown) = (loader.epoch(), Vec::new(), 0);
    let mask = plan.sequence().batching().and_then(|batch| batch.mask.as_deref());
    while shown < arguments.count
        && let Some(mut batch) = epoch.next().await.transpose()?
    {
        let valid = mask.and_then(|mask| batch.remove(mask));
        let is_real =
            |row: &usize| valid.as_ref().and_then(|v| v.array(*row)).is_none_or(|v| v.0 != [0]);
        for row in (0..batch.rows).filter(is_real).take(arguments.count - shown) {
            match &printer {
                Some(printer) => {
                    say(format_args!("row {shown}: {}\n", printer.lines(&batch, row)?.join("\n")));
                }
                None => tiles.push(tile(&arguments, &branches, &classes, &batch, row)?),
            }
            shown += 1;
        }
    }
    if shown == 0 {
        return Err(Error::pipeline("the pipeline yields no records, so there is nothing to draw"));
    }
    if printer.is_some() {
        say(tokens::LEGEND);
        return Ok(());
    }
    std::fs::write(output, grid::png(&tiles)?).map_err(|error| unwritable(output, error))?;
    let path = visible(&output.to_string_lossy());
    say(format_args!("drew {} in {path}", count(tiles.len() as u64, "record")));
    Ok(())
}

fn tile(
    Arguments { fields, labels, .. }: &Arguments,
    branches: &[Branch],
    classes: &[String],
    batch: &Table,
    row: usize,
) -> Result<Tile> {
    let names = || batch.columns.iter().map(|(name, _)| &**name);
    let refuse = |problem: String| {
        let all: Vec<_> = names().map(quoted).collect();
        Error::pipeline(format!("{problem}; the fields are {}", all.join(", ")))
    };
    if let Some(name) = fields.iter().chain(labels).find(|name| batch.get(name).is_none()) {
        return Err(refuse(format!("no field {}", quoted(name))));
    }
    let draw = |name: &str| {
        let column = batch.get(name).filter(|c| !matches!(c.values, Values::Ragged(_)))?;
        let Cell::Numbers(numbers) = Cell::of(column, row) else { return None };
        let look = Look::of(branches, name);
        let mut pictures =
            look.draw_frames(&numbers, MAX_FRAMES).or_else(|| Some(vec![look.draw(&numbers)?]))?;
        for (number, edges) in boxes_on(name, branches, batch, row).into_iter().enumerate() {
            pictures.iter_mut().for_each(|picture| picture.outline(number, edges));
        }
        Some(pictures)
    };
    let unfit = |what: &str| refuse(format!("{what} shaped like an image, so add decode_image"));
    let by_field = if fields.is_empty() {
        names().filter_map(draw).take(MAX_PICTURES).collect()
    } else {
        let named = |name: &String| draw(name).ok_or_else(|| unfit(&format!("{name:?} is not")));
        fields.iter().map(named).collect::<Result<Vec<_>>>()?
    };
    let pictures: Vec<_> = by_field.into_iter().flatten().collect();
    if pictures.is_empty() {
        return Err(unfit("no field is"));
    }
    let label = |name: &str, chosen: bool| {
        let is_label = name == "label" || Look::of(branches, name).is_label;
        let classes = if is_label { classes } else { &[] };
        Some(format!(
            "{name}: {}",
            caption(Cell::of(batch.get(name)?, row), name, classes, chosen)?
        ))
    };
    let captions = if labels.is_empty() {
        let mut names: Vec<_> = names().collect();
        names
            .sort_by_key(|name| !["label", "cls", "class"].iter().any(|word| name.ends_with(word)));
        names.into_iter().filter_map(|name| label(name, false)).take(MAX_LABELS).collect()
    } else {
        labels.iter().filter_map(|name| label(name, true)).collect()
    };
    Ok(Tile { pictures, captions })
}

/// The edges of the boxes that the pipeline moves with the field `image`.
fn boxes_on(image: &str, branches: &[Branch], batch: &Table, row: usize) -> Vec<[f64; 4]> {
    let mut all = Vec::new();
    for (name, column) in &batch.columns {
        let mut moves =
            branches.iter().filter_map(|own| stages::last_box_move(own.plan.stages(), name));
        if let Some(moved) = moves.find(|moved| moved.image == image)
            && let Cell::Numbers(numbers) = Cell::of(column, row)
        {
            let values: Vec<_> = numbers.iter().map(Number::float).collect();
            all.extend(values.as_chunks().0.iter().map(|&own| moved.box_format.to_edges(own)));
        }
    }
    all
}

/// A value as text. Unless it is `chosen`, only a single number or string is shown.
fn caption(cell: Cell, name: &str, classes: &[String], chosen: bool) -> Option<String> {
    let items: Vec<_> = match cell {
        Cell::Missing => vec!["missing".into()],
        Cell::Numbers(numbers) if chosen || numbers.iter().len() == 1 => {
            let show = |number: Number| match number {
                Number::Int(label) if (0..classes.len() as i128).contains(&label) => {
                    format!("{label} {}", classes[label as usize])
                }
                _ => number.to_string(),
            };
            numbers.iter().take(16).map(show).collect()
        }
        Cell::Strings(views, rows) if chosen || rows.len() == 1 => {
            let show = |row| {
                let bytes = views.get(row);
                // The folders would crowd out the file's name.
                let file = bytes.rsplit(|&byte| byte == b'/' && name == "path").next()?;
                let start = &file[..file.len().min(MAX_LABEL_BYTES)];
                (chosen || str::from_utf8(bytes).is_ok())
                    .then(|| String::from_utf8_lossy(start).into_owned())
            };
            rows.take(16).map(show).collect::<Option<_>>()?
        }
        _ => return None,
    };
    Some(items.join(", "))
}
