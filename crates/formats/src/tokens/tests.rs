use crate::{
    numpy::tests::npy,
    testing::{KEEP_CUT, Opened, gzip},
};

/// Written by Megatron's `IndexedDatasetBuilder`. See `fixtures/make_megatron.py`.
pub const PAIR: [(&str, &[u8]); 2] = [
    ("a.idx", include_bytes!("../../fixtures/megatron.idx")),
    ("a.bin", include_bytes!("../../fixtures/megatron.bin")),
];

pub fn llm_c(tokens: &[u16]) -> Vec<u8> {
    let mut file = [20_240_520, 1, tokens.len() as u32].map(u32::to_le_bytes).concat();
    file.resize(1024, 0);
    file.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
    file
}

#[test]
fn a_pair_gives_documents_or_rows() {
    let data = Opened::new("read_tokens", "", &PAIR).unwrap();
    assert_eq!(data.schema(), "tokens: int32[ragged]");
    assert_eq!(data.column("tokens"), ["[1, 2, 3]", "[4, 5, 65535, 7]", "[]", "[8, 9]"]);
    let data = Opened::new("read_tokens", "length = 4", &PAIR).unwrap();
    assert_eq!(data.schema(), "tokens: int32[4]");
    assert_eq!(data.column("tokens"), ["1 2 3 4", "5 65535 7 8"]);

    let error = Opened::error("read_tokens", "", &[PAIR[0], ("a.bin", &PAIR[1].1[2..])]);
    assert!(
        error.contains("a.bin: the file has 16 bytes, but its .idx file describes 18"),
        "{error}"
    );
    assert!(Opened::error("read_tokens", "", &PAIR[..1]).contains("same name is missing"));
}

#[test]
fn a_header_overrules_dtype() {
    let bare = [0x8b1f, 2, 1 << 31, 4, 5].map(u32::to_le_bytes).concat();
    let array = npy("'<i8'", false, "(1, 2)", &[-6, 7].map(i64::to_le_bytes).concat());
    let headed = llm_c(&[8, 9, 10]);
    let files =
        [("a.npy", &bare[..]), ("b.npy", &array), ("c.bin", &headed), ("d.bin.gz", &gzip(&bare))];
    let data = Opened::new("read_tokens", "dtype = 'uint32'\nlength = 2", &files).unwrap();
    assert_eq!(data.column("tokens"), ["35615 2", "!", "-6 7", "8 9", "35615 2", "!"]);
    assert!(data.job.manifest().warnings[0].starts_with("3 tokens at the ends"));
}

#[test]
fn a_cut_file_keeps_its_rows_on_request() {
    let whole = llm_c(&[1, 2, 3, 4]);
    let files = [("a.bin", &whole[..whole.len() - 2])];
    assert!(
        Opened::error("read_tokens", "length = 2", &files).contains("record 1: the file is cut")
    );
    let data = Opened::new("read_tokens", &format!("length = 2\n{KEEP_CUT}"), &files).unwrap();
    assert_eq!(data.column("tokens"), ["1 2"]);
}
