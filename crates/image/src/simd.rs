//! Chooses SIMD at run time.

/// Proof that this CPU has AVX2.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        #[cfg(test)]
        if PORTABLE.get() {
            return None;
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Some(Self(()));
        }
        None
    }
}

/// Runs `work`, compiled for AVX2 where the CPU has it. Mark the closure and what it calls
/// `#[inline(always)]`.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    match Avx2::detect() {
        #[cfg(target_arch = "x86_64")]
        Some(_) => {
            #[target_feature(enable = "avx2")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: the CPU has AVX2.
            unsafe { with_avx2(work) }
        }
        _ => work(),
    }
}

#[cfg(test)]
thread_local!(static PORTABLE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Runs `work` as a CPU without AVX2 would.
#[cfg(test)]
pub(crate) fn portably<T>(work: impl FnOnce() -> T) -> T {
    PORTABLE.set(true);
    let result = work();
    PORTABLE.set(false);
    result
}
