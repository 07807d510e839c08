//! reqsign's way to the network, files, programs and variables.

use std::{process::Stdio, sync::Arc};

use bytes::Bytes;
use forebay_plan::decode_text;
use object_store::client::HttpService;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv,
};

use super::crypto::Ring;
use crate::remote::{
    client::Clients,
    connector::{Connector, Peer},
    env::{Env, INSTANCE},
};

/// Every request for a key goes through this, so none can reach a metadata address unasked.
pub(in crate::remote) fn issuer_connector(env: &Env, clients: &Arc<Clients>) -> Connector {
    Connector::new(clients, Peer::Issuer { may_be_metadata: env.is_set(INSTANCE) })
}

pub(super) fn context(env: &Env, clients: &Arc<Clients>) -> Context {
    Context::new()
        .with_env(StaticEnv { home_dir: env.get("HOME").map(Into::into), envs: env.all() })
        .with_http_send(issuer_connector(env, clients))
        .with_file_read(Machine)
        .with_command_execute(Machine)
        .with_crypto(Ring)
}

impl HttpSend for Connector {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let failed = |_| Error::unexpected("the request failed");
        let (head, body) = self.call(request.map(Into::into)).await.map_err(failed)?.into_parts();
        Ok(http::Response::from_parts(head, body.bytes().await.map_err(failed)?))
    }
}

#[derive(Debug)]
struct Machine;

impl FileRead for Machine {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        // These files are small, and seldom read.
        let bytes = std::fs::read(path).map_err(|error| {
            Error::config_invalid(format!("cannot read {path} ({})", error.kind()))
        })?;
        Ok(decode_text(&bytes).text.as_bytes().to_vec())
    }
}

impl CommandExecute for Machine {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let output = command.args(args).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| {
            Error::config_invalid(format!("cannot run {program} ({})", error.kind()))
        })?;
        // What it wrote about a failure is dropped, since errors travel to every trainer.
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: Vec::new() })
    }
}
