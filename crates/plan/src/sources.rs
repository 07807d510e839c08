//! Every source's name, arguments and defaults. The `formats` crate reads their files.

use serde::{Deserialize, Serialize};
use toml::Value;

use crate::{
    Args, Arguments, DType, Error, Pipeline, Result, Resumed, Signature, SourceCall, Weights,
    arguments::{self, arguments},
    stages::{Function, SkipErrors, Stage},
};

/// Where a pipeline's records come from: all that reading its files depends on.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    /// Paths, URLs, folders, globs or brace ranges.
    pub paths: Vec<String>,
    /// How the records are stored.
    pub format: Format,
    /// The pipeline's `skip_errors`, which covers reading too.
    pub skip_errors: Option<SkipErrors>,
    /// Where the data has a nested column or an object of one of these names, it is read whole as
    /// JSON text, in place of its members. Other names are ignored. See [`Source::add_json_field`].
    pub json_fields: Vec<String>,
}

/// The argument that carries [`Source::json_fields`] in a pipeline without the stage that set them.
const JSON_FIELDS: &str = "json_fields";

impl Source {
    /// A source that no stage has asked anything of.
    pub fn new(paths: Vec<String>, format: Format) -> Self {
        Self { paths, format, skip_errors: None, json_fields: Vec::new() }
    }

    pub(crate) fn parse(call: &SourceCall) -> Result<Self> {
        let mut args = call.args.clone();
        args.retain(|name, _| name != JSON_FIELDS);
        let mut source = Self::new(call.paths.clone(), Format::parse(&call.kind, &args)?);
        let names: Vec<String> = arguments::read(&call.args, JSON_FIELDS, Some(Vec::new()))?;
        for name in &names {
            source.add_json_field(name);
        }
        Ok(source)
    }

    /// Adds a name to `json_fields`. They stay sorted and distinct, so that equal sources are equal.
    pub fn add_json_field(&mut self, name: &str) {
        self.json_fields.push(name.to_owned());
        self.json_fields.sort();
        self.json_fields.dedup();
    }

    /// The format's arguments and any `json_fields`, in the one spelling that equal sources share.
    pub fn normalized_args(&self) -> Args {
        let mut args = self.format.normalized_args();
        if !self.json_fields.is_empty() {
            args.insert(JSON_FIELDS.to_owned(), self.json_fields.clone().into());
        }
        args
    }

    /// Its arguments, if it is a `from_dataset`.
    pub fn dataset(&self) -> Option<&DatasetOptions> {
        match &self.format {
            Format::Dataset(options) => Some(options),
            _ => None,
        }
    }

    /// Whether to read the start of a file that is cut short.
    pub fn accepts_truncated(&self) -> bool {
        self.skip_errors.is_some_and(|skip_errors| skip_errors.truncated)
    }

    /// The source as a call, in the one spelling that all equal sources share.
    pub fn normalized(&self) -> SourceCall {
        let kind = self.format.kind().to_owned();
        let args = self.normalized_args();
        SourceCall { kind, paths: self.paths.clone(), args, inputs: Vec::new() }
    }

    /// The shortest pipeline that has this source.
    pub fn to_pipeline(&self) -> Pipeline {
        let skip_errors = self.skip_errors.map(|stage| Stage::SkipErrors(stage).normalized());
        Pipeline { source: self.normalized(), stages: Vec::from_iter(skip_errors) }
    }
}

macro_rules! formats {
    ($($kind:literal => $name:ident($arguments:ident),)*) => {
        /// How a source's records are stored, with its arguments parsed.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Format {$(
            #[doc = concat!("`", $kind, "`.")]
            $name($arguments),
        )*}

        impl Format {
            const KINDS: &[&str] = &[$($kind),*];

            /// The name and the arguments of every source, besides its paths.
            pub fn signatures() -> Vec<Signature> {
                vec![$(Signature { kind: $kind, arguments: $arguments::declared() }),*]
            }

            fn parse(kind: &str, args: &Args) -> Result<Self> {
                let format = match kind {
                    $($kind => $arguments::parse(args).map(Self::$name),)*
                    other => return Err(unknown_source(other)),
                };
                format.map_err(|error| error.context(kind))
            }

            /// The name of the function that makes such a source.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $kind,)*
                }
            }

            /// Its arguments, in the one spelling that all equal ones share.
            pub fn normalized_args(&self) -> Args {
                match self {
                    $(Self::$name(arguments) => arguments.normalized(),)*
                }
            }
        }
    };
}

formats! {
    "read_arrow" => Arrow(TableOptions),
    "read_csv" => Csv(CsvOptions),
    "read_files" => Files(NoOptions),
    "read_image_folder" => ImageFolder(ImageFolderOptions),
    "read_jsonl" => Jsonl(JsonlOptions),
    "read_numpy" => Numpy(TableOptions),
    "read_packed" => Packed(NoOptions),
    "read_parquet" => Parquet(ParquetOptions),
    "read_text" => Text(TextOptions),
    "read_tfrecord" => TfRecord(NoOptions),
    "read_tokens" => Tokens(TokenOptions),
    "read_webdataset" => WebDataset(NoOptions),
    "from_arrays" => Arrays(NoOptions),
    "from_dataset" => Dataset(DatasetOptions),
    "concat" => Concat(NoOptions),
    "mix" => Mix(MixOptions),
}

impl Format {
    /// Whether its records are those of other pipelines.
    pub fn combines_inputs(&self) -> bool {
        matches!(self, Self::Concat(_) | Self::Mix(_))
    }

    /// Whether each file is one record. Such files are never scanned, and have no index.
    pub fn has_one_record_per_file(&self) -> bool {
        matches!(self, Self::Files(_) | Self::ImageFolder(_))
    }

    /// The encoding that is named for its text.
    pub fn encoding(&self) -> Option<&str> {
        match self {
            Self::Csv(CsvOptions { encoding, .. })
            | Self::Jsonl(JsonlOptions { encoding, .. })
            | Self::Text(TextOptions { encoding }) => encoding.as_deref(),
            _ => None,
        }
    }

    /// Whether it stores tables in groups of rows, so that blocks are no sign of compression.
    pub fn has_row_groups(&self) -> bool {
        matches!(self, Self::Arrow(_) | Self::Parquet(_) | Self::Numpy(_))
    }
}

fn unknown_source(kind: &str) -> Error {
    Error::pipeline(format!("unknown source {kind:?}; use one of {}", Format::KINDS.join(", ")))
}

arguments! {
    /// The arguments of a source that takes only paths.
    #[derive(Default)]
    pub struct NoOptions {}
}

arguments! {
    /// The arguments of a source of tables.
    #[derive(Default)]
    pub struct TableOptions {
        /// What to read. With `None`, everything.
        columns: Option<Columns> = None,
    }
}

arguments! {
    /// The arguments of `read_csv`.
    pub struct CsvOptions {
        /// What to read. With `None`, everything.
        columns: Option<Columns> = None,
        /// What stands between cells. With `None` it is found in the file.
        separator: Option<char> = None,
        /// Whether the first row is the header. With `None` the header is searched for.
        header: Option<bool> = None,
        /// Whether double quotes enclose cells, or are plain text.
        quotes: bool = true,
        /// The label of the text's encoding. With `None` it is UTF-8 or UTF-16.
        encoding: Option<String> = None,
    }
}

arguments! {
    /// The arguments of `read_jsonl`.
    #[derive(Default)]
    pub struct JsonlOptions {
        /// What to read. With `None`, everything.
        columns: Option<Columns> = None,
        /// The label of the text's encoding. With `None` it is UTF-8 or UTF-16.
        encoding: Option<String> = None,
    }
}

arguments! {
    /// The arguments of `read_text`.
    #[derive(Default)]
    pub struct TextOptions {
        /// The label of the text's encoding. With `None` it is UTF-8 or UTF-16.
        encoding: Option<String> = None,
    }
}

arguments! {
    /// The arguments of `read_parquet`.
    #[derive(Default)]
    pub struct ParquetOptions {
        /// What to read. With `None`, everything.
        columns: Option<Columns> = None,
        /// How the names of folders become fields. With `None` they do not.
        partitioning: Option<Partitioning> = None,
    }
}

/// How a table keeps values in the names of its folders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Partitioning {
    /// As in `year=2024/month=1/`.
    Hive,
}

arguments! {
    /// The arguments of `read_image_folder`.
    #[derive(Default)]
    pub struct ImageFolderOptions {
        /// The names of the subfolders, by label. With `None`, those that are there, sorted.
        classes: Option<Vec<String>> = None,
    }
}

arguments! {
    /// The arguments of `read_tokens`.
    #[derive(Default)]
    pub struct TokenOptions {
        /// How the tokens are stored in files that do not say so themselves.
        dtype: Option<DType> = None,
        /// The tokens in a record. With `None`, a record is a document.
        length: Option<u64> = None,
    }
}

arguments! {
    /// The arguments of `from_dataset`.
    pub struct DatasetOptions {
        /// What makes the data set, as `module:function`. For an object, the name of its class.
        factory: String,
        /// The names for the parts of a tuple.
        fields: Option<Vec<String>> = None,
        /// The factory's arguments.
        kwargs: Args = Args::new(),
        /// Set by the Python package if only the trainer has the data set or its factory.
        is_local as "local": bool = false,
        /// Set by a loader whose `collate_fn` takes items as they are. Each is then one bytes field.
        is_whole as "whole": bool = false,
    }
}

impl DatasetOptions {
    /// The source's name.
    pub const KIND: &str = "from_dataset";

    /// What makes the data set.
    pub fn function(&self) -> Function<'_> {
        Function { name: &self.factory, kwargs: &self.kwargs, is_local: self.is_local }
    }
}

arguments! {
    /// The arguments of `mix`, besides its inputs.
    pub struct MixOptions {
        /// Each input's share of the records.
        weights: Weights,
        /// The records in an epoch. With `None`, the most that repeat no input.
        length: Option<u64> = None,
        /// The name of a field to add, which holds the place of each record's input.
        source: Option<String> = None,
        /// Set by a loader that goes on from the state of another mixture.
        resumed: Resumed = Resumed::default(),
    }
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self::parse(&Args::new()).expect("no argument is required")
    }
}

/// Columns by name, in order, each with what it is read as.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct Columns(pub Vec<(String, ColumnType)>);

/// What a column is read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    /// Whatever the data holds.
    Auto,
    /// Values of this dtype.
    DType(DType),
    /// Strings, and a nested value whole as its JSON text.
    Json,
}

impl ColumnType {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => AUTO,
            Self::DType(dtype) => dtype.name(),
            Self::Json => JSON,
        }
    }
}

/// Stands for a dtype that is left to be inferred.
const AUTO: &str = "auto";
const JSON: &str = "json";

impl TryFrom<Value> for Columns {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let wrong =
            || Error::pipeline("columns must be a list of names, or a table of names and dtypes");
        let mut columns = Vec::new();
        match &value {
            Value::Array(names) => {
                for name in names {
                    columns.push((name.as_str().ok_or_else(wrong)?.to_owned(), ColumnType::Auto));
                }
            }
            Value::Table(dtypes) => {
                for (name, dtype) in dtypes {
                    let dtype = match dtype.as_str().ok_or_else(wrong)? {
                        AUTO => ColumnType::Auto,
                        JSON => ColumnType::Json,
                        dtype => ColumnType::DType(dtype.parse()?),
                    };
                    columns.push((name.clone(), dtype));
                }
            }
            _ => return Err(wrong()),
        }
        if columns.is_empty() {
            return Err(Error::pipeline("columns is empty"));
        }
        Ok(Self(columns))
    }
}

impl From<Columns> for Value {
    fn from(Columns(columns): Columns) -> Self {
        if columns.iter().all(|(_, dtype)| *dtype == ColumnType::Auto) {
            return Self::Array(columns.into_iter().map(|(name, _)| name.into()).collect());
        }
        Self::Table(columns.into_iter().map(|(name, dtype)| (name, dtype.name().into())).collect())
    }
}
