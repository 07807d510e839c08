//! The entry point that the fuzz targets share.

/// Makes a program of a function that checks one input, and panics if it finds a fault.
///
/// Under `cargo fuzz`, libFuzzer supplies the inputs. In any other build they are the files named
/// on the command line, as in `cargo run --package forebay-fuzz --bin jpeg -- FILE`.
#[macro_export]
macro_rules! main {
    ($check:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $check(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                $check(&std::fs::read(path)?);
            }
            Ok(())
        }
    };
}
