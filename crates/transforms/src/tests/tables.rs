//! Stages on numbers and columns, and batching.

use super::*;

fn with_nulls(column: Column, nulls: &[u8]) -> Column {
    Column { nulls: Some(nulls.iter().map(|&null| null == 1).collect()), ..column }
}

#[test]
fn fields_are_added_swapped_and_selected() {
    let source =
        table([("a", scalars(&[1u8, 2])), ("b", scalars(&[3u8, 4])), ("c", scalars(&[5u8, 6]))]);
    let stages = "
        rename names={a='b', b='a'}
        select fields=['b', 'a']
        with_index name='c'
        rename names={a='d'}";
    let expected =
        [("b", scalars(&[1u8, 2])), ("d", scalars(&[3u8, 4])), ("c", scalars(&[0i64, 1]))];
    assert_eq!(run(stages, &source), Ok(table(expected)));
}

#[test]
fn raw_bytes_become_arrays_that_can_be_padded() {
    let source = table([("x", strings(&[&[1, 0, 2, 0][..], &[3, 1], &[]]))]);
    let decode = "decode_raw field='x', dtype='uint16', shape=[-1]\n";
    assert_fails(run(decode, &source), 1, "pad it with batch(pad={\"x\": 0})");
    let stages = format!("{decode}cast field='x', dtype='int32'\nbatch size=3, pad={{x=-1}}");
    assert_eq!(run(&stages, &source), Ok(table([("x", array(&[3, 2], &[1, 2, 259, -1, -1, -1]))])));
    let fixed = "decode_raw field='x', dtype='uint16', shape=[2]";
    assert_fails(run(fixed, &source), 1, "it has 2 bytes, but uint16[2] takes 4");
}

#[test]
fn an_empty_batch_keeps_the_shapes_that_a_record_has_shown() {
    let stages = "
        decode_raw field='x', dtype='uint8', shape=[-1, 2, 3]
        cast field='x', dtype='float32'
        channels_first field='x'
        batch size=4, mask='valid'";
    let source = table([("x", strings(&[[1; 30]]))]);
    let program = Program::compile(&pipeline(stages), &schema_of(&source)).unwrap();
    let records = &[RecordId::new(0)];
    let context = Context { seed: 0, epoch: 0, records, progress: &AtomicUsize::new(0) };
    let none = Table::gather(&[&program.run(source, &context).unwrap()], &[]).unwrap();
    let batch = program.collate(vec![none]).unwrap();
    assert_eq!(program.finish(batch).unwrap().get("x"), Some(&array(&[4, 3, 5, 2], &[0f32; 120])));
}

#[test]
fn arrays_are_padded_in_every_dimension() {
    let rows = [array(&[1, 1, 2], &[1u8, 2]), array(&[1, 2, 1], &[3u8, 4])];
    let source = table([("x", Column::concat(&[&rows[0], &rows[1]]).unwrap())]);
    let padded = array(&[2, 2, 2], &[1u8, 2, 9, 9, 3, 9, 4, 9]);
    assert_eq!(run("batch size=2, pad={x=9}", &source), Ok(table([("x", padded)])));
}

#[test]
fn padding_follows_a_renamed_field_and_the_mask_fills_every_kind_of_column() {
    let list = || ragged(&[0, 2, 3], scalars(&[1i64, 2, 3]));
    let source = table([("a", list()), ("b", list()), ("c", strings(&["x", "y"]))]);
    let batch =
        run("batch size=3, pad={a=-7}, mask='valid'\nrename names={a='z'}", &source).unwrap();
    let valid = Dense { dtype: DType::Bool, ..Dense::copy_of(&[1u8, 1, 0]) };
    let expected = [
        ("z", array(&[3, 2], &[1i64, 2, 3, -7, 0, 0])),
        ("b", ragged(&[0, 2, 3, 3], scalars(&[1i64, 2, 3]))),
        ("c", strings(&["x", "y", ""])),
        ("valid", valid.into()),
    ];
    assert_eq!(batch, table(expected));
}

#[test]
fn casts_are_exact_or_name_the_value_that_does_not_fit() {
    let cast =
        |column, args: &str| run(&format!("cast field='x', {args}"), &table([("x", column)]));
    let only = |column| Ok(table([("x", column)]));
    assert_eq!(cast(scalars(&[i64::MAX]), "dtype='uint64'"), only(scalars(&[i64::MAX as u64])));
    assert_eq!(cast(scalars(&[-1.9f32, 0.5]), "dtype='int8', scale=2"), only(scalars(&[-3i8, 1])));
    assert_fails(
        cast(array(&[2, 2], &[0i64, 1, 2, 256]), "dtype='uint8'"),
        1,
        "256 does not fit uint8",
    );
    assert_fails(cast(scalars(&[0.0, f64::NAN]), "dtype='int64'"), 1, "NaN does not fit");
    let list = ragged(&[0, 2, 2, 3], scalars(&[1i64, 2, -3]));
    assert_eq!(
        cast(list.clone(), "dtype='float32'"),
        only(ragged(&[0, 2, 2, 3], scalars(&[1f32, 2.0, -3.0])))
    );
    assert_fails(cast(list, "dtype='uint16'"), 2, "-3 does not fit");
    let bytes: Vec<u8> = (0..=255).collect();
    let scaled: Vec<_> = bytes.iter().map(|&byte| f32::from(byte) * 0.1).collect();
    assert_eq!(
        cast(array(&[2, 128], &bytes), "dtype='float32', scale=0.1"),
        only(array(&[2, 128], &scaled))
    );
}

#[test]
fn normalizing_and_moving_channels_commute() {
    let bytes: Vec<u8> = (0..4 * 9 * 11 * 3).map(|n| (n * 7) as u8).collect();
    let source = table([("x", array(&[4, 9, 11, 3], &bytes))]);
    let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let planes = "channels_first field='x'\n";
    for (dtype, tolerance) in
        [("float32", 1e-6), ("float64", 1e-12), ("float16", 1e-3), ("bfloat16", 1e-2)]
    {
        let normalize =
            format!("normalize field='x', mean={mean:?}, std={std:?}, dtype='{dtype}'\n");
        let widen = "cast field='x', dtype='float64'";
        let batch = run(&format!("{normalize}{planes}{widen}"), &source).unwrap();
        assert_eq!(run(&format!("{planes}{normalize}{widen}"), &source).as_ref(), Ok(&batch));
        assert_eq!(dense(&batch, "x").shape, [4, 3, 9, 11]);
        for (index, value) in dense(&batch, "x").values::<f64>().unwrap().iter().enumerate() {
            let (row, channel, pixel) = (index / 297, index / 99 % 3, index % 99);
            let byte = f64::from(bytes[row * 297 + pixel * 3 + channel]);
            assert!((value - (byte / 255.0 - mean[channel]) / std[channel]).abs() < tolerance);
        }
    }
}

#[test]
fn an_array_of_two_dimensions_is_normalized_along_its_last_before_it_gains_a_channel() {
    let source = table([("x", array(&[1, 2, 2], &[1i16, 2, 3, 4]))]);
    let batch = run("normalize field='x', mean=[0, 10], std=1\nchannels_first field='x'", &source);
    assert_eq!(batch, Ok(table([("x", array(&[1, 1, 2, 2], &[1f32, -8.0, 3.0, -6.0]))])));
}

#[test]
fn missing_values_follow_their_rules() {
    let source = table([
        ("int", with_nulls(scalars(&[4i64, 0]), &[0, 1])),
        ("float", with_nulls(scalars(&[f32::NAN, 2.0]), &[1, 0])),
        ("text", with_nulls(strings(&["", "b"]), &[1, 0])),
        ("list", ragged(&[0, 1, 2], with_nulls(scalars(&[0u8, 5]), &[1, 0]))),
    ]);
    assert_fails(run("", &source), 1, "add fill_null({\"int\": ...})");
    assert_fails(run("select fields=['list']", &source), 0, "fill_null");
    assert_fails(run("decode_image field='text'", &source), 0, "the value is missing");

    let batch = run("cast field='int', dtype='float32'\nselect fields=['int', 'text']", &source);
    let expected =
        [("int", scalars(&[4.0, f32::NAN])), ("text", source.get("text").unwrap().clone())];
    assert_eq!(batch, Ok(table(expected)));

    let batch = run("fill_null values={int=-1, float=1, text={hex='ff00'}, list=9}", &source);
    let expected = [
        ("int", scalars(&[4i64, -1])),
        ("float", scalars(&[1f32, 2.0])),
        ("text", strings(&[&b"\xff\0"[..], b"b"])),
        ("list", ragged(&[0, 1, 2], scalars(&[9u8, 5]))),
    ];
    assert_eq!(batch, Ok(table(expected)));

    let stages =
        "stack fields=['int', 'float'], into='x'\nfill_null values={x=8}\nselect fields=['x']";
    assert_eq!(run(stages, &source), Ok(table([("x", array(&[2, 2], &[4.0, 8.0, 8.0, 2.0]))])));
}

#[test]
fn stacking_promotes_and_adds_a_dimension() {
    let (a, b): (Vec<u8>, Vec<i8>) = (0..100).map(|n| (n as u8 + 150, -n)).unzip();
    let stack = |a, b| run("stack fields=['a', 'b'], into='a'", &table([("a", a), ("b", b)]));
    let both: Vec<i16> = a.iter().zip(&b).flat_map(|(&a, &b)| [a.into(), b.into()]).collect();
    assert_eq!(stack(scalars(&a), scalars(&b)), Ok(table([("a", array(&[100, 2], &both))])));
    let stacked = stack(array(&[1, 2], &[1u8, 2]), array(&[1, 2], &[3f32, 4.0]));
    assert_eq!(stacked, Ok(table([("a", array(&[1, 2, 2], &[1f32, 2.0, 3.0, 4.0]))])));
}

#[test]
fn long_rows_in_their_own_records_are_collated_without_a_copy() {
    let stages =
        pipeline("decode_raw field = 'x', dtype = 'uint8', shape = [150000]\nbatch size = 2");
    let record = || {
        let views = vec![forebay_columns::View::new(0, 40..150_040)];
        let views = Views { buffers: vec![vec![7; 150_100].into()], views };
        (views.get(0).as_ptr(), table([("x", Strings { dtype: DType::Bytes, views }.into())]))
    };
    let (indices, parts): (Vec<_>, Vec<_>) = [record(), record()].into_iter().unzip();
    let program = Program::compile(&stages, &schema_of(&parts[0])).unwrap();
    let records = &[RecordId::new(0)];
    let context = Context { seed: 0, epoch: 0, records, progress: &AtomicUsize::new(0) };
    let parts = parts.into_iter().map(|part| program.run(part, &context).unwrap()).collect();
    let batch = program.collate(parts).unwrap();
    let start = |row| batch.get("x").unwrap().array(row).unwrap().0.as_ptr();
    assert_eq!(indices, [start(0), start(1)]);
}
