//! The status page. Its files hold no data and are open to all. Its figures need the token.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Extension, Router,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use forebay_cores::dispatcher::HistorySample;
use serde_json::{Value, json};

use crate::{Dispatcher, report};

/// Nothing is loaded from elsewhere or sent there, and text that became markup could not run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
                      connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'";
const TEXT: &str = "text/plain; charset=utf-8";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("../page/page.js")),
];

pub(crate) fn routes(dispatcher: Arc<Dispatcher>) -> Router {
    let answer = move |Extension(peer): Extension<SocketAddr>, headers: HeaderMap| {
        let caller = dispatcher.access.page_caller(peer.ip(), &headers);
        let dispatcher = Arc::clone(&dispatcher);
        async move {
            let team = match caller {
                Ok(caller) => caller.team,
                Err((code, reason)) => {
                    // The page asks once with no token, to learn whether it needs one.
                    if headers.contains_key(header::AUTHORIZATION) {
                        forebay_telemetry::metrics::note_refusal(Some(peer), reason);
                    }
                    return ([(header::WWW_AUTHENTICATE, "Bearer")], respond(code, TEXT, reason))
                        .into_response();
                }
            };
            // A large fleet's figures take milliseconds, which must not hold up heartbeats.
            match tokio::task::spawn_blocking(move || {
                figures(&dispatcher, team.as_deref()).to_string()
            })
            .await
            {
                Ok(text) => respond(StatusCode::OK, "application/json", text),
                Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
            }
        }
    };
    let mut routes = Router::new().route("/page.json", get(answer));
    for (path, content_type, text) in FILES {
        let serve_file = move || std::future::ready(respond(StatusCode::OK, content_type, text));
        routes = routes.route(path, get(serve_file));
    }
    routes
}

fn respond(code: StatusCode, kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (code, headers, body).into_response()
}

/// The status with its history. Of each job's readers it has only the one that waits most.
fn figures(dispatcher: &Dispatcher, team: Option<&str>) -> Value {
    let core = dispatcher.core.lock();
    let mut status = core.status_for(team);
    // The history is that of all teams.
    let samples = if team.is_none() { core.history() } else { Vec::new() };
    drop(core);
    for job in &mut status.jobs {
        job.readers.sort_by(|a, b| b.wait_share.total_cmp(&a.wait_share));
        job.readers.truncate(1);
    }
    let sample = |HistorySample { age_seconds, rates, usage }| {
        json!({
            "age": age_seconds,
            "rate": rates.rate,
            "demand": rates.demand,
            "wait": rates.wait_share,
            "busy": usage.busy_share(),
            "storage": usage.storage_share(),
        })
    };
    let mut figures = report::to_json(&status);
    figures["history"] = samples.into_iter().map(sample).collect();
    figures["version"] = env!("CARGO_PKG_VERSION").into();
    figures
}
