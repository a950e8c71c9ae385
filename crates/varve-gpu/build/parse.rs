//! Finds the declarations in a kernel file that the host shares. It reads only the plain form that those files use.

const MARK: &str = "SHARED_WITH_HOST";

pub struct File {
    /// Such as `route.cu`.
    pub name: String,
    pub structs: Vec<Struct>,
    pub constants: Vec<Constant>,
    pub kernels: Vec<Kernel>,
}

pub struct Struct {
    pub name: String,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: String,
    pub kind: Kind,
    /// For an array, its length: a number, or the name of a shared constant.
    pub length: Option<String>,
}

#[derive(PartialEq)]
pub enum Kind {
    Pointer,
    U32,
    Float,
    Struct(String),
}

pub struct Constant {
    pub name: String,
    /// `u32` stays that, and `int` becomes `usize`.
    pub rust_type: &'static str,
    /// An integer literal.
    pub value: String,
}

pub struct Kernel {
    pub name: String,
    /// The name of its argument struct.
    pub args: String,
}

pub fn file(name: &str, text: &str) -> File {
    let lines: Vec<&str> =
        text.lines().map(|line| line.split("//").next().unwrap_or_default().trim()).collect();
    let mut file =
        File { name: name.to_owned(), structs: Vec::new(), constants: Vec::new(), kernels: Vec::new() };
    for (at, line) in lines.iter().enumerate() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["struct", MARK, name, "{"] => {
                file.structs.push(Struct { name: name.to_owned(), fields: fields(&lines[at + 1..]) });
            }
            [MARK, "constexpr", c_type @ ("u32" | "int"), name, "=", value] => {
                file.constants.push(Constant {
                    name: name.to_owned(),
                    rust_type: if c_type == "u32" { "u32" } else { "usize" },
                    value: value.trim_end_matches([';', 'u']).to_owned(),
                })
            }
            ["#define", ..] => {}
            _ if line.contains(MARK) => panic!("{name}:{}: cannot read this declaration", at + 1),
            _ => file.kernels.extend(kernel(&lines[at..])),
        }
    }
    file
}

/// `KERNEL(name, threads, blocks, Args) {`, which may span several lines.
fn kernel(lines: &[&str]) -> Option<Kernel> {
    let name = lines[0].strip_prefix("KERNEL(")?.split(',').next()?;
    let (last, _) = lines.iter().find_map(|line| line.split_once(") {"))?;
    Some(Kernel { name: name.to_owned(), args: last.rsplit(' ').next()?.to_owned() })
}

/// One field on each line, up to the first method or the end of the struct.
fn fields(lines: &[&str]) -> Vec<Field> {
    let declarations = lines.iter().take_while(|line| !line.starts_with("DEVICE") && **line != "};");
    declarations.filter(|line| !line.is_empty()).map(|line| field(line)).collect()
}

fn field(line: &str) -> Field {
    let parts = line.strip_suffix(';').and_then(|line| line.rsplit_once(' '));
    let (c_type, declarator) = parts.unwrap_or_else(|| panic!("cannot read the field `{line}`"));
    let (name, length) = match declarator.split_once('[') {
        Some((name, length)) => (name, Some(length.trim_end_matches(']').to_owned())),
        None => (declarator, None),
    };
    let kind = match c_type {
        "u32" => Kind::U32,
        "float" => Kind::Float,
        pointer if pointer.ends_with('*') => Kind::Pointer,
        other => Kind::Struct(other.to_owned()),
    };
    Field { name: name.to_owned(), kind, length }
}
