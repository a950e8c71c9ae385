//! Takes the bare input of a free-text tool out of the JSON object that the model wrote.

/// Decodes the first string value of an object as it streams.
#[derive(Default)]
pub struct FreeText {
    place: Place,
    /// An unfinished escape, or the first half of a surrogate pair and what has come of the second.
    escape: String,
}

#[derive(Default, PartialEq, Eq)]
enum Place {
    #[default]
    BeforeColon,
    BeforeValue,
    Inside,
    After,
}

impl FreeText {
    pub fn push(&mut self, json: &str) -> String {
        let mut text = String::new();
        for character in json.chars() {
            match (&self.place, character) {
                (Place::BeforeColon, ':') => self.place = Place::BeforeValue,
                (Place::BeforeValue, '"') => self.place = Place::Inside,
                (Place::Inside, _) => self.decode(character, &mut text),
                _ => {}
            }
        }
        text
    }

    fn decode(&mut self, character: char, text: &mut String) {
        // Only a lone first half of a pair is six letters long.
        if self.escape.len() == 6 && character != '\\' {
            self.escape.clear();
            text.push(char::REPLACEMENT_CHARACTER);
        }
        match character {
            '"' if self.escape.is_empty() => self.place = Place::After,
            _ if self.escape.is_empty() && character != '\\' => text.push(character),
            _ => {
                self.escape.push(character);
                let is_unicode = self.escape.starts_with("\\u");
                let unit = self.escape.get(2..6).and_then(|digits| u16::from_str_radix(digits, 16).ok());
                let is_pair = is_unicode && matches!(unit, Some(0xD800..0xDC00));
                let length = if is_pair {
                    12
                } else if is_unicode {
                    6
                } else {
                    2
                };
                if self.escape.len() >= length {
                    let decoded = serde_json::from_str::<String>(&format!("\"{}\"", self.escape));
                    text.push_str(decoded.as_ref().unwrap_or(&self.escape));
                    self.escape.clear();
                }
            }
        }
    }
}
