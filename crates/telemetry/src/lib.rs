//! Metrics, traces, logs and health checks for the servers.
//!
//! The hot paths only count. Metrics are read from snapshots when somebody asks for them, and
//! exports run on threads of their own, so a dead collector holds up nothing.

pub mod http;
pub mod logs;
pub mod metrics;
mod otlp;
pub mod traces;

use std::time::Duration;

use forebay_plan::{Error, Result};
use opentelemetry::{KeyValue, global};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    trace::{Sampler, SdkTracerProvider},
};
use percent_encoding::percent_decode_str;

/// The share of splits that are traced, unless `OTEL_TRACES_SAMPLER` is set.
const DEFAULT_SAMPLING: f64 = 0.01;
/// How long a process that is stopping waits for its last export.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// A process's exporters.
pub struct Telemetry {
    registry: prometheus::Registry,
    meters: SdkMeterProvider,
    tracers: Option<SdkTracerProvider>,
}

impl Telemetry {
    /// Sets up metrics, and whatever export the `OTEL_*` variables ask for. Call it once, on a
    /// runtime, before any metric is declared. `service` is the default service name.
    pub fn start(service: &'static str) -> Result<Self> {
        let (resource, registry) = (resource(service), prometheus::Registry::new());
        let scraped = opentelemetry_prometheus::exporter()
            .with_registry(registry.clone())
            .scope_info_enabled(false)
            .without_target_info()
            .build()
            .map_err(|error| Error::internal(error.to_string()).caused_by(error))?;
        let mut meters =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped);
        if let Some(exporter) = otlp::metrics()? {
            meters = meters.with_periodic_exporter(exporter);
        }
        let meters = meters.build();
        global::set_meter_provider(meters.clone());
        let tracers = otlp::spans()?.map(|exporter| {
            let mut tracers =
                SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter);
            if variable("OTEL_TRACES_SAMPLER").is_none() {
                let roots = Sampler::TraceIdRatioBased(DEFAULT_SAMPLING);
                tracers = tracers.with_sampler(Sampler::ParentBased(Box::new(roots)));
            }
            tracers.build()
        });
        if let Some(tracers) = &tracers {
            traces::enable(tracers);
        }
        metrics::observe_process();
        Ok(Self { registry, meters, tracers })
    }

    /// Sends what is still queued, if that is quick.
    pub async fn stop(self) {
        let Self { meters, tracers, .. } = self;
        let metrics = tokio::task::spawn_blocking(move || drop(meters.shutdown()));
        let spans = tokio::task::spawn_blocking(|| {
            if let Some(tracers) = tracers {
                let _ = tracers.shutdown();
            }
        });
        let _ = tokio::time::timeout(FLUSH_PATIENCE, async { tokio::join!(metrics, spans) }).await;
    }
}

fn resource(service: &'static str) -> Resource {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let defaults = [
        KeyValue::new("service.name", service),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        // Without it a collector would take all workers for one.
        KeyValue::new("service.instance.id", format!("{}-{}", host.trim(), std::process::id())),
    ];
    // The SDK reads this variable too, but leaves its values percent-encoded.
    let chosen = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pairs = chosen.split(',').filter_map(|pair| pair.split_once('='));
    let name = variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name));
    Resource::builder()
        .with_attributes(defaults)
        .with_attributes(pairs.map(|(key, value)| KeyValue::new(decode(key), decode(value))))
        .with_attributes(name)
        .build()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
