//! Kernels are compiled at run time, with the model's shapes and formats as preprocessor constants.

use varve_quant::Format;

/// Each constant's name, and its value as C++ spells it.
pub type Constants = Vec<(&'static str, String)>;

/// A source file with the constants that it is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    pub file: &'static str,
    pub constants: Constants,
}

/// A value that can be a preprocessor constant.
pub trait Constant {
    fn spelling(&self) -> String;
}

impl Constant for usize {
    fn spelling(&self) -> String {
        self.to_string()
    }
}

impl Constant for bool {
    fn spelling(&self) -> String {
        self.to_string()
    }
}

impl Constant for f32 {
    fn spelling(&self) -> String {
        format!("{self:e}f")
    }
}

impl Constant for Format {
    fn spelling(&self) -> String {
        self.name().to_uppercase()
    }
}

impl Constant for String {
    fn spelling(&self) -> String {
        self.clone()
    }
}

/// `constants!(NAME = value, …)`.
macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        vec![$((stringify!($name), $crate::kernels::Constant::spelling(&$value))),*]
    };
}
pub(crate) use constants;
