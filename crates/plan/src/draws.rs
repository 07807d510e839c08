//! Keyed random draws.
//!
//! The generator and the samplers are our own, so that no upgrade of a dependency can reorder a
//! resumed run. Golden tests pin them: their output must never change.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The key for `part` under `key`.
pub(crate) fn derive(key: u64, part: u64) -> u64 {
    mix(mix(key.wrapping_add(GOLDEN_GAMMA)) ^ part)
}

/// The key for a name or a value under `key`.
pub(crate) fn derive_from_bytes(key: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(key, |key, &byte| derive(key, byte.into()))
}

/// A record within an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordId {
    /// Which of the job's inputs it comes from.
    pub input: u32,
    /// Its number in that input's source order.
    pub number: u64,
    /// Its number among the stored records, which draws follow. Behind a view, this is known only
    /// once the record has been read.
    pub stored: u64,
    /// Which repeat of the data it belongs to.
    pub repeat: u64,
}

impl RecordId {
    /// The record with this number in the first pass over the first input.
    pub const fn new(number: u64) -> Self {
        Self { input: 0, number, stored: number, repeat: 0 }
    }

    /// Whether it is `other`, though only one of the two may know its stored number.
    pub fn is(self, other: Self) -> bool {
        Self { stored: other.stored, ..self } == other
    }
}

/// Names a stage by kind and occurrence, so that adding another kind of stage changes no draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StageKey(u64);

impl StageKey {
    /// The key of the `occurrence`-th stage of this kind, from 0.
    pub fn new(kind: &str, occurrence: usize) -> Self {
        Self(derive(derive_from_bytes(0, kind.as_bytes()), occurrence as u64))
    }

    /// The stage's draws for one record.
    pub fn draws(self, seed: u64, epoch: u64, record: RecordId) -> Draws {
        let key = [seed, epoch, record.repeat, record.stored].into_iter().fold(self.0, derive);
        // The first input's draws are those that a pipeline with one input has always had.
        Draws::new(if record.input == 0 { key } else { derive(key, record.input.into()) })
    }
}

/// A stream of random numbers (SplitMix64) that depends on its key alone.
#[derive(Clone, Debug)]
pub struct Draws(u64);

impl Draws {
    /// The stream for `key`.
    pub fn new(key: u64) -> Self {
        Self(key)
    }

    /// 64 uniform bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        mix(self.0)
    }

    /// Uniform in `0..bound`, with a bias under `bound / 2^64`.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// Uniform in `low..high`.
    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.bits() >> 11) as f64 / (1u64 << 53) as f64)
    }

    /// A value in `low..high` whose logarithm is uniform.
    pub fn log_uniform(&mut self, low: f64, high: f64) -> f64 {
        // The system's exp and log may differ between CPUs in the last bit; libm's do not.
        libm::exp(self.uniform(libm::log(low), libm::log(high)))
    }

    /// Two values of the standard normal distribution, by Marsaglia's polar method.
    pub fn normal_pair(&mut self) -> [f64; 2] {
        loop {
            let (x, y) = (self.uniform(-1.0, 1.0), self.uniform(-1.0, 1.0));
            let square = x * x + y * y;
            if square > 0.0 && square < 1.0 {
                let factor = (-2.0 * libm::log(square) / square).sqrt();
                return [x * factor, y * factor];
            }
        }
    }

    /// A value of the Beta distribution whose two parameters are `alpha`.
    pub fn beta(&mut self, alpha: f64) -> f64 {
        let (first, second) = (self.log_of_gamma(alpha), self.log_of_gamma(alpha));
        1.0 / (1.0 + libm::exp(second - first))
    }

    /// The logarithm of a Gamma variate, as the variate itself underflows for a small `shape`.
    /// Marsaglia and Tsang's method draws for `shape + 1`, and a uniform value takes that down.
    fn log_of_gamma(&mut self, shape: f64) -> f64 {
        let mode = shape + 2.0 / 3.0;
        loop {
            let [normal, _] = self.normal_pair();
            let root = 1.0 + normal / (9.0 * mode).sqrt();
            let cube = root * root * root;
            let bound = normal * normal / 2.0 + mode * (1.0 - cube + libm::log(cube));
            if cube > 0.0 && self.log_of_uniform() < bound {
                return libm::log(mode * cube) + self.log_of_uniform() / shape;
            }
        }
    }

    fn log_of_uniform(&mut self) -> f64 {
        libm::log(1.0 - self.uniform(0.0, 1.0))
    }

    /// True with probability `p`.
    pub fn chance(&mut self, p: f64) -> bool {
        self.uniform(0.0, 1.0) < p
    }

    /// Puts `items` in a uniformly random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_splitmix64() {
        let mut draws = Draws::new(0);
        assert_eq!([draws.bits(), draws.bits()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn golden_draws() {
        let record = RecordId { repeat: 2, ..RecordId::new(12_345) };
        let mut draws = StageKey::new("random_flip", 1).draws(7, 3, record);
        let mut items = [0, 1, 2, 3, 4, 5];
        draws.shuffle(&mut items);
        let values = (draws.below(1000), draws.uniform(1.0, 2.0), draws.log_uniform(0.75, 1.5));
        assert_eq!(
            format!("{items:?} {values:?}"),
            "[2, 0, 1, 4, 5, 3] (845, 1.149348589563726, 1.1324655829701542)"
        );
    }

    #[test]
    fn beta_has_its_moments() {
        let mut draws = Draws::new(1);
        for alpha in [0.001, 0.2, 1.0, 8.0] {
            let values: Vec<_> = (0..20_000).map(|_| draws.beta(alpha) - 0.5).collect();
            let moment = |power| values.iter().map(|x| x.powi(power)).sum::<f64>() / 20_000.0;
            assert!(moment(1).abs() < 0.01, "{alpha}");
            assert!((moment(2) * 4.0 * (2.0 * alpha + 1.0) - 1.0).abs() < 0.03, "{alpha}");
        }
    }

    #[test]
    fn every_part_of_the_key_counts() {
        let first = |kind, occurrence, seed, epoch, repeat, number, input| {
            let record = RecordId { input, repeat, ..RecordId::new(number) };
            StageKey::new(kind, occurrence).draws(seed, epoch, record).bits()
        };
        let all = std::collections::HashSet::from([
            first("a", 0, 0, 0, 0, 0, 0),
            first("b", 0, 0, 0, 0, 0, 0),
            first("a", 1, 0, 0, 0, 0, 0),
            first("a", 0, 1, 0, 0, 0, 0),
            first("a", 0, 0, 1, 0, 0, 0),
            first("a", 0, 0, 0, 1, 0, 0),
            first("a", 0, 0, 0, 0, 1, 0),
            first("a", 0, 0, 0, 0, 0, 1),
        ]);
        assert_eq!(all.len(), 8);
    }
}
