//! Socket options that spare the CPU. None changes a byte, and one that fails costs only time.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// Room for a whole chunk in one frame. With the default of 16 KiB, framing doubles the CPU cost.
pub(crate) const MAX_FRAME: u32 = 1 << 20;
/// The watermark moves in these steps, up to four of them.
const STEP: usize = 256 << 10;
/// HTTP/2 may have read most of a frame, and TLS most of a record, that the caller has yet to see.
const UNSEEN: usize = MAX_FRAME as usize + (64 << 10);

/// A reader gives way after this many bytes, which fit any CPU's second-level cache.
const BURST: usize = 128 << 10;

/// How many bytes have to arrive before a socket wakes its reader.
///
/// Waking it for every packet of a large batch costs more than one of the batch's copies.
pub(crate) struct Watermark {
    socket: OwnedFd,
    bytes: AtomicUsize,
}

impl Watermark {
    pub fn new(stream: &TcpStream) -> io::Result<Self> {
        Ok(Self { socket: stream.as_fd().try_clone_to_owned()?, bytes: AtomicUsize::new(1) })
    }

    /// Sets the watermark, given that the peer is sure to send `owed` more bytes than the caller has
    /// seen. Call it after each read.
    pub fn expect(&self, owed: usize) {
        let bytes = (owed.saturating_sub(UNSEEN) / STEP * STEP).clamp(1, 4 * STEP);
        // Only Linux wakes a reader when the mark is lowered to what has already arrived.
        if cfg!(target_os = "linux") && self.bytes.swap(bytes, Relaxed) != bytes {
            set_receive_watermark(&self.socket, bytes as libc::c_int);
        }
    }
}

/// A socket whose reader gives way to other tasks after each [`BURST`] of bytes.
///
/// HTTP/2 would otherwise read megabytes ahead of the task that copies them into a batch, and they
/// would leave the CPU's cache in between.
pub(crate) struct YieldingStream {
    stream: TcpStream,
    read_since_yield: usize,
}

impl YieldingStream {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, read_since_yield: 0 }
    }
}

impl AsyncRead for YieldingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.read_since_yield >= BURST {
            self.read_since_yield = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let poll = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.read_since_yield += buffer.filled().len() - before;
        poll
    }
}

impl AsyncWrite for YieldingStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Sends without delay, and on loopback uses Reno: there is no congestion to probe for, and BBR's
/// pacing would set a timer for every packet.
pub(crate) fn tune_accepted(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    if stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback()) {
        let _ = socket2::SockRef::from(stream).set_tcp_congestion(b"reno");
    }
}

/// Sets `SO_RCVLOWAT`, for which neither socket2 nor rustix has a wrapper.
#[allow(unsafe_code)]
fn set_receive_watermark(socket: &OwnedFd, bytes: libc::c_int) {
    let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel reads at most `len` bytes at `value`.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len)
    };
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use tokio::{io::AsyncWriteExt, net::TcpListener, time::timeout};

    use super::*;

    #[tokio::test]
    async fn a_reader_sleeps_only_while_more_is_sure_to_come() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let reader = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut writer, _) = listener.accept().await.unwrap();
        let watermark = Watermark::new(&reader).unwrap();
        watermark.expect(10 << 20);
        writer.write_all(b"early").await.unwrap();
        assert!(timeout(Duration::from_millis(50), reader.readable()).await.is_err());
        watermark.expect(UNSEEN + STEP - 1);
        timeout(Duration::from_secs(30), reader.readable()).await.unwrap().unwrap();
    }
}
