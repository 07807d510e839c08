//! The `forebay` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    forebay_cli::main(forebay_cli::Launcher::Binary, std::env::args_os().skip(1)).into()
}
