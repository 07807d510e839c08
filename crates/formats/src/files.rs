//! Plain files and image folders: a record for each file.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::Range,
    sync::OnceLock,
};

use forebay_columns::{Buffer, Column, Dense, RowError, Strings, Views};
use forebay_plan::{DType, Error, Field, Manifest, Result, Schema, sources::ImageFolderOptions};
use forebay_storage::Cursor;

use crate::{
    Rows,
    builder::assemble,
    format::{Format, Options, Selected, Sizes, Wanted, check_record_size, has_extension},
    index::Index,
};

/// Some of these cannot be decoded. Listing them gives an error where there would be a silent gap.
const IMAGES: &[&str] = &[
    "jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm",
    "heic", "heif", "avif", "jxl", "jp2",
];

#[derive(Default)]
struct Files {
    /// The name of the field for a file's bytes.
    content: &'static str,
    /// An image folder's paths.
    patterns: Option<Vec<String>>,
    roots: OnceLock<HashSet<String>>,
    /// The classes by label, if the user has named them.
    named_classes: Option<Vec<String>>,
    /// The label of each of the manifest's classes.
    labels: OnceLock<HashMap<String, usize>>,
}

pub(crate) fn plain() -> Box<dyn Format> {
    Box::new(Files { content: "data", ..Files::default() })
}

pub(crate) fn images(paths: &[String], options: &ImageFolderOptions) -> Result<Box<dyn Format>> {
    let (patterns, named_classes) = (Some(paths.to_vec()), options.classes.clone());
    let mut seen = HashSet::new();
    if let Some(name) = named_classes.iter().flatten().find(|name| !seen.insert(*name)) {
        return Err(Error::pipeline(format!("classes has {name:?} twice")));
    } else if named_classes.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::pipeline("classes is empty"));
    }
    Ok(Box::new(Files { content: "image", patterns, named_classes, ..Files::default() }))
}

impl Files {
    fn fields(&self) -> Schema {
        Schema::new(vec![
            Field::scalar(self.content, DType::Bytes),
            Field::scalar("path", DType::Str),
        ])
    }

    /// The subfolder of the nearest root that holds `url`.
    fn class<'a>(&self, url: &'a str) -> Option<&'a str> {
        // A pattern that has no roots has failed to list already.
        let roots = self.roots.get_or_init(|| {
            let roots =
                self.patterns.iter().flatten().flat_map(|path| forebay_storage::roots(path));
            roots.flatten().collect()
        });
        let (slash, _) =
            url.rmatch_indices('/').find(|(slash, _)| roots.contains(&url[..=*slash]))?;
        url[slash + 1..].split_once('/').map(|(class, _)| class)
    }

    /// Fails unless the images lie in subfolders that are among the `named` classes.
    fn check_classes(&self, named: &[String], manifest: &Manifest) -> Result<()> {
        let named: HashSet<&str> = named.iter().map(String::as_str).collect();
        let mut has_subfolders = false;
        for shard in &manifest.shards {
            let Some(class) = self.class(&shard.file.url) else { continue };
            if !named.contains(class) {
                let message = format!("its subfolder {class:?} is not in classes; add it there");
                return Err(Error::pipeline(message).in_file(&shard.file.url));
            }
            has_subfolders = true;
        }
        if !has_subfolders {
            return Err(Error::pipeline(
                "read_image_folder: classes names subfolders, but no image is in one; give the \
                 folder above them",
            ));
        }
        Ok(())
    }
}

impl Format for Files {
    fn schema(&self) -> Option<Schema> {
        self.patterns.is_none().then(|| self.fields())
    }

    fn wanted(&self) -> fn(&str) -> bool {
        if self.patterns.is_some() { |name| has_extension(name, IMAGES) } else { |_| true }
    }

    fn scan(&self, _: Cursor, _: Options) -> Result<Index> {
        Err(Error::pipeline("a file that is one record has no index"))
    }

    fn has_classes(&self) -> bool {
        self.patterns.is_some() && self.named_classes.is_none()
    }

    fn complete(&self, manifest: &mut Manifest, mut subfolders: Vec<String>) -> Result<()> {
        manifest.schema = self.fields();
        if let Some(named) = &self.named_classes {
            self.check_classes(named, manifest)?;
        }
        let classes = manifest.shards.iter().filter_map(|shard| self.class(&shard.file.url));
        let mut classes = BTreeSet::from_iter(classes);
        if classes.is_empty() {
            return Ok(());
        }
        // Leaving a class out would shift the labels of those after it.
        subfolders.retain(|name| !classes.contains(name.as_str()));
        classes.extend(subfolders.iter().map(String::as_str));
        let found = || classes.into_iter().map(str::to_owned).collect();
        manifest.classes = self.named_classes.clone().unwrap_or_else(found);
        manifest.schema.fields.push(Field::scalar("label", DType::I64));
        if let Some(first) = subfolders.iter().min() {
            manifest.warnings.push(format!(
                "subfolders that hold no image still count as classes ({}, such as {first:?}); \
                 move away those that are none",
                subfolders.len()
            ));
        }
        let strays = manifest.shards.extract_if(.., |shard| self.class(&shard.file.url).is_none());
        if let all @ [first, ..] = &strays.collect::<Vec<_>>()[..] {
            let (count, first) = (all.len(), &first.file.url);
            let left =
                format!("{count} images are left out, being in no subfolder; one is {first}");
            manifest.warnings.push(left);
        }
        Ok(())
    }

    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        Ok(Sizes { decoded: wanted.file.size, scratch: 0 })
    }

    fn can_stream(&self, _: &Wanted) -> Result<bool> {
        Ok(false)
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        let needed = wanted.fields.iter().any(|field| *field.name == *self.content);
        if needed && check_record_size(wanted.file.size).is_ok() {
            ranges.push(0..wanted.file.size);
        }
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let url = &wanted.file.url;
        let column = |Selected { name, field }: &Selected| -> Result<Column> {
            let buffer = match &**name {
                "label" => {
                    let classes = wanted.manifest.classes.iter().cloned();
                    let labels = self.labels.get_or_init(|| classes.zip(0..).collect());
                    let label = self.class(url).and_then(|class| labels.get(class).copied());
                    let label = label.ok_or_else(|| Error::internal("the image has no class"))?;
                    return Ok(Dense::copy_of(&[label as i64]).into());
                }
                "path" => Buffer::copy_of(url.as_bytes()),
                _ => buffers.first_mut().map(std::mem::take).unwrap_or_default(),
            };
            let len = buffer.len();
            Ok(Strings { dtype: field.dtype, views: Views::packed(buffer.freeze(), [len]) }.into())
        };
        let columns = wanted.fields.iter().map(column).collect::<Result<Vec<_>>>()?;
        let fault = check_record_size(wanted.file.size).err();
        let faults = Vec::from_iter(fault.map(|error| RowError::new(0, error.message())));
        Ok(assemble(1, wanted.fields, columns, faults))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::Opened;

    #[test]
    fn subfolders_are_classes_and_litter_is_passed_over() {
        let names = ["dog/x/1.PNG", "cat/a #1.jpg", "cat/._a.jpg", "cat/notes.txt", "stray.jpg"];
        let files = names.map(|name| (name, name.as_bytes()));
        let data = Opened::new("read_image_folder", "", &files).unwrap();
        assert_eq!(data.job.manifest().classes, ["cat", "dog"]);
        assert_eq!(data.column("image"), ["cat/a #1.jpg", "dog/x/1.PNG"]);
        assert_eq!(data.column("label"), ["0", "1"]);

        let flat = Opened::new("read_image_folder", "", &files[4..]).unwrap();
        assert_eq!(flat.schema(), "image: bytes, path: str");
        let all = Opened::new("read_files", "", &[("b", b""), ("a", b"x"), (".c", b"y")]).unwrap();
        assert_eq!(all.column("data"), ["x", ""]);
        assert!(all.column("path")[1].ends_with("/data/b"));
    }
}
