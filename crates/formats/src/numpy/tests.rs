use crate::testing::{KEEP_CUT, Opened, gzip};

pub fn npy(descr: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let fortran = if fortran { "True" } else { "False" };
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes(), data].concat()
}

/// Written by NumPy, stored and deflated. See `fixtures/make.py`.
pub const ARCHIVES: [&[u8]; 2] =
    [include_bytes!("../../fixtures/stored.npz"), include_bytes!("../../fixtures/deflated.npz")];

#[test]
fn byte_orders_layouts_and_dtypes_merge() {
    let plain = npy("'|u1'", false, "(2, 2, 3)", &Vec::from_iter(0..12));
    let by_column = [0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11].map(i16::to_be_bytes).concat();
    let odd = npy("'>i2'", true, "(2L, 2L, 3L)", &by_column);
    let files = [("a.npy", &plain[..]), ("b.npy", &odd), ("c.npy.gz", &gzip(&odd))];
    let data = Opened::new("read_numpy", "", &files).unwrap();
    assert_eq!(data.schema(), "data: int64[2, 3]");
    assert_eq!(data.column("data"), ["0 1 2 3 4 5", "6 7 8 9 10 11"].repeat(3));
}

#[test]
fn archives_give_a_field_for_each_array() {
    for archive in ARCHIVES {
        let files = [("a.npz", archive)];
        assert!(Opened::error("read_numpy", "", &files).contains("columns="));
        let data = Opened::new("read_numpy", "columns = ['name', 'x']", &files).unwrap();
        assert_eq!(data.schema(), "name: str, x: float32[2]");
        assert_eq!(data.column("name"), ["a", "", "é😀"]);
        assert_eq!(data.column("x"), ["0.0 1.0", "2.0 3.0", "4.0 5.0"]);
        assert!(Opened::error("read_numpy", "columns = ['objects']", &files).contains("pickled"));
    }
}

#[test]
fn pickles_false_claims_and_cut_files_are_refused() {
    let error = |bytes: &[u8]| Opened::error("read_numpy", "", &[("a.npy", bytes)]);
    assert!(error(&npy("'|O'", false, "(1,)", b"x")).contains("pickled"));
    assert!(error(&npy("'<f8'", false, "(1, 999999999999)", b"")).contains("over the limit"));
    let cut = npy("'<u2'", false, "(3,)", &[1, 0, 2, 0, 3]);
    assert!(error(&cut).contains("record 2: the file is cut short"));
    assert_eq!(
        Opened::new("read_numpy", KEEP_CUT, &[("a.npy", &cut)]).unwrap().column("data"),
        ["1", "2"]
    );
}
