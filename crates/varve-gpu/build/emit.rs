//! Writes the Rust code.

use crate::layout::{Layout, Scope};
use crate::parse::{Field, File, Kind, Struct};

pub fn bindings(files: &[File]) -> String {
    let mut code = String::new();
    // `attention.cu` and `attention.cuh` share a module.
    for group in files.chunk_by(|a, b| stem(a) == stem(b)) {
        let items: String = group.iter().map(|file| items(Scope { files, file })).collect();
        if !items.is_empty() {
            code += &format!("pub mod {} {{\n{items}}}\n", stem(&group[0]));
        }
    }
    code += "/// Every kernel file, with the assertions on its shared structs at its end.\n";
    code += "pub const FILES: &[(&str, &str)] = &[\n";
    for file in files {
        let scope = Scope { files, file };
        let checks: String = file.structs.iter().map(|item| assertions(item, &scope.layout(item))).collect();
        let name = &file.name;
        let text = format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/kernels/{name}\"))");
        code += &format!("({name:?}, concat!({text}, {checks:?})),\n");
    }
    code + "];\n"
}

fn stem(file: &File) -> &str {
    file.name.split('.').next().unwrap_or_default()
}

fn assertions(item: &Struct, layout: &Layout) -> String {
    let name = &item.name;
    let mut conditions = vec![format!("sizeof({name}) == {}", layout.size)];
    for (field, offset) in item.fields.iter().zip(&layout.offsets) {
        conditions.push(format!("OFFSET_OF({name}, {}) == {offset}", field.name));
    }
    conditions
        .iter()
        .map(|condition| format!("static_assert({condition}, \"the host's layout differs\");\n"))
        .collect()
}

fn items(scope: Scope) -> String {
    let mut code = String::new();
    for constant in &scope.file.constants {
        code += &format!("pub const {}: {} = {};\n", constant.name, constant.rust_type, constant.value);
    }
    for item in &scope.file.structs {
        code +=
            &if is_argument(scope, item) { argument_struct(scope, item) } else { memory_struct(scope, item) };
    }
    for kernel in &scope.file.kernels {
        let args = path(scope, &kernel.args);
        let (file, name) = (&scope.file.name, &kernel.name);
        let handle = name.to_uppercase();
        code +=
            &format!("pub const {handle}: super::Kernel<{args}> = super::Kernel::new({file:?}, {name:?});\n");
    }
    code
}

/// Whether a struct is passed to a kernel by value, as its argument or as a field of that.
fn is_argument(scope: Scope, item: &Struct) -> bool {
    let own_kind = Kind::Struct(item.name.clone());
    let mut all_fields = scope.files.iter().flat_map(|file| &file.structs).flat_map(|other| &other.fields);
    item.name.ends_with("Args") || all_fields.any(|field| field.kind == own_kind)
}

fn path(scope: Scope, name: &str) -> String {
    format!("super::{}::{name}", stem(scope.find(name).0.file))
}

/// `integer` is the Rust type of a `u32`.
fn declaration(scope: Scope, field: &Field, integer: &str) -> String {
    let element = match &field.kind {
        Kind::Pointer => "super::Address".to_owned(),
        Kind::U32 => integer.to_owned(),
        Kind::Float => "f32".to_owned(),
        Kind::Struct(name) => path(scope, name),
    };
    match scope.length(field) {
        Some(length) => format!("pub {}: [{element}; {length}],\n", field.name),
        None => format!("pub {}: {element},\n", field.name),
    }
}

/// Its integers are `usize`, and are checked when they are written. The profiler's `stamp` is left to the queue.
fn argument_struct(scope: Scope, item: &Struct) -> String {
    let name = &item.name;
    let Layout { offsets, size, .. } = scope.layout(item);
    assert!(!name.ends_with("Args") || item.fields[0].name == "stamp", "`{name}` must start with `stamp`");
    let mut fields = String::new();
    let mut writes = String::new();
    for (field, offset) in item.fields.iter().zip(offsets).filter(|(field, _)| field.name != "stamp") {
        fields += &declaration(scope, field, "usize");
        writes += &format!("super::Argument::write(&self.{}, &mut bytes[{offset}..])?;\n", field.name);
    }
    format!(
        "#[derive(Clone, Copy, Debug, Default)]\npub struct {name} {{\n{fields}}}\n\
         impl super::Argument for {name} {{\nconst BYTES: usize = {size};\n\
         fn write(&self, bytes: &mut [u8]) -> Result<(), super::TooLarge> {{\n{writes}Ok(())\n}}\n}}\n"
    )
}

/// A struct that lies in memory which both sides read. `Pod` refuses one with padding.
fn memory_struct(scope: Scope, item: &Struct) -> String {
    let fields: String = item.fields.iter().map(|field| declaration(scope, field, "u32")).collect();
    format!(
        "#[repr(C)]\n#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]\npub struct {} {{\n{fields}}}\n",
        item.name
    )
}
