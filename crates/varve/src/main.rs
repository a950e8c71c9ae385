//! The `varve` command. It is a library too, so that a fuzzer can link to it.

fn main() -> std::process::ExitCode {
    varve::main()
}
