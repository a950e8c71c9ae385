//! Which cards the stages run on, and which layers each one gets.

use std::ops::Range;

use crate::{Card, Gpus, Hardware, Options, PlanError};

const MIB: u64 = 1 << 20;
/// Left free on a card unless the user says otherwise: a desktop's needs come and go.
const RESERVE_MIB: u64 = 512;

/// A stage's card, and the VRAM that it may allocate there.
#[derive(Clone, Copy, Debug)]
pub struct Seat<'a> {
    pub card: &'a Card,
    pub bytes: u64,
}

fn chosen_cards<'a>(hardware: &'a Hardware, gpus: &Gpus) -> Result<Vec<&'a Card>, PlanError> {
    let find = |&index: &usize| {
        hardware.cards.iter().find(|card| card.index == index).ok_or_else(|| {
            PlanError::refused("--gpu", format!("there is no card {index}; --gpu none runs on the CPU"))
        })
    };
    match gpus {
        Gpus::None => Ok(Vec::new()),
        Gpus::Auto => {
            Ok(hardware.cards.iter().rev().max_by_key(|card| card.free_bytes).into_iter().collect())
        }
        Gpus::All if hardware.cards.is_empty() => Err(PlanError::refused("--gpu", "no card was found")),
        Gpus::All => Ok(hardware.cards.iter().collect()),
        Gpus::List(indices) => indices.iter().map(find).collect(),
    }
}

/// One seat per stage; none on the CPU. Stages that share a card share its limit equally.
pub fn seats<'a>(
    hardware: &'a Hardware,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Vec<Seat<'a>>, PlanError> {
    let cards = chosen_cards(hardware, &options.gpus)?;
    let limits = &options.vram_limit_mib;
    if !cards.is_empty() && limits.len() > 1 && limits.len() != cards.len() {
        let reason =
            format!("{} values for {} stages; give one, or one per stage", limits.len(), cards.len());
        return Err(PlanError::refused("--vram-limit-mib", reason));
    }
    let reserve = options.vram_reserve_mib.unwrap_or(RESERVE_MIB).saturating_mul(MIB);
    let mut seats = Vec::new();
    for (stage, &card) in cards.iter().enumerate() {
        let mut bytes = card.free_bytes.saturating_sub(reserve);
        if let Some(&limit) = limits.get(stage).or(limits.first()) {
            let allowed = limit.saturating_mul(MIB).saturating_sub(card.context_bytes);
            if allowed > bytes {
                notes.push(format!("--vram-limit-mib {limit} is more than card {} has free", card.index));
            }
            bytes = bytes.min(allowed);
        }
        let sharers = cards.iter().filter(|other| other.index == card.index).count() as u64;
        seats.push(Seat { card, bytes: bytes / sharers });
    }
    Ok(seats)
}

/// The layers of each stage: as the user split them, or in proportion to `weights`.
pub fn layer_ranges(layers: usize, weights: &[u64], given: &[usize]) -> Result<Vec<Range<usize>>, PlanError> {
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
    Ok(borders.windows(2).map(|pair| pair[0]..pair[1]).collect())
}
