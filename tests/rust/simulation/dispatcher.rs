//! The dispatcher's core, on the simulated network.

use std::sync::Arc;

use forebay_cores::dispatcher::{ConnectionId, DispatcherCore, PlannedJob, PreparedRequest};
use forebay_proto::v1::{read_request, read_response};

use super::network::{Host, Message, Network};

#[derive(Default)]
pub struct Dispatcher {
    pub core: DispatcherCore,
}

impl Dispatcher {
    pub fn step(&mut self, network: &mut Network, job: &Arc<PlannedJob>, tick: bool) {
        let (core, now) = (&mut self.core, network.now);
        while let Some((end, message)) = network.receive(Host::Dispatcher) {
            let call = ConnectionId(end);
            let reply = match message {
                Message::Read(read_request::Kind::Open(open)) => core
                    .handle_open(now, call, &open, job)
                    .map(|()| Message::ReadReply(read_response::Kind::Opened(job.opened().clone())))
                    .map_err(|refusal| refusal.into_error(job)),
                Message::Read(request) => PreparedRequest::new(job, request)
                    .and_then(|request| core.handle_request(now, call, &job.id, &request))
                    .map(Message::ReadReply),
                Message::Register(worker) => {
                    core.handle_register(now, call, worker).map(|()| Message::Ack)
                }
                Message::Heartbeat(id, beat) => {
                    core.handle_heartbeat(now, call, id, &beat).map(|()| Message::Ack)
                }
                Message::FindOwner(request) => core.handle_find_owner(&request).map(Message::Owner),
                Message::Closed(error) => Err(error),
                other => panic!("the dispatcher got {other:?}"),
            };
            match reply {
                Ok(reply) => network.send(end, reply),
                Err(error) => {
                    core.handle_reader_gone(call, &job.id);
                    core.handle_worker_gone(call);
                    network.close(end, error);
                }
            }
        }
        if tick {
            core.handle_tick(now);
        }
    }
}
