//! The `varve` command. It is a library too, so that a fuzzer can link to it.

fn main() -> std::process::ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == varve_server::sandbox::ARGUMENT) {
        return varve_server::sandbox::main();
    }
    varve::main()
}
