//! Spans, and the W3C trace context that links them across processes.
//!
//! Calls last as long as a job, so a call's headers carry only the caller's own context. A split's
//! context travels in the messages about that split.

use std::{
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context,
    trace::{
        Link, Span as _, SpanBuilder, SpanContext, SpanId, Status, TraceContextExt, TraceFlags,
        TraceId, TraceState, TracerProvider,
    },
};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tower::util::MapRequestLayer;

pub use opentelemetry::KeyValue as Attribute;

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub(crate) fn enable(provider: &SdkTracerProvider) {
    let _ = TRACER.set(provider.tracer("forebay"));
}

/// Whether this process exports spans.
pub fn is_enabled() -> bool {
    TRACER.get().is_some()
}

/// A span that others can name as their parent.
#[derive(Clone, Debug)]
pub struct Parent(SpanContext);

impl Parent {
    /// Reads a `traceparent` value.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut part = |len| parts.next().filter(|part| part.len() == len);
        let (_version, trace, span, flags) = (part(2)?, part(32)?, part(16)?, part(2)?);
        let flags = TraceFlags::new(u8::from_str_radix(flags, 16).ok()?) & TraceFlags::SAMPLED;
        let (trace, span) = (TraceId::from_hex(trace).ok()?, SpanId::from_hex(span).ok()?);
        let context = SpanContext::new(trace, span, flags, true, TraceState::NONE);
        context.is_valid().then_some(Self(context))
    }
}

/// Writes a `traceparent` value.
impl std::fmt::Display for Parent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "00-{}-{}-{:02x}", self.0.trace_id(), self.0.span_id(), self.0.trace_flags())
    }
}

/// A layer that puts the caller's [`Parent`], if it sent one, among a request's extensions.
pub fn layer<B>() -> MapRequestLayer<fn(http::Request<B>) -> http::Request<B>> {
    MapRequestLayer::new(|mut request: http::Request<B>| {
        let header = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
        if let Some(parent) = header.and_then(Parent::parse) {
            request.extensions_mut().insert(parent);
        }
        request
    })
}

/// Something that has just ended. Spans are made after the fact, so work that is not traced
/// carries nothing around.
#[derive(Default)]
pub struct Span<'a> {
    /// What it was.
    pub name: &'a str,
    /// How long it took.
    pub duration: Duration,
    /// What it was part of. With none it starts a trace, if the sampler agrees.
    pub parent: Option<&'a Parent>,
    /// A span of another trace that led to it.
    pub link: Option<&'a Parent>,
    /// Its details.
    pub attributes: Vec<Attribute>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Span<'_> {
    /// Queues it for export and returns its name as a parent, if it is sampled.
    pub fn record(self) -> Option<Parent> {
        let (tracer, end) = (TRACER.get()?, SystemTime::now());
        let remote = |parent: &Parent| Context::new().with_remote_span_context(parent.0.clone());
        let links = self.link.map(|link| Link::with_context(link.0.clone()));
        let mut span = SpanBuilder::from_name(self.name.to_owned())
            .with_start_time(end.checked_sub(self.duration).unwrap_or(end))
            .with_attributes(self.attributes)
            .with_links(links.into_iter().collect())
            .start_with_context(tracer, &self.parent.map(remote).unwrap_or_default());
        if let Some(error) = self.error {
            span.set_status(Status::error(error));
        }
        span.end_with_timestamp(end);
        span.span_context().is_sampled().then(|| Parent(span.span_context().clone()))
    }
}

/// The attributes that name positions of an epoch.
pub fn positions(epoch: u64, start: u64, end: u64) -> Vec<Attribute> {
    let numbers = [("forebay.epoch", epoch), ("forebay.start", start), ("forebay.end", end)];
    numbers.map(|(key, number)| Attribute::new(key, number as i64)).into()
}
