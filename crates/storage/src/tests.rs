use std::{fs, os::unix::fs::symlink};

use forebay_plan::ErrorKind;

use super::*;

fn tree(names: &[&str]) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        local::put(&folder.path().join(name), name.as_bytes()).unwrap();
    }
    let root = folder.path().to_str().unwrap().to_owned();
    (folder, root)
}

async fn names(root: &str, patterns: &[&str], allow: &Allow) -> Result<String> {
    let patterns: Vec<_> = patterns.iter().map(|pattern| format!("{root}/{pattern}")).collect();
    let files = Storage::new(Handle::current()).list(&patterns, allow, &Filter::all()).await?;
    Ok(files.iter().map(|file| &file.url[root.len() + 1..]).collect::<Vec<_>>().join(" "))
}

#[tokio::test]
async fn patterns_list_in_order() {
    let (_folder, root) = tree(&["d/b1", "d/a0", "d/e/c2", "d/.x", "d/_SUCCESS", "r[1]/x#1"]);
    symlink(format!("{root}/d"), format!("{root}/d/e/loop")).unwrap();
    for (patterns, expected) in [
        (&["d"][..], "d/a0 d/b1 d/e/c2"),
        (&["d/b1", "d/a0"], "d/b1 d/a0"),
        (&["d/?[0-9]"], "d/a0 d/b1"),
        (&["d/**/c*"], "d/e/c2"),
        (&["d/{b1,a0}"], "d/a0 d/b1"),
        (&["r[1]/*"], "r[1]/x#1"),
    ] {
        assert_eq!(names(&root, patterns, &Allow::all()).await.unwrap(), expected);
    }
    for pattern in ["d/z*", "d/a{0..1}", "d/a0/x"] {
        let error = names(&root, &[pattern], &Allow::all()).await.unwrap_err();
        assert!(error.message().contains("no files match"), "{error}");
    }
}

#[tokio::test]
async fn allow_holds_against_links_and_siblings() {
    let (_folder, root) = tree(&["data/ok/a", "data2/b"]);
    symlink(format!("{root}/data2"), format!("{root}/data/out")).unwrap();
    let allow = Allow::prefixes(&[format!("{root}/data")]).unwrap();
    assert_eq!(names(&root, &["data/ok/*"], &allow).await.unwrap(), "data/ok/a");
    for pattern in
        ["data2", "data*/b", "data/../data2/b", "data/out/b", "data", "data/ok*/../..", "x"]
    {
        let error = names(&root, &[pattern], &allow).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Access, "{pattern}: {error}");
    }
}

#[tokio::test]
async fn a_replaced_file_is_never_read() {
    let (_folder, root) = tree(&["shard#1"]);
    let storage = Storage::new(Handle::current());
    let file = storage.list(&[root], &Allow::all(), &Filter::all()).await.unwrap().remove(0);
    // The first read opens the file and waits; the second comes from the page cache.
    for _ in 0..2 {
        assert_eq!(&storage.read(&file, 2..5).await.unwrap()[..], b"ard");
    }
    storage.put(&file.url, "another one".into()).await.unwrap();
    assert_eq!(storage.read(&file, 2..5).await.unwrap_err(), replaced(&file.url));
    assert_eq!(storage.get(&file.url).await.unwrap().unwrap(), "another one");
    fs::remove_file(&file.url).unwrap();
    assert_eq!(storage.get(&file.url).await.unwrap(), None);
}

#[test]
fn paths_become_absolute() {
    let here = std::env::current_dir().unwrap();
    let beside = here.with_file_name("x");
    assert_eq!(unescape(&absolute("./../x/").unwrap()), beside.to_str().unwrap());
    assert_eq!(absolute("file:///a%20b//c/../*").unwrap(), "/a b/c/../*");
    assert_eq!(absolute("s3://b/*").unwrap(), "s3://b/*");
}
