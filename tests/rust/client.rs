//! The Rust client, embedded and against real server processes.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

use forebay::{Batch, DType, ErrorKind, Loader, LoaderOptions, Pipeline, State};
use futures::{StreamExt, TryStreamExt, executor::block_on};

/// `forebay serve`, which stops with its workers when this is dropped.
struct Service(Child, String);

impl Service {
    fn start(folder: &Path) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_forebay"));
        command.args(["serve", "--workers=2", "--listen=127.0.0.1:0", "--index=indexes"]);
        command.env_clear().env("FOREBAY_LOG", "error").current_dir(folder);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, line.rsplit(' ').next().unwrap().into())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Records that hold their own number.
fn numbers(folder: &Path, count: i64) -> Pipeline {
    let (path, mut bytes) = (folder.join("numbers.tfrecord"), Vec::new());
    (0..count).for_each(|n| forebay_formats::write::record(&mut bytes, &n.to_le_bytes()).unwrap());
    std::fs::write(&path, bytes).unwrap();
    forebay::read_tfrecord([path.to_str().unwrap()]).decode_raw("record", DType::I64, &[])
}

fn embedded(folder: &Path) -> LoaderOptions {
    LoaderOptions::new().service("").rank(0, 1).index(folder.join("indexes").to_str().unwrap())
}

fn values(batches: &[Batch]) -> Vec<i64> {
    batches.iter().flat_map(|batch| batch.values::<i64>("record").unwrap()).copied().collect()
}

#[tokio::test]
async fn a_run_resumes_on_a_service_under_other_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let (shuffled, service) =
        (numbers(folder.path(), 500).shuffle(), Service::start(folder.path()));
    let mut loader =
        Loader::open(&shuffled.clone().batch(16), embedded(folder.path())).await.unwrap();
    assert_eq!(loader.len(), Some(32));
    let whole: Vec<_> = loader.epoch().try_collect().await.unwrap();

    loader.set_epoch(0);
    let mut seen = values(&loader.epoch().take(10).try_collect::<Vec<_>>().await.unwrap());
    assert_eq!(seen, values(&whole[..10]));
    let state = State::from_json(&loader.state().to_json()).unwrap();
    for rank in 0..3 {
        let options = LoaderOptions::new().service(&service.1).rank(rank, 3);
        let mut loader = Loader::open(&shuffled.clone().batch(7), options).await.unwrap();
        loader.load_state(&state).unwrap();
        assert_eq!(loader.remaining(), Some(17));
        seen.extend(values(&loader.epoch().try_collect::<Vec<_>>().await.unwrap()));
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..500));
}

#[test]
fn a_loader_needs_no_tokio_and_names_a_mistaken_stage() {
    let folder = tempfile::tempdir().unwrap();
    let (pipeline, options) = (numbers(folder.path(), 5), embedded(folder.path()));
    let mut loader = block_on(Loader::open(&pipeline.clone().batch(2), options.clone())).unwrap();
    assert_eq!(values(&block_on(loader.epoch().try_collect::<Vec<_>>()).unwrap()), [0, 1, 2, 3, 4]);

    let error = block_on(Loader::open(&pipeline.resize("image", 8), options)).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Pipeline);
    assert!(error.message().starts_with("resize (stage 2): no field \"image\""), "{error}");
}
