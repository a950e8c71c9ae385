//! Reads a request's JSON so that every complaint names its field. Unknown fields are never looked at.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, ApiResult};

/// A place in a request. One that is absent holds null.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Field { value, path: String::new() }
    }

    pub fn get(&self, name: &str) -> Field<'a> {
        let dot = if self.path.is_empty() { "" } else { "." };
        Field { value: &self.value[name], path: format!("{}{dot}{name}", self.path) }
    }

    /// The first of several spellings that is present.
    pub fn first(&self, names: &[&str]) -> Field<'a> {
        self.get(names.iter().find(|&&name| !self.value[name].is_null()).unwrap_or(&names[0]))
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn error(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.path, problem)
    }

    fn optional<T>(&self, expected: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> ApiResult<Option<T>> {
        match self.value {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| self.error(format!("expected {expected}"))),
        }
    }

    /// Fails if the field is absent.
    pub fn required(&self) -> ApiResult<&Self> {
        if self.is_absent() { Err(self.error("this field is required")) } else { Ok(self) }
    }

    pub fn text(&self) -> ApiResult<Option<&'a str>> {
        self.optional("a string", Value::as_str)
    }

    pub fn text_or_empty(&self) -> ApiResult<&'a str> {
        Ok(self.text()?.unwrap_or_default())
    }

    pub fn required_text(&self) -> ApiResult<&'a str> {
        self.required()?.text_or_empty()
    }

    pub fn flag(&self) -> ApiResult<Option<bool>> {
        self.optional("true or false", Value::as_bool)
    }

    pub fn is_set(&self) -> ApiResult<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub fn object(&self) -> ApiResult<Option<&'a Map<String, Value>>> {
        self.optional("an object", Value::as_object)
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> ApiResult<Option<f32>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.optional(&expected, |value| Some(value.as_f64()? as f32).filter(|number| range.contains(number)))
    }

    /// A whole number from `least` on. One beyond 63 bits counts as the largest.
    pub fn integer(&self, least: i64) -> ApiResult<Option<i64>> {
        self.optional(&format!("a whole number from {least} on"), |value| {
            let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
            value.as_i64().or_else(whole).filter(|&number| number >= least)
        })
    }

    /// A count, where -1 stands for `unlimited`.
    pub fn count_or(&self, unlimited: usize) -> ApiResult<Option<usize>> {
        Ok(self.integer(-1)?.map(|count| usize::try_from(count).unwrap_or(unlimited)))
    }

    /// The items of an array; none if it is absent.
    pub fn items(&self) -> ApiResult<Vec<Field<'a>>> {
        let items = self.optional("an array", Value::as_array)?.into_iter().flatten().enumerate();
        Ok(items.map(|(index, value)| Field { value, path: format!("{}[{index}]", self.path) }).collect())
    }

    /// The items of an array that must have some.
    pub fn required_items(&self) -> ApiResult<Vec<Field<'a>>> {
        Some(self.required()?.items()?)
            .filter(|items| !items.is_empty())
            .ok_or_else(|| self.error("it is empty"))
    }

    pub fn tokens(&self) -> ApiResult<Vec<u32>> {
        let read =
            |value: &Value| value.as_array()?.iter().map(|id| u32::try_from(id.as_u64()?).ok()).collect();
        Ok(self.required()?.optional("an array of token ids", read)?.unwrap_or_default())
    }
}
