//! Lays structs out by the rules of C: each field on a multiple of its alignment.

use crate::parse::{Field, File, Kind, Struct};

pub struct Layout {
    /// One for each field.
    pub offsets: Vec<usize>,
    pub size: usize,
    alignment: usize,
}

/// The names that one file can see: its own, and those of every header.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub files: &'a [File],
    pub file: &'a File,
}

impl<'a> Scope<'a> {
    fn visible(self) -> impl Iterator<Item = &'a File> {
        [self.file].into_iter().chain(self.files.iter().filter(|file| file.name.ends_with(".cuh")))
    }

    /// A struct, with the scope of the file that defines it.
    pub fn find(self, name: &str) -> (Scope<'a>, &'a Struct) {
        let found = self.visible().find_map(|file| {
            Some((Scope { file, ..self }, file.structs.iter().find(|item| item.name == name)?))
        });
        found.unwrap_or_else(|| panic!("{}: the struct `{name}` is not shared with the host", self.file.name))
    }

    /// `None` for a field that is no array.
    pub fn length(self, field: &Field) -> Option<usize> {
        let length = field.length.as_ref()?;
        let constant =
            self.visible().flat_map(|file| &file.constants).find(|constant| constant.name == *length);
        let number = constant.map_or(length, |constant| &constant.value).parse();
        Some(number.unwrap_or_else(|_| panic!("{}: `{length}` is not shared with the host", self.file.name)))
    }

    pub fn layout(self, item: &Struct) -> Layout {
        let mut layout = Layout { offsets: Vec::new(), size: 0, alignment: 1 };
        for field in &item.fields {
            let (size, alignment) = match &field.kind {
                Kind::Pointer => (8, 8),
                Kind::U32 | Kind::Float => (4, 4),
                Kind::Struct(name) => {
                    let (scope, inner) = self.find(name);
                    let inner = scope.layout(inner);
                    (inner.size, inner.alignment)
                }
            };
            let offset = layout.size.next_multiple_of(alignment);
            layout.offsets.push(offset);
            layout.size = offset + size * self.length(field).unwrap_or(1);
            layout.alignment = layout.alignment.max(alignment);
        }
        layout.size = layout.size.next_multiple_of(layout.alignment);
        layout
    }
}
