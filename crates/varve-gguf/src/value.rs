//! Metadata values and their conversion to Rust types.

use std::fmt;

/// GGUF's ids of the value types.
pub(crate) mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// Declares [`Value`], with a `From` for each scalar: `Variant(type) = id`.
macro_rules! values {
    ($($variant:ident($type:ty) = $kind:ident),*) => {
        /// A metadata value, in the type that the file gives it.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("A `", stringify!($type), "`.")] $variant($type),)*
            /// Values that all have one type.
            Array(Vec<Value>),
        }

        impl Value {
            pub(crate) fn kind(&self) -> u32 {
                match self {
                    $(Value::$variant(_) => kind::$kind,)*
                    Value::Array(_) => kind::ARRAY,
                }
            }

            fn text(&self) -> Option<String> {
                match self {
                    $(Value::$variant(value) => Some(format!("{value:?}")),)*
                    Value::Array(_) => None,
                }
            }
        }

        $(impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Value::$variant(value)
            }
        })*
    };
}

values! {
    U8(u8) = U8, I8(i8) = I8, U16(u16) = U16, I16(i16) = I16, U32(u32) = U32, I32(i32) = I32,
    U64(u64) = U64, I64(i64) = I64, F32(f32) = F32, F64(f64) = F64, Bool(bool) = BOOL,
    String(String) = STRING
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Value::U8(value) => value.into(),
            Value::I8(value) => value.into(),
            Value::U16(value) => value.into(),
            Value::I16(value) => value.into(),
            Value::U32(value) => value.into(),
            Value::I32(value) => value.into(),
            Value::U64(value) => value.into(),
            Value::I64(value) => value.into(),
            _ => return None,
        })
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Value::String(text.to_owned())
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Value::Array(items.into_iter().map(Into::into).collect())
    }
}

/// One short line: long strings and arrays are cut.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_ITEMS: usize = 8;
        const SHOWN_CHARS: usize = 60;
        if let Value::Array(items) = self {
            let shown: Vec<String> = items.iter().take(SHOWN_ITEMS).map(Value::to_string).collect();
            write!(f, "[{}", shown.join(", "))?;
            return if items.len() > SHOWN_ITEMS {
                write!(f, ", … {} in all]", items.len())
            } else {
                f.write_str("]")
            };
        }
        let text = self.text().unwrap_or_default();
        match text.char_indices().nth(SHOWN_CHARS) {
            Some((cut, _)) => write!(f, "{}…", &text[..cut]),
            None => f.write_str(&text),
        }
    }
}

/// A type that metadata can be read as. Integers convert from any width that holds the number.
pub trait FromValue<'a>: Sized {
    /// The type as an error message names it.
    fn expected() -> String;

    /// The converted value, if it is of this kind and fits.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl FromValue<'_> for $type {
            fn expected() -> String {
                format!("an integer that fits {}", stringify!($type))
            }

            fn from_value(value: &Value) -> Option<Self> {
                value.integer()?.try_into().ok()
            }
        }
    )*};
}

integers!(u32, i32, u64, i64, usize);

impl FromValue<'_> for f32 {
    fn expected() -> String {
        "a finite number".to_owned()
    }

    fn from_value(value: &Value) -> Option<Self> {
        let number = match *value {
            Value::F32(number) => number,
            Value::F64(number) => number as f32,
            _ => value.integer()? as f32,
        };
        number.is_finite().then_some(number)
    }
}

impl FromValue<'_> for bool {
    fn expected() -> String {
        "true or false".to_owned()
    }

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Bool(flag) => Some(flag),
            _ => value.integer().filter(|number| (0..=1).contains(number)).map(|number| number == 1),
        }
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn expected() -> String {
        "a string".to_owned()
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::String(text) => Some(text),
            _ => None,
        }
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn expected() -> String {
        format!("an array, each element {}", T::expected())
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::Array(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }
}
