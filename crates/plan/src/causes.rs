//! Looking through an error's causes for one of a known type.

use std::{error::Error, io};

/// `error` and everything underneath it, from the outside in.
///
/// This includes the error inside an [`io::Error`], which [`Error::source`] passes over.
pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => Some(wrapper.get_ref()?),
        None => error.source(),
    })
}
