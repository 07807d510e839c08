use crate::{
    parquet,
    testing::{KEEP_CUT, Opened},
};

/// The table of `types.parquet`, as a file with LZ4 and as a plain stream. See `fixtures/make.py`.
pub const FILES: [&[u8]; 2] =
    [include_bytes!("../../fixtures/types.arrow"), include_bytes!("../../fixtures/types.arrows")];

#[test]
fn fields_and_values_are_those_of_parquet() {
    for columns in ["", "columns = { nested = 'str', objects = 'json', 'image.path' = 'auto' }"] {
        let expected = Opened::new("read_parquet", columns, &[("shard", parquet::tests::FILE)]);
        let expected = expected.unwrap();
        for file in FILES {
            let data = Opened::new("read_arrow", columns, &[("shard", file)]).unwrap();
            assert_eq!(data.job.manifest().shards[0].summary.blocks, [2, 1]);
            assert_eq!(data.job.manifest().schema, expected.job.manifest().schema);
            for field in &data.job.manifest().schema.fields {
                assert_eq!(data.column(&field.name), expected.column(&field.name));
            }
        }
    }
}

#[test]
fn json_fields_replace_their_members() {
    let asked = "json_fields = ['image', 'nested', 'objects', 'n', 'absent']";
    for (kind, file) in [("read_parquet", parquet::tests::FILE), ("read_arrow", FILES[0])] {
        for columns in ["", "columns = ['n', 'image', 'nested', 'objects']"] {
            let data =
                Opened::new(kind, &format!("{asked}\n{columns}"), &[("shard", file)]).unwrap();
            assert!(!data.schema().contains('.'), "{}", data.schema());
            assert_eq!(data.column("n"), ["1", "-", "300"]);
            let images = [r#"{"bytes":"x","path":"p"}"#, "-", r#"{"bytes":"yz"}"#];
            assert_eq!(data.column("image"), images);
            assert_eq!(data.column("nested"), ["[[1],[2,3]]", "[]", "-"]);
            assert_eq!(data.column("objects")[2], r#"[{"box":[5,6]}]"#);
        }
    }
}

#[test]
fn a_cut_file_keeps_its_whole_batches_on_request() {
    for (file, cut, kept) in [(FILES[0], 1, 3), (FILES[1], 20, 2)] {
        let files = [("shard", &file[..file.len() - cut])];
        assert!(Opened::error("read_arrow", "", &files).contains("truncated=True"));
        assert_eq!(Opened::new("read_arrow", KEEP_CUT, &files).unwrap().column("n").len(), kept);
    }
}
