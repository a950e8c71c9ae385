//! Which cards the stages may run on, and where the search for their layers starts.

use crate::{Card, Gpus, Hardware, Options, PlanError};

const MIB: u64 = 1 << 20;
/// Left free on a card unless the user says otherwise: a desktop's needs come and go.
const RESERVE_MIB: u64 = 512;
/// Every subset of so many cards is tried. Further ones join in the order of their free memory.
const MOST_COMBINED: usize = 6;

/// A stage's card, and the VRAM that it may allocate there.
#[derive(Clone, Copy, Debug)]
pub struct Grant<'a> {
    pub card: &'a Card,
    pub bytes: u64,
    /// Stages on that card.
    pub sharers: u64,
}

/// Whether the planner may leave cards out.
pub fn is_free_to_choose(options: &Options) -> bool {
    options.gpus == Gpus::Auto && options.vram_limit_mib.len() <= 1
}

/// Cuts, and limits for each stage, go by the order in which the cards are named.
pub fn is_order_given(options: &Options) -> bool {
    options.vram_limit_mib.len() > 1 || !options.layer_split.is_empty()
}

/// The cards that the options name or offer; none for the CPU.
pub fn offered<'a>(hardware: &'a Hardware, options: &Options) -> Result<Vec<&'a Card>, PlanError> {
    let find = |&index: &usize| {
        hardware.cards.iter().find(|card| card.index == index).ok_or_else(|| {
            PlanError::refused("--gpu", format!("there is no card {index}; --gpu none runs on the CPU"))
        })
    };
    let cards: Vec<_> = match &options.gpus {
        Gpus::None => Vec::new(),
        Gpus::All if hardware.cards.is_empty() => {
            return Err(PlanError::refused("--gpu", "no card was found"));
        }
        Gpus::Auto | Gpus::All => hardware.cards.iter().collect(),
        Gpus::List(indices) => indices.iter().map(find).collect::<Result<_, _>>()?,
    };
    let limits = options.vram_limit_mib.len();
    if !cards.is_empty() && limits > 1 && limits != cards.len() {
        let reason = format!("{limits} values for {} stages; give one, or one per stage", cards.len());
        return Err(PlanError::refused("--vram-limit-mib", reason));
    }
    Ok(cards)
}

/// The sets of cards to choose from, the small ones first.
pub fn card_sets<'a>(offered: &[&'a Card], options: &Options, layers: usize) -> Vec<Vec<&'a Card>> {
    if !is_free_to_choose(options) {
        return vec![offered.to_vec()];
    }
    let mut cards = offered.to_vec();
    cards.sort_by_key(|card| std::cmp::Reverse(card.free_bytes));
    let combined = cards.len().min(MOST_COMBINED);
    let subset = |mask: usize| (0..combined).filter(|at| mask >> at & 1 == 1).map(|at| cards[at]).collect();
    let mut sets: Vec<Vec<_>> = (1..1 << combined).map(subset).collect();
    sets.extend((combined..cards.len()).map(|last| cards[..=last].to_vec()));
    sets.iter_mut().for_each(|set| set.sort_by_key(|card| card.index));
    sets.sort_by_key(Vec::len);
    let cuts = options.layer_split.len();
    sets.retain(|set| set.len() <= layers && (cuts == 0 || set.len() == cuts + 1));
    // The cuts are then refused with the reason.
    if sets.is_empty() { vec![offered.to_vec()] } else { sets }
}

/// The orders to try a set in. Only the last place is special: it has the head, and any draft head.
pub fn orders<'a>(set: &[&'a Card], options: &Options) -> Vec<Vec<&'a Card>> {
    if set.len() == 1 || is_order_given(options) {
        return vec![set.to_vec()];
    }
    let mut fastest_last = set.to_vec();
    fastest_last.sort_by(|a, b| a.rates.vram_bytes_per_s.total_cmp(&b.rates.vram_bytes_per_s));
    let fastest_first = fastest_last.iter().copied().rev().collect();
    vec![fastest_last, fastest_first]
}

/// One grant per stage. Stages that share a card share its limit equally.
pub fn grants<'a>(cards: &[&'a Card], options: &Options) -> Vec<Grant<'a>> {
    let grant = |(stage, &card): (usize, &&'a Card)| {
        let sharers = cards.iter().filter(|other| other.index == card.index).count() as u64;
        let bytes = limit(stage, options).map_or(u64::MAX, |limit| limit.saturating_sub(card.context_bytes));
        Grant { card, bytes: bytes.min(unreserved(card, options)) / sharers, sharers }
    };
    cards.iter().enumerate().map(grant).collect()
}

/// A stage's `--vram-limit-mib` in bytes.
pub fn limit(stage: usize, options: &Options) -> Option<u64> {
    let limits = &options.vram_limit_mib;
    limits.get(stage).or(limits.first()).map(|mib| mib.saturating_mul(MIB))
}

pub fn unreserved(card: &Card, options: &Options) -> u64 {
    card.free_bytes.saturating_sub(options.vram_reserve_mib.unwrap_or(RESERVE_MIB).saturating_mul(MIB))
}

/// Each stage's first layer and then the end: as the user split them, or in proportion to `weights`.
pub fn borders(layers: usize, weights: &[u64], given: &[usize]) -> Result<Vec<usize>, PlanError> {
    let stages = weights.len();
    if stages > layers {
        return Err(PlanError::refused("--gpu", format!("{stages} stages for a model of {layers} layers")));
    }
    let mut borders = vec![0];
    if given.is_empty() {
        let total = weights.iter().sum::<u64>().max(1) as f64;
        for stage in 1..stages {
            let fair = (weights[..stage].iter().sum::<u64>() as f64 / total * layers as f64).round() as usize;
            borders.push(fair.clamp(borders[stage - 1] + 1, layers - (stages - stage)));
        }
    } else if given.len() + 1 == stages {
        borders.extend(given);
    } else {
        let reason = format!("it makes {} stages, but --gpu names {stages}", given.len() + 1);
        return Err(PlanError::refused("--layer-split", reason));
    }
    borders.push(layers);
    if !borders.is_sorted_by(|a, b| a < b) {
        let reason = format!("expected rising layer numbers from 1 to {}, got {given:?}", layers - 1);
        return Err(PlanError::refused("--layer-split", reason));
    }
    Ok(borders)
}
