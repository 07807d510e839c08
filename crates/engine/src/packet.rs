//! A table as bytes, for Python and for cache entries.

pub(crate) use forebay_columns::packet::{Packet, unpack};
