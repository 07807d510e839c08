//! Both ends of the `Fetch` call, on top of [`framing`](crate::framing).

use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};

use bytes::Bytes;
use forebay_columns::Table;
use forebay_plan::{Error, ErrorOrigin, Result};
use futures::{Stream, StreamExt, stream::BoxStream};
use http::{HeaderMap, HeaderValue, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use tonic::{Code, Status, body::Body, server::NamedService};
use tower::{Service, ServiceExt};

use crate::{
    batch::{HeaderReader, Incoming, malformed},
    failures::broken,
    framing::{Deframer, Piece, frame},
    from_status,
    socket::Watermark,
    to_status,
    transport::Channel,
    v1::{self, fetch_response},
};

const PATH: &str = "/forebay.v1.WorkerService/Fetch";
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
const MAX_REQUEST: usize = 1 << 20;
const MAX_RESPONSE: usize = 64 << 20;

/// The pieces of one direction of a call.
struct Pieces {
    body: Body,
    deframer: Deframer,
}

impl Pieces {
    async fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            if let Some(piece) = self.deframer.pop()? {
                return Ok(Some(piece));
            }
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            match frame.map_err(from_status)?.into_data() {
                Ok(data) => self.deframer.push(data),
                Err(frame) => {
                    if let Some(trailers) = frame.trailers_ref() {
                        check_status(trailers)?;
                    }
                }
            }
        }
    }
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != Code::Ok => Err(from_status(status)),
        _ => Ok(()),
    }
}

/// What a reader sends, as a worker receives it.
pub struct Requests {
    pieces: Pieces,
    /// What the server's layers have found out about the call.
    pub extensions: http::Extensions,
}

impl Requests {
    /// The next request, or `None` once the reader has closed its side. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<v1::FetchRequest>> {
        while let Some(Piece::Message(bytes)) = self.pieces.next().await? {
            let request = v1::FetchRequest::decode(bytes).map_err(|_| malformed())?;
            // A kind from a later release decodes as none, and is ignored.
            if request.kind.is_some() {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }
}

/// Serves `WorkerService` with a function from each call's requests to its framed responses.
#[derive(Clone)]
pub struct FetchServer<F>(pub F);

impl<F> NamedService for FetchServer<F> {
    const NAME: &'static str = "forebay.v1.WorkerService";
}

impl<F> Service<http::Request<Body>> for FetchServer<F>
where
    F: Fn(Requests) -> BoxStream<'static, Result<Bytes>>,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        if request.uri().path() != PATH {
            return ready(Ok(Status::unimplemented("no such method").into_http()));
        }
        let (head, requests) = request.into_parts();
        let pieces = Pieces { body: requests, deframer: Deframer::new(MAX_REQUEST, false) };
        let requests = Requests { pieces, extensions: head.extensions };
        // The responses, and then the trailers with the status, after which the stream ends.
        let frames = futures::stream::unfold(Some(self.0(requests)), async |frames| {
            let mut frames = frames?;
            let status = match frames.next().await {
                Some(Ok(bytes)) => return Some((Frame::data(bytes), Some(frames))),
                Some(Err(error)) => to_status(error),
                None => Status::ok(""),
            };
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).ok()?;
            Some((Frame::trailers(trailers), None))
        });
        let mut response = http::Response::new(body(frames));
        response.headers_mut().insert(header::CONTENT_TYPE, GRPC);
        ready(Ok(response))
    }
}

fn body(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}

/// What a worker sends, as a reader receives it.
#[derive(Debug)]
pub enum Response {
    /// A message that is no part of a batch.
    Message(fetch_response::Kind),
    /// More of a batch has arrived.
    Progress,
    /// A whole batch. The table stands for the header's columns.
    Batch(v1::BatchHeader, Table),
}

/// The reader's end of a call.
pub struct Responses {
    pieces: Pieces,
    headers: HeaderReader,
    /// The batch that is arriving.
    batch: Option<Incoming>,
    watermark: Arc<OnceLock<Watermark>>,
}

impl Responses {
    /// Starts a call that sends `requests`.
    pub async fn open(
        channel: Channel,
        requests: impl Stream<Item = v1::FetchRequest> + Send + 'static,
    ) -> Result<Self> {
        let frames = requests.map(|request| Frame::data(frame(&request)));
        let request = http::Request::post(PATH)
            .header(header::CONTENT_TYPE, GRPC)
            .header(header::TE, "trailers")
            .body(body(frames))
            .expect("the path and headers are constants");
        let watermark = Arc::clone(&channel.watermark);
        let response =
            channel.oneshot(request).await.map_err(|error| broken(&error).caused_by(error))?;
        check_status(response.headers())?;
        Ok(Self::new(response.into_body(), watermark))
    }

    fn new(body: Body, watermark: Arc<OnceLock<Watermark>>) -> Self {
        let pieces = Pieces { body, deframer: Deframer::new(MAX_RESPONSE, true) };
        Self { pieces, headers: HeaderReader::default(), batch: None, watermark }
    }

    /// The next response. The end of the call is an error, since only readers end calls.
    pub async fn next(&mut self) -> Result<Response> {
        let stopped =
            || Error::unavailable("the worker has stopped").with_origin(ErrorOrigin::Network);
        let mut piece = self.pieces.next().await?.ok_or_else(stopped)?;
        let response = loop {
            if let Some(response) = self.handle_piece(piece)? {
                break response;
            }
            match self.pieces.deframer.pop()? {
                Some(next) => piece = next,
                None => break Response::Progress,
            }
        };
        if let Some(watermark) = self.watermark.get() {
            watermark.expect(self.batch.as_ref().map_or(0, Incoming::missing));
        }
        Ok(response)
    }

    /// Returns the response that the piece completes, if any.
    fn handle_piece(&mut self, piece: Piece) -> Result<Option<Response>> {
        let part = match piece {
            Piece::Payload(bytes) => BatchPart { header: None, chunk: Some(bytes) },
            Piece::Message(bytes) => {
                let part = BatchPart::decode(bytes.clone()).map_err(|_| malformed())?;
                if part.header.is_none() && part.chunk.is_none() {
                    let response = v1::FetchResponse::decode(bytes).map_err(|_| malformed())?;
                    // A kind from a later release decodes as none, and is ignored.
                    return Ok(response.kind.map(Response::Message));
                }
                part
            }
        };
        match (part.header, part.chunk, &mut self.batch) {
            (Some(header), None, None) => self.batch = Some(self.headers.begin(&header)?),
            (None, Some(chunk), Some(batch)) => batch.write(&chunk)?,
            _ => return Err(malformed()),
        }
        let Some(batch) = self.batch.take_if(|batch| batch.missing() == 0) else { return Ok(None) };
        batch.finish().map(|(header, table)| Some(Response::Batch(header, table)))
    }
}

/// The two kinds of `FetchResponse` that carry batches, with the header left encoded.
#[derive(Message)]
struct BatchPart {
    #[prost(bytes = "bytes", optional, tag = "2")]
    header: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "3")]
    chunk: Option<Bytes>,
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use forebay_columns::{Column, Dense, Ragged, Strings, Views};
    use forebay_plan::{DType, Draws};

    use super::*;
    use crate::{
        batch::Outgoing,
        framing::{batch_frames, put_small_batch},
    };

    fn table(draws: &mut Draws) -> Table {
        let mut table = Table::new(3);
        let len = [0, 1, 70_000, 500_000][draws.below(4) as usize];
        let mut pixels = Dense::stale(DType::U8, vec![3, len]);
        for (index, byte) in pixels.data.iter_mut().enumerate() {
            *byte = (index % 251) as u8;
        }
        let values = [&pixels.data[..len], b"", b"abc"];
        let strings = Strings { dtype: DType::Bytes, views: Views::copy_of(values.into_iter()) };
        table.set("pixels", pixels);
        table.set(
            "lists",
            Ragged { offsets: vec![0, 0, 1, 3], items: Box::new(strings.clone().into()) },
        );
        table.set("strings", Column { nulls: Some(vec![false, true, false]), ..strings.into() });
        table
    }

    /// The tables in `wire`, which arrives cut at random.
    async fn receive(wire: Vec<u8>, count: usize, draws: &mut Draws) -> Result<Vec<Table>> {
        let (mut wire, mut frames) = (Bytes::from(wire), Vec::new());
        while !wire.is_empty() {
            let most = 1 << draws.below(20);
            frames.push(Frame::data(wire.split_to(wire.len().min(1 + draws.below(most) as usize))));
        }
        let mut responses = Responses::new(body(futures::stream::iter(frames)), Arc::default());
        let mut tables = Vec::new();
        while tables.len() < count {
            if let Response::Batch(_, table) = responses.next().await? {
                tables.push(table);
            }
        }
        Ok(tables)
    }

    #[tokio::test]
    async fn batches_survive_being_cut_anywhere() {
        for seed in 0..20 {
            let mut draws = Draws::new(seed);
            let tables = [table(&mut draws), Table::new(3), table(&mut draws), table(&mut draws)];
            let mut wire = BytesMut::new();
            for batch in tables.iter().cloned().map(Outgoing::new) {
                if batch.buffer_bytes() < 1000 {
                    put_small_batch(&mut wire, &batch);
                } else {
                    wire.extend(batch_frames(batch));
                }
            }
            assert_eq!(receive(wire.into(), 4, &mut draws).await.unwrap(), tables, "seed {seed}");
        }
    }

    #[tokio::test]
    async fn a_header_that_misstates_a_shape_is_refused() {
        let mut draws = Draws::new(0);
        let mut batch = Outgoing::new(table(&mut draws));
        let mut header = v1::BatchHeader::decode(batch.columns).unwrap();
        header.columns[0].shape[1] += 1;
        batch.columns = header.encode_to_vec().into();
        let wire = batch_frames(batch).collect::<Vec<_>>().concat();
        assert_eq!(receive(wire, 1, &mut draws).await, Err(malformed()));
    }
}
