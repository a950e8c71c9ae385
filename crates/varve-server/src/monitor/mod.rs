//! Turns what the engine has observed into the report that both monitors draw.

mod advice;
mod bottleneck;
mod memory;
mod rates;
mod report;

use varve_engine::{
    CacheStatus, Engine, GpuReading, Interval, Loading, Observation, Plan, Sensors, StageReading, Stats,
    Status, Tier, Work,
};

pub use crate::recent_requests::FinishedRequest;
use crate::registry::{FIRST, ModelView};
use crate::state::ServerState;
use bottleneck::Evidence;
pub use report::*;

impl Report {
    /// Has the details of the `chosen` model, or else of one that has requests, or else of the loaded one that was used last.
    pub(crate) fn of(server: &ServerState, chosen: Option<usize>) -> Self {
        let (stats, recent) = server.metrics.finished_requests();
        let (cached_tokens, prefilled_tokens) = server.metrics.cached_and_prefilled();
        let cache = server.registry.cache_status();
        let views = server.registry.views();
        let rank = |&index: &usize| {
            let view = &views[index];
            (
                view.idle.is_some() && view.waiting == 0,
                view.engine.is_none(),
                view.loading.is_none(),
                view.idle,
            )
        };
        let index = chosen.or((0..views.len()).min_by_key(rank)).unwrap_or(FIRST);
        let view = &views[index];
        let status = view.engine.as_deref().map(Engine::status).unwrap_or_default();
        let mut report = Report {
            model: server.registry.check_started().ok().map(|()| view.name.clone()),
            models: models(server, &views),
            prefix_cache: PrefixCacheReport {
                prompt_tokens: cached_tokens + prefilled_tokens,
                cached_tokens,
                conversations: cache.conversations,
            },
            queue: queue(view, &status),
            stats,
            recent,
            ..Report::default()
        };
        let mut intervals = server.registry.past_work(index);
        match &view.engine {
            Some(engine) => {
                let others = views.iter().filter(|other| other.name != view.name);
                let others: Vec<&Plan> = others.filter_map(ModelView::plan).collect();
                let observation = engine.observe();
                report.observe(engine, &observation, &status, &others, &cache);
                // If the engine has been taken out since the view was made, its work is in the past work already.
                intervals.retain(|past| !observation.intervals.contains(past));
                intervals.extend(observation.intervals);
            }
            None => report.bottleneck.sentence = absence(view),
        }
        let now = Interval::current_second();
        report.decode = rates::throughput(&intervals, now, rates::DECODE);
        report.prompt = rates::throughput(&intervals, now, rates::PREFILL);
        report
    }

    /// `others` are the plans of the other loaded models, and `cache` is the prefix cache of all.
    fn observe(
        &mut self,
        engine: &Engine,
        Observation { intervals, stages, gpus }: &Observation,
        status: &Status,
        others: &[&Plan],
        cache: &CacheStatus,
    ) {
        let plan = engine.plan();
        let [decoded, prefilled] =
            [rates::DECODE, rates::PREFILL].map(|it| rates::latest_work(intervals, it));
        for (index, (stage, reading)) in plan.stages.iter().zip(stages).enumerate() {
            let busy = |work: &Work| {
                work.stages.get(index).map(|it| it.busy.div_duration_f64(work.step_time).min(1.0))
            };
            self.stages.push(StageReport {
                device: stage.gpu.as_ref().map_or("CPU".to_owned(), |gpu| format!("GPU {}", gpu.index)),
                first_layer: stage.spec.layers.start,
                busy: busy(&decoded),
                prompt_busy: busy(&prefilled),
                layers: heat_map(reading),
            });
        }
        self.memory = memory::map(plan, others, gpus, cache);
        self.gpus = gpus.iter().map(gpu).collect();
        let present = rates::present(intervals);
        self.traffic = rates::traffic(&present);
        self.bottleneck = bottleneck::find(&Evidence {
            plan,
            replanner: engine.replanner(),
            status,
            present: &present,
            gpus,
        });
    }
}

/// The state of each model.
pub(crate) fn models(server: &ServerState, views: &[ModelView]) -> Vec<ModelReport> {
    views.iter().map(|view| model_report(view, server.metrics.stats_of(&view.name))).collect()
}

fn model_report(view: &ModelView, stats: Stats) -> ModelReport {
    let status = view.engine.as_deref().map(Engine::status).unwrap_or_default();
    ModelReport {
        name: view.name.clone(),
        state: view.state,
        progress: view.loading.map(|Loading { task, done, total }| LoadProgress {
            task: task.into(),
            done,
            total,
        }),
        failure: view.failure.clone(),
        context: view.description.map(|it| it.context),
        vram_bytes: view.plan().map_or(0, |plan| plan.gpus().map(|stage| stage.vram_bytes).sum()),
        ram_bytes: view.plan().map_or(0, memory::ram_bytes),
        running: status.slots.iter().flatten().count(),
        waiting: status.queued + view.waiting,
        idle_s: view.idle.filter(|_| view.engine.is_some()).map(|idle| idle.as_secs()),
        stats,
    }
}

fn absence(view: &ModelView) -> String {
    match (view.loading, &view.failure) {
        (Some(Loading { task, total: 0, .. }), _) => format!("The model is loading: {task}."),
        (Some(Loading { task, done, total }), _) => {
            format!("The model is loading: {task}, {:.0}%.", 100.0 * done as f64 / total as f64)
        }
        (None, _) if view.waiting > 0 => "The model is about to be loaded, once there is room for it.".into(),
        (None, Some(cause)) => format!("The model could not be loaded: {cause}."),
        (None, None) => "The model is unloaded, so the next request waits for it to load.".into(),
    }
}

fn heat_map(StageReading { residency, heat }: &StageReading) -> Vec<LayerHeat> {
    let letter = |tier: &Tier| match tier {
        Tier::Vram => 'v',
        Tier::Ram => 'r',
        Tier::File => 'f',
    };
    let row = |(layer, heat): (usize, &Vec<f32>)| {
        let tiers = residency.as_ref().map(|residency| residency.tiers[layer].iter().map(letter).collect());
        LayerHeat { tiers: tiers.unwrap_or_else(|| "r".repeat(heat.len())), heat: heat_levels(heat) }
    };
    heat.iter().enumerate().map(row).collect()
}

fn heat_levels(heat: &[f32]) -> String {
    let mean = heat.iter().sum::<f32>() / heat.len() as f32;
    let level = |&uses: &f32| if uses > 0.0 { (5.5 + (uses / mean).log2()).clamp(1.0, 9.0) as u8 } else { 0 };
    heat.iter().map(|uses| char::from(b'0' + level(uses))).collect()
}

fn gpu(GpuReading { index, name, sensors, .. }: &GpuReading) -> GpuSensors {
    let Sensors { load, watts, watts_limit, celsius, spilled_bytes, .. } = *sensors;
    GpuSensors { index: *index, name: name.clone(), load, watts, watts_limit, celsius, spilled_bytes }
}

fn queue(view: &ModelView, status: &Status) -> QueueReport {
    let running = status.slots.iter().flatten().map(|slot| RunningRequest {
        prompt_tokens: slot.prompt_tokens,
        read_tokens: slot.read_tokens,
        generated_tokens: slot.generated_tokens,
    });
    QueueReport {
        slots: view.description.map_or(0, |it| it.slots),
        running: running.collect(),
        waiting: status.queued + view.waiting,
        pages_in_use: status.pages_in_use,
        pages: status.pages,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heat_is_relative_to_the_layers_mean() {
        assert_eq!(heat_levels(&[0.0, 0.0]), "00");
        assert_eq!(heat_levels(&[0.0, 0.01, 2.0, 4.0, 16.0, 1.99]), "014574");
        assert!(heat_levels(&[[500.0].as_slice(), &[0.0; 511]].concat()).starts_with("90"));
    }
}
