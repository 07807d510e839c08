//! Mistakes in pipelines, and what the planner makes of good ones.

use forebay_plan::ErrorKind;

use super::*;
use crate::check;

fn source() -> Schema {
    Schema::new(vec![
        Field::scalar("record", DType::Bytes),
        Field::new("pixels", DType::U8, Shape::fixed(&[32, 32, 3])),
        Field::scalar("label", DType::I64),
    ])
}

#[test]
fn mistakes_name_their_stage_and_a_remedy() {
    let cases = [
        ("prefetch n=2", "prefetch (stage 1): prefetching is automatic"),
        (
            "shuffle\nrandom_flipp field='pixels'",
            "(stage 2): there is no such stage; did you mean random_flip?",
        ),
        ("zzz", "the stages are shuffle, "),
        ("batch size=2\nshuffle", "move it before batch"),
        ("resize field='pixels'", "missing argument `size`"),
        ("resize field='pixels', size=0", "from 1 to 65536"),
        ("resize field='pixels', size=60000", "over the limit"),
        ("resize field='pixel', size=8", "the fields are \"record\", \"pixels\", \"label\""),
        ("resize field='record', size=8", "add decode_image or decode_raw first"),
        ("resize field='label', size=8", "but an image is"),
        (
            "cast field='pixels', dtype='float32'\nresize field='pixels', size=8",
            "resizing takes uint8",
        ),
        ("channels_first field='pixels'\nrandom_flip field='pixels'", "move channels_first after"),
        ("random_crop field='pixels', size=41, padding=4", "does not fit in 40 by 40"),
        ("random_flip field='pixels', p=2", "p must be from 0 to 1"),
        ("random_flip field='pixels', masks=['pixels']", "named twice"),
        ("random_resized_crop field='pixels', size=8, scale=[1, 0.5]", "low <= high"),
        ("normalize field='pixels', mean=[0, 0], std=1", "for 2 channels"),
        ("normalize field='pixels', mean=127.5, std=127.5", "divide mean and std by 255"),
        ("normalize field='pixels', mean=0, std=0", "std must be above 0"),
        ("decode_image field='pixels'", "needs bytes"),
        ("decode_raw field='record', dtype='uint8', shape=[-1, -1]", "one may be -1"),
        ("decode_raw field='record', dtype='int64', shape=[99999999999, 99999999999]", "1 GiB"),
        ("with_index name='label'", "choose another name"),
        ("rename names={label='pixels'}", "named twice"),
        ("stack fields=['pixels', 'label'], into='x'", "another shape"),
        ("fill_null values={label=0.5}", "0.5 is not a value of type int64"),
        ("batch size=2, pad={label=0}", "nothing to pad"),
        ("batch size=2, pad={pixel=0}\nselect fields=['pixels']", "pad: no field \"pixel\""),
        ("batch size=2, mask='label'", "batch (stage 1): mask: there is a field"),
        ("parse_example features={a={dtype='int32'}}", "feature \"a\": an Example holds"),
        ("parse_example features={a={dtype='int64', shape=[3], default=[1, 2]}}", "as many as"),
        ("skip_errors\nskip_errors", "remove this"),
    ];
    for (stages, words) in cases {
        let error = parse(stages).and_then(|plan| check(&plan, Some(&source()))).expect_err(stages);
        assert!(error.kind() == ErrorKind::Pipeline && error.message().contains(words), "{error}");
    }
}

#[test]
fn without_a_source_fields_are_checked_as_far_as_they_are_known() {
    let problem = |stages| {
        parse(stages).and_then(|plan| check(&plan, None)).err().map(|error| error.to_string())
    };
    assert_eq!(problem("resize field='a', size=4\nstack fields=['a', 'b'], into='c'"), None);
    assert_eq!(problem("select fields=['record']\nparse_example\ndecode_image field='a'"), None);
    assert!(problem("select fields=['a']\nrandom_flip field='b'").unwrap().contains("no field"));
    assert!(
        problem("decode_image field='a'\ndecode_image field='a'").unwrap().contains("needs bytes")
    );
}

#[test]
fn the_plan_fuses_prunes_and_defers() {
    let stages = "
        shuffle
        parse_example features={image={dtype='bytes'}, class={dtype='int64'}, depth={dtype='bytes'}}
        decode_image field='image'
        decode_image field='depth'
        random_resized_crop field='image', size=224
        with_index
        batch size=64, mask='valid'
        random_flip field='image'
        normalize field='image', mean=[0.5, 0.4, 0.3], std=0.2, dtype='float16'
        channels_first field='image'
        select fields=['image', 'valid', 'class', 'index']
        skip_errors limit=5";
    let program = Program::compile(&pipeline(stages), &source()).unwrap();
    assert_eq!(
        program.explain(),
        [
            "read: record (2 more never read)",
            "parse_example: image, class (1 more never parsed)",
            "with_index: index",
            "decode_image + random_resized_crop + random_flip: image, in one pass",
            "decode_image (stage 4): not run, as nothing uses its result",
            "batch: image: uint8[224, 224, 3], class: int64, index: int64",
            "on the trainer, normalize + channels_first: image, uint8 to float16, in one pass",
            "on the trainer, batch: fill to 64 rows and add valid",
        ]
    );
    assert_eq!(program.schema().fields[0].to_string(), "image: float16[3, 224, 224]");
    assert_eq!(program.row_bytes(), Some((150_528 + 16, 301_056 + 17)));
    assert_eq!(program.error_limit(), Some(5));
    assert!(program.is_heavy() && program.has_closing_stages());

    let empty = run_program(&program, &Table::new(0), 1).unwrap();
    assert_eq!(dense(&empty, "image").shape, [64, 3, 224, 224]);
    assert_eq!(*dense(&empty, "valid").data, [0; 64]);
}
