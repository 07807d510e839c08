//! A program written against the Rust API of release 0.1.0, which every later release has to
//! compile and run. Types are spelled out so that a changed one is an error.

use std::{
    collections::HashSet,
    fmt::{Debug, Display},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use forebay::{
    Batch, DType, Epoch, Error, ErrorKind, Feature, Limit, Loader, LoaderOptions, Pipeline, Result,
    Size, State, Stats,
    columns::{Buffer, Column, Dense, Element, Ragged, Strings, Values, Views},
};
use futures::{Stream, TryStreamExt, executor::block_on};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/release-0.1.0");

/// Compiles only if each type has the traits.
macro_rules! implements {
    ($($type:ty),+ => $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    }};
}

const _: fn() = || {
    implements!(Error => std::error::Error + Clone + Eq + Send + Sync + 'static);
    implements!(ErrorKind, Limit, DType => Copy + Debug + Eq + Send + Sync);
    implements!(DType => Display + std::hash::Hash + Into<&'static str>);
    implements!(DType => std::str::FromStr<Err = Error> + TryFrom<String, Error = Error>);
    implements!(State => Clone + Debug + Eq + Send + Sync);
    implements!(Pipeline, LoaderOptions, Feature, Size, Stats => Clone + Debug + Send + Sync);
    implements!(LoaderOptions, Stats, Batch, Buffer, Views => Default);
    implements!(Stats => Display);
    implements!(Size => From<u32> + From<(u32, u32)>);
    implements!(Loader => Send + 'static);
    implements!(Epoch<'static> => Stream<Item = Result<Batch>> + Send + Unpin);
    implements!(Batch, Column, Values, Buffer => Clone + Debug + PartialEq + Send + Sync);
    implements!(Dense, Strings, Ragged, Views => Clone + Debug + PartialEq + Send + Sync);
    implements!(Buffer => AsRef<[u8]> + std::ops::DerefMut<Target = [u8]>);
    implements!(Column => From<Dense> + From<Strings> + From<Ragged>);
    implements!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64 => Element);
};

fn data(name: &str) -> String {
    format!("{FIXTURES}/data/{name}")
}

fn options(indexes: &Path) -> LoaderOptions {
    LoaderOptions::new().service("").rank(0, 1).seed(7).index(indexes.to_str().unwrap())
}

/// Callers may spawn these futures on any thread.
fn run<T>(future: impl Future<Output = T> + Send) -> T {
    block_on(future)
}

fn read(pipeline: Pipeline) -> Vec<Batch> {
    let indexes = tempfile::tempdir().unwrap();
    let mut loader: Loader = run(Loader::open(&pipeline, options(indexes.path()))).unwrap();
    run(loader.epoch().try_collect()).unwrap()
}

fn dense<'a>(batch: &'a Batch, name: &str) -> &'a Dense {
    match &batch.get(name).unwrap().values {
        Values::Dense(dense) => dense,
        // No wildcard: callers may match every variant, so a new one breaks them.
        Values::Arrays(_) | Values::Strings(_) | Values::Ragged(_) => panic!("{name} is not dense"),
    }
}

#[test]
fn every_source_reads() {
    let sources: [(Pipeline, usize); 9] = [
        (forebay::read_tfrecord([data("tfrecord")]), 149),
        (forebay::read_files(vec![data("photos/cat")]), 5),
        (forebay::read_webdataset([data("tar").as_str()]), 26),
        (forebay::read_parquet([data("parquet")]), 149),
        (forebay::read_csv([data("csv")]).with("columns", vec!["id"]), 149),
        (forebay::read_jsonl([data("jsonl")]), 149),
        (forebay::read_numpy([data("npy")]), 149),
        (forebay::read_image_folder(data("photos")), 14),
        (forebay::from_arrays([("id", Dense::copy_of(&[1_u8, 2, 3]))]), 3),
    ];
    for (source, records) in sources {
        assert_eq!(read(source.batch(1000_u32))[0].rows, records);
    }
}

#[test]
fn every_stage_runs() {
    let features = [
        ("id", Feature::fixed_len(&[], DType::I64)),
        ("odd", Feature::fixed_len(&[], DType::I64).or(0)),
        ("pair", Feature::fixed_len(&[2_u32], DType::F32)),
        ("raw", Feature::fixed_len(&[], DType::Bytes)),
        ("tokens", Feature::var_len(DType::I64)),
    ];
    let table = forebay::read_tfrecord([data("tfrecord")])
        .skip(1_u64)
        .take(2_u64)
        .repeat(Some(2_u64))
        .parse_example(features)
        .decode_raw("raw", DType::U8, &[2_i64, -1])
        .fill_null([("pair", 0.0)])
        .with_index()
        .stack(["id", "odd"], "both")
        .cast("both", DType::I32)
        .rename([("index", "row")])
        .select(["row", "both", "raw"])
        .cache(None::<&str>)
        .skip_errors()
        .stage("batch")
        .with("size", 4);
    let batch = read(table).remove(0);
    assert_eq!(batch.values::<i64>("row").unwrap(), [1, 2, 1, 2]);
    assert_eq!(batch.values::<i32>("both").unwrap(), [1, 1, 2, 0, 1, 1, 2, 0]);
    assert_eq!(dense(&batch, "raw").shape, [4, 2, 4]);

    let images = forebay::read_image_folder(data("photos"))
        .shuffle()
        .decode_image("image")
        .resize("image", 24_u32)
        .center_crop("image", (22_u32, 20_u32))
        .random_crop("image", Size::from(18))
        .random_resized_crop("image", (8, 12))
        .random_flip("image")
        .color_jitter("image", 0.1_f64, 0.2_f64, 0.3_f64, 0.1_f64)
        .rand_augment("image")
        .normalize("image", &[0.5_f64], &[0.25_f64])
        .random_erasing("image")
        .channels_first("image");
    assert_eq!(dense(&read(images.clone().batch(5))[0], "image").shape, [5, 3, 8, 12]);
    assert_eq!(images.map("module:function").check(), Ok(()));
}

#[test]
fn a_loader_resumes_a_state_of_the_release() {
    let folder = tempfile::tempdir().unwrap();
    let file: PathBuf = folder.path().join("pipeline.toml");
    forebay::read_parquet([data("parquet")]).shuffle().batch(16).save(&file).unwrap();
    let pipeline: Pipeline = forebay::load(&file).unwrap();
    let options: LoaderOptions = options(folder.path())
        .deterministic(true)
        .prefetch(2_usize)
        .threads(1_usize)
        .memory(1_u64 << 30)
        .timeout(Duration::from_secs(60))
        .token("secret")
        .tls_ca("ca.pem")
        .tls_identity("cert.pem", PathBuf::from("key.pem"))
        .no_credentials()
        .seed(7_u64)
        .rank(0_u64, 1_u64);
    let mut loader = run(Loader::open(&pipeline, options)).unwrap();
    let state: State = State::from_json(STATE).unwrap();
    let json: String = state.to_json();
    assert_eq!(State::from_json(&json).as_ref(), Ok(&state));
    assert_eq!(loader.load_state(&state), Ok(()));
    loader.set_epoch(1_u64);
    assert_eq!((loader.len(), loader.remaining()), (Some(10_u64), Some(8_u64)));
    assert_eq!((loader.current_epoch(), loader.rank()), (1_u64, (0_u64, 1_u64)));
    let (fingerprint, classes, errors): (&str, &[String], &[Error]) =
        (loader.fingerprint(), loader.classes(), loader.errors());
    assert!(!fingerprint.is_empty() && classes.is_empty() && errors.is_empty());

    let mut epoch: Epoch<'_> = loader.epoch();
    let batch: Option<Result<Batch, Error>> = run(epoch.next());
    assert_eq!(batch.unwrap().unwrap().values::<i64>("id").unwrap(), NEXT_IDS);
    let after: Option<State> = epoch.state();
    assert_eq!(after, Some(loader.state()));

    let stats: Stats = loader.stats();
    assert_eq!((stats.batches, stats.records), (1_u64, 16_u64));
    assert_eq!((stats.prefetch, stats.workers), (2_usize, None::<usize>));
    let report: String = loader.report();
    assert_eq!(report, stats.to_string());
    let _: [Duration; 5] = [stats.waited, stats.elapsed, stats.step, stats.storage, stats.network];
    let _: (usize, usize, f64) = (stats.buffered, stats.threads, stats.wait_share);
    let _: (Option<Limit>, Option<usize>) = (stats.limit, stats.needed);
    let _: [Option<String>; 2] = [stats.bottleneck, stats.remedy];
    let _: (Vec<(String, Duration)>, Vec<String>) = (stats.stages, stats.advice);

    let limits = [Limit::Trainer, Limit::Storage, Limit::Stage, Limit::Network];
    assert_eq!(limits.map(Limit::name), ["trainer", "storage", "stage", "network"]);
    let arrays = forebay::from_arrays([("id", Dense::copy_of(&[1_u8]))]);
    let plan: String = run(arrays.batch(1).explain()).unwrap();
    assert!(plan.contains("id"), "{plan}");
}

/// The state `parquet` of `states.json`, and the batch that followed it.
const STATE: &str = r#"{"version": 1, "fingerprint": "09dc13dfc6e511f1f65648a82dd9d503", "records": 149, "seed": 7,
    "order": "source.shuffle(1048576, block_size=199)", "epoch": 1, "position": 32}"#;
const NEXT_IDS: [i64; 16] = [11, 69, 26, 141, 47, 148, 16, 38, 70, 35, 85, 101, 131, 105, 134, 40];

#[test]
fn errors_have_a_kind_a_file_and_a_record() {
    let kinds = [
        (Error::pipeline("no"), ErrorKind::Pipeline),
        (Error::data("no"), ErrorKind::Data),
        (Error::unavailable("no"), ErrorKind::Unavailable),
        (Error::access("no"), ErrorKind::Access),
        (Error::state("no"), ErrorKind::State),
        (Error::internal(String::from("no")), ErrorKind::Internal),
    ];
    for (error, kind) in kinds {
        assert_eq!(error.kind(), kind);
        assert_eq!(error, Error::new(kind, "no"));
    }
    let error: Error = Error::data("bad").in_file("a.csv").at_record(3_u64).context("cast");
    let parts: (&str, Option<&str>, Option<u64>) = (error.message(), error.path(), error.record());
    assert_eq!(parts, ("cast: bad", Some("a.csv"), Some(3)));
    assert_eq!(error.to_string(), "a.csv, record 3: cast: bad");
}

#[test]
fn dtypes_keep_their_names_and_sizes() {
    use DType::{BF16, Bool, Bytes, F16, F32, F64, I8, I16, I32, I64, Str, U8, U16, U32, U64};
    let all = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, Bytes, Str];
    for dtype in all {
        let size: Option<usize> = match dtype {
            Bool | U8 | I8 => Some(1),
            U16 | I16 | F16 | BF16 => Some(2),
            U32 | I32 | F32 => Some(4),
            U64 | I64 | F64 => Some(8),
            Bytes | Str => None,
        };
        let name: &'static str = dtype.name();
        assert_eq!((dtype.size(), dtype.is_float()), (size, name.contains("float")));
        assert_eq!(name.parse(), Ok(dtype));
    }
    let names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 \
                 float64 bytes str";
    assert_eq!(all.map(DType::name).join(" "), names);
    assert_eq!(HashSet::from(all).len(), 15);
    assert_eq!(<u16 as Element>::DTYPE, U16);
}

#[test]
fn buffers_and_views_hold_bytes() {
    let mut buffer: Buffer = Buffer::with_capacity(8_usize);
    buffer.extend_from_slice(&[1, 0]);
    buffer.extend_stale(4_usize).copy_from_slice(&[2, 0, 3, 0]);
    buffer.truncate(4_usize);
    buffer.typed_mut::<u16>()[1] = 5;
    assert_eq!(buffer.typed::<u16>(), [1, 5]);
    assert_eq!(buffer, Buffer::copy_of(&[1_u16, 5]));
    assert!(buffer.capacity() >= 8_usize);
    assert_eq!((Buffer::stale(3_usize).len(), &Buffer::zeroed(2_usize)[..]), (3, &[0_u8, 0][..]));

    let mut views: Views = Views::packed(buffer.freeze(), [1_usize, 3]);
    views.compact();
    assert_eq!(views, Views::copy_of([&[1_u8][..], &[0, 5, 0][..]].into_iter()));
    assert_eq!((views.len(), views.is_empty(), views.value_bytes()), (2_usize, false, 4_usize));
    assert_eq!((views.get(0_usize), &views.share(1_usize)[..]), (&[1_u8][..], &[0_u8, 5, 0][..]));
    assert_eq!(views.iter().len(), 2);
    assert!(views.held_bytes() >= 4_usize);
    let Views { buffers, views } = views;
    let view = views[1];
    assert_eq!((view.start, view.len, view.buffer), (1_u64, 3_u32, 0_u32));
    assert_eq!(buffers[0][view.range()], [0, 5, 0]);
}

#[test]
fn batches_are_built_and_taken_apart() {
    let numbers = Dense { dtype: DType::I16, shape: vec![2_usize, 2], data: Buffer::zeroed(8) };
    assert_eq!((numbers.row_bytes(), numbers.values::<i16>()), (4_usize, Some(&[0_i16; 4][..])));
    assert_eq!(Dense::stale(DType::I16, vec![2, 2]).data.len(), 8);
    let views = Views::copy_of(["a", "bc"].into_iter().map(str::as_bytes));
    let strings = Strings { dtype: DType::Str, views };
    let items: Box<Column> = Box::new(Dense::copy_of(&[1.0_f32, 2.0, 3.0]).into());
    let ragged = Ragged { offsets: vec![0_i64, 1, 3], items };

    let mut text = Column { values: Values::Strings(strings), nulls: Some(vec![true, false]) };
    text.compact();
    assert_eq!((text.rows(), text.dtype(), text.is_null(0_usize)), (2_usize, DType::Str, true));
    assert!(text.held_bytes() >= 3_usize);
    let grid = Column::from(numbers);
    assert_eq!(grid.array(1_usize), Some((&[0_u8; 4][..], &[2_usize][..])));
    let twice: Result<Column> = Column::concat(&[&grid, &grid]);
    assert_eq!(Column::gather(&[&twice.unwrap()], &[(0_u32, 3_u32), (0, 0)]).as_ref(), Ok(&grid));

    let mut batch: Batch = Batch::new(2_usize);
    batch.set("grid", grid.clone());
    batch.set("text", text);
    batch.set("list", ragged);
    assert!(batch.held_bytes() >= 8_usize);
    let twice: Batch = Batch::concat(vec![batch.clone(), batch.clone()]).unwrap();
    assert_eq!(Batch::gather(&[&twice], &[(0_u32, 2_u32), (0, 1)]).as_ref(), Ok(&batch));
    assert_eq!(batch.remove("grid"), Some(grid));
    let Batch { rows, columns } = batch;
    let columns: Vec<(Arc<str>, Column)> = columns;
    assert_eq!((rows, &*columns[0].0, columns.len()), (2_usize, "text", 2));

    // Rows of two shapes make the one kind of column whose type has no public name.
    let row = |len| Dense { dtype: DType::U8, shape: vec![1, len], data: Buffer::zeroed(len) };
    let uneven = Column::gather(&[&row(1).into(), &row(2).into()], &[(0, 0), (1, 0)]).unwrap();
    let Values::Arrays(arrays) = uneven.values else { panic!("the shapes differ") };
    assert_eq!((arrays.dtype, arrays.shapes.get(1)), (DType::U8, &[2_usize][..]));
    assert_eq!(arrays.views.value_bytes(), 3);
    assert!(arrays.common_shape().is_err() && arrays.stack().is_err());
}
