//! Chooses SIMD at run time.

/// Proof that this CPU has AVX2.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        #[cfg(test)]
        if WIDEST.get() < 256 {
            return None;
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Some(Self(()));
        }
        None
    }
}

/// Proof that this CPU has AVX-512 as it is from Ice Lake and Zen 4 on.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    #[inline]
    pub fn detect() -> Option<Self> {
        #[cfg(test)]
        if WIDEST.get() < 512 {
            return None;
        }
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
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
thread_local!(static WIDEST: std::cell::Cell<usize> = const { std::cell::Cell::new(512) });

/// Runs `work` as a CPU would whose vectors have at most so many `bits`.
#[cfg(test)]
pub(crate) fn with_vectors<T>(bits: usize, work: impl FnOnce() -> T) -> T {
    let before = WIDEST.replace(bits);
    let result = work();
    WIDEST.set(before);
    result
}

/// Runs `work` as a CPU without AVX2 would.
#[cfg(test)]
pub(crate) fn portably<T>(work: impl FnOnce() -> T) -> T {
    with_vectors(128, work)
}
