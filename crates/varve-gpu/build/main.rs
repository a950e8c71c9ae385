//! Generates the Rust side of the kernels' interface from `kernels/`, so that each argument struct is defined once.
//!
//! For every file there becomes a module with its structs and constants that are marked `SHARED_WITH_HOST`, and a
//! typed handle for each `KERNEL`. The offsets that the Rust code writes at are also turned into `static_assert`s,
//! which are compiled with the kernel. A mistake in this script is therefore a compile error, and never a wrong launch.

mod emit;
mod layout;
mod parse;

use std::path::PathBuf;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut files = Vec::new();
    for entry in fs::read_dir("kernels")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".cu") || name.ends_with(".cuh") {
            files.push(parse::file(&name, &fs::read_to_string(format!("kernels/{name}"))?));
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    fs::write(out.join("bindings.rs"), emit::bindings(&files))
}
