//! Which models the command line and a settings file ask for, and which settings each of them gets.

use std::path::{Path, PathBuf};

use anyhow::Result;
use varve_hub::{Addition, Name};

use super::{MODEL, ModelTable, Setting, Settings, has};

/// The flags that describe one model's files or shape.
const FOR_ONE_MODEL: &str = "model-name chat-template mtp mmproj vision expert-profile dump-routing expert-cache \
    cpu-layers layer-split rope-scaling rope-scale";

/// Whether a flag outside any table, which always holds for the first model, holds for this later one too. A draft head
/// or a vision encoder does if the catalogue lists it for that model.
pub fn holds_for_later_model(flag: &str, value: &str, model: &Path) -> bool {
    let kind = match flag {
        "mtp" => Addition::DraftHead,
        "mmproj" => Addition::VisionEncoder,
        _ => return !has(FOR_ONE_MODEL, flag),
    };
    let listed = |text: &str| match text.trim().parse::<Name>().ok()?.addition(kind)? {
        Name::Listed(entry) => Some(&entry.name),
        Name::Repository { .. } => None,
    };
    listed(value).is_some_and(|name| model.to_str().and_then(listed) == Some(name))
}

/// A model that was asked for.
pub struct Offer {
    /// As it would be typed.
    pub model: PathBuf,
    /// The key of its table, if that is not the model itself.
    pub name: Option<String>,
    /// All but `model`.
    pub settings: Vec<Setting>,
}

impl Settings {
    /// The `typed` models. If there are none, those of the file's `model` and then those of its tables. The `more`
    /// models follow, and no model comes twice under the same name.
    pub fn offers(&self, typed: &[PathBuf], more: &[PathBuf]) -> Result<Vec<Offer>> {
        let as_typed = |model: &PathBuf| (model.to_string_lossy().into_owned(), model.clone());
        let mut wanted: Vec<(String, PathBuf)> = typed.iter().map(as_typed).collect();
        if typed.is_empty() {
            let listed = self.common.iter().filter(|setting| setting.flag == MODEL);
            for setting in listed.chain(self.tables.iter().map(|table| &table.key)) {
                wanted.push((setting.value.trim().to_owned(), setting.to_model()?));
            }
        }
        let named_count = wanted.len();
        wanted.extend(more.iter().map(as_typed));

        // Finding a key's model may scan other programs' folders, so it is done once.
        let tables: Vec<_> = self.tables.iter().map(|table| (table, table.key.to_model().ok())).collect();
        let mut offers: Vec<Offer> = Vec::new();
        for (index, (text, model)) in wanted.into_iter().enumerate() {
            let own = tables.iter().find(|(table, key_model)| {
                table.key.value.eq_ignore_ascii_case(&text)
                    || key_model.as_ref().is_some_and(|key_model| is_same_model(key_model, &model))
            });
            let offer = self.offer(own.map(|&(table, _)| table), model, offers.is_empty())?;
            // A pulled model that has a table under another name needs no second entry.
            let is_repeated = |other: &Offer| {
                is_same_model(&other.model, &offer.model)
                    && (other.name == offer.name || index >= named_count)
            };
            if !offers.iter().any(is_repeated) {
                offers.push(offer);
            }
        }
        Ok(offers)
    }

    fn offer(&self, table: Option<&ModelTable>, model: PathBuf, is_first: bool) -> Result<Offer> {
        let own = table.map_or(&[][..], |table| &table.settings);
        let (model, name) = match (table, own.iter().find(|setting| setting.flag == MODEL)) {
            (Some(table), Some(model)) => (model.to_model()?, Some(table.key.value.clone())),
            _ => (model, None),
        };
        let is_inherited = |setting: &&Setting| {
            (is_first || holds_for_later_model(&setting.flag, &setting.value, &model))
                && own.iter().all(|other| other.flag != setting.flag)
        };
        let settings = self.common.iter().filter(is_inherited).chain(own);
        let settings = settings.filter(|setting| setting.flag != MODEL).cloned().collect();
        Ok(Offer { model, name, settings })
    }
}

fn is_same_model(a: &Path, b: &Path) -> bool {
    let name = |path: &Path| Some(path.to_str()?.parse::<Name>().ok()?.to_string().to_lowercase());
    let file = |path: &Path| path.canonicalize().ok();
    a == b || name(a).is_some_and(|it| name(b) == Some(it)) || file(a).is_some_and(|it| file(b) == Some(it))
}
