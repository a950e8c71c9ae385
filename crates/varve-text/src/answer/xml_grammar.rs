//! Where a value in XML ends under a grammar. The grammar and the parser must agree on that.
//!
//! A value ends at the first line that ends in [`VALUE_END`], unless that line has another `<` or is only the indented
//! tag. What follows does not matter, or a model whose next tag is wrong would be caught in the string. Only in a
//! document with `parameter` elements of its own must one of [`NEXT_TAGS`] follow.

/// A value's closing tag, with the start of the next tag.
pub const VALUE_END: &str = "</parameter>\n<";
/// A value that holds one of these has `parameter` elements of its own.
pub const OWN_ELEMENTS: [&str; 2] = ["<parameter ", "<parameter>"];
/// How a call goes on after [`VALUE_END`].
pub const NEXT_TAGS: [&str; 2] = ["parameter=", "/function>"];
