//! Reads the assets that a plan's stages name: tokenizers and vocabularies.

use std::{collections::BTreeMap, sync::Arc};

use forebay_plan::{
    Asset, DecodedText, Error, ErrorKind, Plan, Result, Stage, decode_text, human_bytes,
};
use forebay_storage::{Allow, Filter, Storage};
use futures::future::try_join_all;

/// The largest real tokenizers have about an eighth of this.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The plan with its assets, each of which has to lie within `allow` and fit its stages.
pub async fn read_assets(plan: &Plan, storage: &Storage, allow: &Allow) -> Result<Plan> {
    if plan.all_stages().iter().all(|stage| stage.asset().is_none()) {
        return Ok(plan.clone());
    }
    let mut assets = BTreeMap::new();
    for branch in plan.branches() {
        for (index, stage) in branch.plan.stages().iter().enumerate() {
            if let Some((_, path)) = stage.asset().filter(|(_, path)| !assets.contains_key(*path)) {
                let read = match stage {
                    Stage::Lookup(_) => read_vocabulary(path, storage, allow).await,
                    _ => read_tokenizer(path, storage, allow).await,
                };
                let asset = read.map_err(|error| branch.plan.stage_error(index, error))?;
                assets.insert(path.to_owned(), Arc::new(asset));
            }
        }
    }
    let plan = plan.clone().with_assets(Arc::new(assets));
    // A mistake in a tokenizer or a template should not have to wait for the first scan.
    let check = move || {
        let mut branches = plan.branches().into_iter();
        branches.try_for_each(|branch| forebay_transforms::check(&branch.plan, None)).map(|()| plan)
    };
    storage.unblock(check).await?
}

/// The tokenizer at `path`, which is its folder or its main file. A file of another name is read alone.
pub async fn read_tokenizer(path: &str, storage: &Storage, allow: &Allow) -> Result<Asset> {
    let storage = &storage.pinned();
    let (main, companions) = forebay_text::FILES.split_first().expect("the main file comes first");
    let path = path.trim_end_matches('/');
    let folder =
        path.strip_suffix(&format!("/{main}")).or((!path.ends_with(".json")).then_some(path));
    let main_path = folder.map_or(path.to_owned(), |folder| format!("{folder}/{main}"));
    let text = read_text(&main_path, storage, allow).await?.ok_or_else(|| {
        Error::pipeline(format!(
            "there is no {main_path}; give a {main} or its folder, as save_pretrained writes \
             them, or a model on the hub as hf://OWNER/MODEL"
        ))
    })?;
    let mut files = BTreeMap::from([((*main).to_owned(), text)]);
    if let Some(folder) = folder {
        let paths: Vec<_> = companions.iter().map(|name| format!("{folder}/{name}")).collect();
        let texts = try_join_all(paths.iter().map(|path| read_text(path, storage, allow))).await?;
        let named = companions.iter().zip(texts);
        files.extend(named.filter_map(|(name, text)| Some(((*name).to_owned(), text?))));
    }
    forebay_text::keep_essentials(&mut files);
    Ok(Asset::new(files))
}

async fn read_vocabulary(path: &str, storage: &Storage, allow: &Allow) -> Result<Asset> {
    let text = read_text(path, &storage.pinned(), allow).await?.ok_or_else(|| {
        Error::pipeline(format!(
            "there is no {path}; give a file with a value on each line, or a list"
        ))
    })?;
    let asset = Asset::new(BTreeMap::from([("vocabulary".to_owned(), text)]));
    let check = move || forebay_transforms::check_vocabulary(&asset).map(|()| asset);
    storage.unblock(check).await?.map_err(|error| error.in_file(path))
}

/// A file's text, or `None` if there is no such file.
async fn read_text(path: &str, storage: &Storage, allow: &Allow) -> Result<Option<String>> {
    let files = match storage.list(&[path.to_owned()], allow, &Filter::all()).await {
        // An error that names a file has another cause, such as an unknown revision.
        Err(error) if error.kind() == ErrorKind::Pipeline && error.path().is_none() => {
            return Ok(None);
        }
        listed => listed?,
    };
    let [file] = &files[..] else {
        return Err(Error::pipeline(format!(
            "{path} names {} files, but must name one",
            files.len()
        )));
    };
    let refuse = |problem: String| Error::pipeline(problem).in_file(&file.url);
    if file.size > MAX_FILE_BYTES {
        let limit = human_bytes(MAX_FILE_BYTES);
        return Err(refuse(format!("it may have at most {limit}")));
    }
    let bytes = storage.read(file, 0..file.size).await?;
    let DecodedText { text, is_valid } = decode_text(&bytes);
    if is_valid { Ok(Some(text.into_owned())) } else { Err(refuse("it is not UTF-8 text".into())) }
}
