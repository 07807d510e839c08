//! Deals positions to inputs as evenly as their weights allow.
//!
//! With two inputs, every run of positions is within one record of its shares. With more, no order
//! achieves that for all weights: 12:5:3 has none. Where a short cycle does, it is used. Otherwise
//! the inputs are the leaves of a Huffman tree, whose forks each deal to two sides.

use std::{cmp::Reverse, collections::BinaryHeap};

/// These bound the search for a cycle. They decide the order, and can never change.
const MAX_CYCLE: u64 = 256;
const MAX_CYCLE_INPUTS: usize = 16;
const MAX_SEARCH_STEPS: u32 = 4096;

#[derive(Debug)]
pub(crate) enum Dealer {
    Cycle {
        /// For each position: its input, and how many earlier ones are that input's.
        turns: Vec<(usize, u64)>,
        /// Each input's positions in one cycle.
        counts: Vec<u64>,
    },
    Tree {
        forks: Vec<Fork>,
        root: Node,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    Input(usize),
    Fork(usize),
}

/// Of every `period` positions, `heavy_count` go to the heavy side.
#[derive(Debug)]
pub(crate) struct Fork {
    heavy: Node,
    light: Node,
    heavy_count: u64,
    period: u64,
}

impl Fork {
    /// How many of the first `count` positions go to the heavy side, and by how much of a `period`
    /// that falls short of its share.
    #[inline]
    fn dealt_before(&self, count: u64) -> (u64, u64) {
        let period = u128::from(self.period);
        let sum = u128::from(count) * u128::from(self.heavy_count) + period / 2;
        let dealt = sum / period;
        (dealt as u64, (sum - dealt * period) as u64)
    }

    /// How many of the first `count` positions go to the heavy side, and whether the next does.
    #[inline]
    fn deal(&self, count: u64) -> (u64, bool) {
        let (dealt, rest) = self.dealt_before(count);
        (dealt, rest + self.heavy_count >= self.period)
    }

    /// Deals the positions from `count` on, one for each of `rows`, with no division for each. It
    /// gives both sides with their earlier positions and their rows.
    fn split(&self, count: u64, mut rows: Vec<u32>) -> [(Node, u64, Vec<u32>); 2] {
        let (dealt, mut rest) = self.dealt_before(count);
        let mut light = Vec::with_capacity(rows.len() / 2 + 1);
        rows.retain(|&row| {
            rest += self.heavy_count;
            let is_heavy = rest >= self.period;
            if is_heavy {
                rest -= self.period
            } else {
                light.push(row)
            }
            is_heavy
        });
        [(self.heavy, dealt, rows), (self.light, count - dealt, light)]
    }
}

impl Dealer {
    /// Some weight is above 0.
    pub fn new(weights: &[u64]) -> Self {
        let divisor = weights.iter().copied().fold(0, gcd);
        let counts: Vec<_> = weights.iter().map(|weight| weight / divisor).collect();
        match CycleSearch::run(&counts) {
            Some(turns) => Self::Cycle { turns, counts },
            None => Self::tree(&counts),
        }
    }

    fn tree(weights: &[u64]) -> Self {
        let mut heap = BinaryHeap::new();
        for (input, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0) {
            heap.push((Reverse(weight), Node::Input(input)));
        }
        let mut forks = Vec::new();
        loop {
            let (Reverse(light_weight), light) = heap.pop().expect("some weight is above 0");
            let Some((Reverse(heavy_count), heavy)) = heap.pop() else {
                return Self::Tree { forks, root: light };
            };
            let period = heavy_count + light_weight;
            heap.push((Reverse(period), Node::Fork(forks.len())));
            forks.push(Fork { heavy, light, heavy_count, period });
        }
    }

    /// The input that gets `position`, and how many earlier positions it has.
    #[inline]
    pub fn locate(&self, position: u64) -> (usize, u64) {
        match self {
            Self::Cycle { turns, counts } => {
                let len = turns.len() as u64;
                let (input, earlier) = turns[(position % len) as usize];
                (input, position / len * counts[input] + earlier)
            }
            Self::Tree { forks, root } => {
                let (mut node, mut count) = (*root, position);
                loop {
                    let fork = match node {
                        Node::Input(input) => return (input, count),
                        Node::Fork(fork) => &forks[fork],
                    };
                    (node, count) = match fork.deal(count) {
                        (heavy, true) => (fork.heavy, heavy),
                        (heavy, false) => (fork.light, count - heavy),
                    };
                }
            }
        }
    }

    /// Deals the positions from `first` on, one for each of `rows`. `visit` gets each input that has
    /// any, with how many earlier positions it has and with its rows.
    pub fn deal_run(
        &self,
        first: u64,
        rows: Vec<u32>,
        visit: &mut dyn FnMut(usize, u64, Vec<u32>),
    ) {
        match self {
            Self::Cycle { turns, counts } => {
                let room = |count: &u64| (rows.len() / turns.len() + 1) * *count as usize;
                let mut dealt: Vec<_> = counts.iter().map(room).map(Vec::with_capacity).collect();
                let start = (first % turns.len() as u64) as usize;
                for (&(input, _), &row) in turns.iter().cycle().skip(start).zip(&rows) {
                    dealt[input].push(row);
                }
                let mut earlier = vec![0; counts.len()];
                self.add_dealt(first, &mut earlier);
                for (input, rows) in dealt.into_iter().enumerate().filter(|own| !own.1.is_empty()) {
                    visit(input, earlier[input], rows);
                }
            }
            Self::Tree { forks, root } => {
                let mut pending = vec![(*root, first, rows)];
                while let Some((node, count, rows)) = pending.pop() {
                    match node {
                        _ if rows.is_empty() => {}
                        Node::Input(input) => visit(input, count, rows),
                        Node::Fork(fork) => pending.extend(forks[fork].split(count, rows)),
                    }
                }
            }
        }
    }

    /// Adds to `dealt` how many of the first `positions` each input gets.
    pub fn add_dealt(&self, positions: u64, dealt: &mut [u64]) {
        match self {
            Self::Cycle { turns, counts } => {
                let len = turns.len() as u64;
                for (dealt, count) in dealt.iter_mut().zip(counts) {
                    *dealt += positions / len * count;
                }
                for &(input, _) in &turns[..(positions % len) as usize] {
                    dealt[input] += 1;
                }
            }
            Self::Tree { forks, root } => {
                let mut pending = vec![(*root, positions)];
                while let Some((node, count)) = pending.pop() {
                    match node {
                        Node::Input(input) => dealt[input] += count,
                        Node::Fork(fork) => {
                            let fork = &forks[fork];
                            let (heavy, _) = fork.deal(count);
                            pending.extend([(fork.heavy, heavy), (fork.light, count - heavy)]);
                        }
                    }
                }
            }
        }
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A depth-first search for a cycle in which every run is within one record of its shares.
struct CycleSearch<'a> {
    counts: &'a [u64],
    len: i64,
    turns: Vec<(usize, u64)>,
    steps_left: u32,
}

/// How one input stands after some positions. A lead is in records times the cycle's length.
#[derive(Clone, Copy, Default)]
struct Standing {
    dealt: u64,
    least_lead: i64,
    most_lead: i64,
}

impl<'a> CycleSearch<'a> {
    fn run(counts: &'a [u64]) -> Option<Vec<(usize, u64)>> {
        let len: u64 = counts.iter().sum();
        if len > MAX_CYCLE || counts.len() > MAX_CYCLE_INPUTS {
            return None;
        }
        let (len, steps_left) = (len as i64, MAX_SEARCH_STEPS);
        let mut search = Self { counts, len, turns: Vec::new(), steps_left };
        search.extend(&vec![Standing::default(); counts.len()]).then_some(search.turns)
    }

    /// Tries to complete the cycle.
    fn extend(&mut self, standings: &[Standing]) -> bool {
        if self.turns.len() as i64 == self.len {
            return true;
        }
        for input in 0..self.counts.len() {
            if standings[input].dealt == self.counts[input] || self.steps_left == 0 {
                continue;
            }
            self.steps_left -= 1;
            self.turns.push((input, standings[input].dealt));
            let mut next = standings.to_vec();
            next[input].dealt += 1;
            for (own, &count) in next.iter_mut().zip(self.counts) {
                let lead = own.dealt as i64 * self.len - (self.turns.len() as u64 * count) as i64;
                own.least_lead = own.least_lead.min(lead);
                own.most_lead = own.most_lead.max(lead);
            }
            let is_even = next.iter().all(|own| own.most_lead - own.least_lead <= self.len);
            if is_even && self.extend(&next) {
                return true;
            }
            self.turns.pop();
        }
        false
    }
}
