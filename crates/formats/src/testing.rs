//! Opens files the way a loader does, for the unit tests.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    sync::{Arc, LazyLock},
};

use forebay_columns::{Column, Values};
use forebay_plan::{Block, Job, Plan, Result};
use forebay_storage::{Allow, Storage};
use tokio::runtime::Runtime;

use crate::{Dataset, IndexStore, Rows, Slices, number::Number};

pub const KEEP_CUT: &str = "[[stage]]\nkind = 'skip_errors'\ntruncated = true";

pub static IO: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Opened {
    pub job: Job,
    pub dataset: Arc<Dataset>,
    pub storage: Storage,
    _folder: tempfile::TempDir,
}

impl Opened {
    /// Writes `files` and opens their folder. `rest` follows the paths in the pipeline's text.
    pub fn new(kind: &str, rest: &str, files: &[(&str, &[u8])]) -> Result<Self> {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_str().unwrap();
        for (name, bytes) in files {
            let path = folder.path().join("data").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        }
        // A lone file is named, so that it needs no extension.
        let path = if let [("shard", _)] = files { "data/shard" } else { "data" };
        Self::at(kind, rest, &format!("{root}/{path}"), folder)
    }

    /// Opens `file` on a loopback web server.
    pub fn served(kind: &str, file: &[u8]) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, file) =
            (format!("http://{}/shard", listener.local_addr().unwrap()), file.to_vec());
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                answer(connection, &file);
            }
        });
        Self::at(kind, "", &url, tempfile::tempdir().unwrap())
    }

    fn at(kind: &str, rest: &str, path: &str, folder: tempfile::TempDir) -> Result<Self> {
        let root = folder.path().to_str().unwrap();
        let text = format!("[source]\nkind = '{kind}'\npaths = '{path}'\n{rest}");
        let plan = Plan::from_toml(&text)?;
        let storage = Storage::new(IO.handle().clone());
        let store = IndexStore::new(storage.clone(), Some(&format!("{root}/indexes")))?;
        let manifest = block_on(async {
            let files = crate::list(&storage, plan.source(), &Allow::all()).await?;
            crate::manifest(
                plan.source(),
                files,
                &store,
                &storage,
                &Default::default(),
                &mut |_, _| Ok(()),
            )
            .await
        })?;
        let job = Job::new(plan, Arc::new(manifest), 0, 1);
        let dataset = Arc::new(Dataset::of_all_fields(&job, storage.clone(), Arc::new(store))?);
        Ok(Self { job, dataset, storage, _folder: folder })
    }

    /// The message with which opening fails.
    pub fn error(kind: &str, rest: &str, files: &[(&str, &[u8])]) -> String {
        Self::new(kind, rest, files).err().expect("it should not open").to_string()
    }

    pub fn schema(&self) -> String {
        self.job
            .manifest()
            .schema
            .fields
            .iter()
            .map(|f| f.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// A field's values as text, with `-` for a missing one and `!` for a bad record. It checks
    /// that records read one by one, or as slices, are the same as in a whole shard.
    pub fn column(&self, name: &str) -> Vec<String> {
        let cells = |rows: &Rows| {
            let column = rows.table.get(name).unwrap();
            let mut cells: Vec<_> = (0..rows.table.rows).map(|row| cell(column, row)).collect();
            for fault in &rows.faults {
                cells[fault.row] = "!".into();
            }
            cells
        };
        let read = |shard, records: Range<u64>| cells(&self.read(shard, records).unwrap());
        let mut all = Vec::new();
        for (index, shard) in self.job.manifest().shards.iter().enumerate() {
            let whole = read(index, 0..shard.summary.records);
            let single = (0..shard.summary.records).flat_map(|n| read(index, n..n + 1));
            assert_eq!(single.collect::<Vec<_>>(), whole);
            if shard.summary.records > 0 {
                let records = 0..shard.summary.records;
                let streamed = self.slices(index, records.clone()).unwrap().join().unwrap();
                assert_eq!(cells(&streamed), whole);
                assert_eq!(streamed.faults, self.read(index, records).unwrap().faults);
            }
            all.extend(whole);
        }
        all
    }

    pub fn slices(&self, shard: usize, records: Range<u64>) -> Result<Slices> {
        block_on(self.dataset.slices(Block { shard, records }))
    }

    pub fn read(&self, shard: usize, records: Range<u64>) -> Result<Rows> {
        Ok(block_on(self.dataset.read(&[Block { shard, records }]))?.remove(0))
    }
}

/// Answers one request for a range of `file`.
fn answer(mut connection: TcpStream, file: &[u8]) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let range = request.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let Some((first, last)) = range else { return };
    let body = &file[first.parse().unwrap()..=last.parse().unwrap()];
    let head = format!(
        "HTTP/1.1 206 X\r\ncontent-range: bytes {first}-{last}/{}\r\ncontent-length: {}\r\n\
         etag: \"1\"\r\nconnection: close\r\n\r\n",
        file.len(),
        body.len()
    );
    // The reader hangs up on a request that it no longer needs.
    let _ = connection.write_all(&[head.as_bytes(), body].concat());
}

/// Runs a future outside tokio, as the engine does.
pub fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    futures::executor::block_on(future)
}

pub fn strings(rows: &Rows, field: &str) -> Vec<Vec<u8>> {
    let Values::Strings(strings) = &rows.table.get(field).unwrap().values else {
        panic!("{field} does not hold strings");
    };
    strings.views.iter().map(<[u8]>::to_vec).collect()
}

/// One value as text.
pub fn cell(column: &Column, row: usize) -> String {
    let dtype = column.dtype();
    match &column.values {
        _ if column.is_null(row) => "-".into(),
        Values::Strings(strings) => String::from_utf8_lossy(strings.views.get(row)).into(),
        Values::Ragged(ragged) => {
            let items = ragged.offsets[row] as usize..ragged.offsets[row + 1] as usize;
            format!(
                "[{}]",
                items.map(|item| cell(&ragged.items, item)).collect::<Vec<_>>().join(", ")
            )
        }
        _ => {
            let numbers = column.array(row).unwrap().0.chunks(dtype.size().unwrap());
            numbers
                .map(|bytes| Number::read(dtype, bytes).to_string())
                .collect::<Vec<_>>()
                .join(" ")
        }
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    std::io::copy(&mut flate2::read::GzEncoder::new(bytes, Default::default()), &mut packed)
        .unwrap();
    packed
}
