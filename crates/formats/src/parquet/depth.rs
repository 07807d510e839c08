//! Checks how deeply a footer's schema nests, before the parquet crate sees it.
//!
//! That crate recurses once for each level, and a stack overflow would end the process. The footer
//! is Thrift's compact encoding of a struct whose field 2 lists the schema's nodes depth first,
//! each with its count of children in field 5.

use forebay_plan::{Error, Result};

/// The deepest schema. A list takes two levels.
const MAX_DEPTH: usize = 64;
const I32: u8 = 5;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

pub fn check(footer: &[u8]) -> Result<()> {
    match Thrift(footer).schema_depth() {
        Some(..=MAX_DEPTH) => Ok(()),
        Some(_) => Err(Error::data(format!("the schema nests over {MAX_DEPTH} levels deep"))),
        None => Err(super::damaged("the footer cannot be parsed")),
    }
}

struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    /// The depth, or any number over the limit.
    fn schema_depth(&mut self) -> Option<usize> {
        let (mut deepest, mut id) = (0, 0);
        while let kind @ 1.. = self.field(&mut id)? {
            if id != 2 {
                self.skip(kind, 0)?;
                continue;
            }
            let (count, _) = self.list().filter(|list| kind == LIST && list.1 == STRUCT)?;
            // For each open group, the children still to come.
            let mut open: Vec<i64> = Vec::new();
            for _ in 0..count {
                while open.last() == Some(&0) {
                    open.pop();
                }
                if let Some(left) = open.last_mut() {
                    *left -= 1;
                }
                open.push(
                    self.children().filter(|children| (0..=count as i64).contains(children))?,
                );
                deepest = deepest.max(open.len() - 1);
                if deepest > MAX_DEPTH {
                    return Some(deepest);
                }
            }
        }
        Some(deepest)
    }

    fn children(&mut self) -> Option<i64> {
        let (mut children, mut id) = (0, 0);
        while let kind @ 1.. = self.field(&mut id)? {
            match id {
                5 => children = self.signed().filter(|_| kind == I32)?,
                _ => self.skip(kind, 0)?,
            }
        }
        Some(children)
    }

    /// The type of the next field, which is 0 at the end of a struct. It moves `id` on.
    fn field(&mut self, id: &mut i16) -> Option<u8> {
        let head = self.take(1)?[0];
        *id = match head >> 4 {
            0 if head != 0 => self.signed()?.try_into().ok()?,
            step => id.checked_add(step.into())?,
        };
        Some(head & 15)
    }

    /// A list's length, and the type of its items.
    fn list(&mut self) -> Option<(u64, u8)> {
        let head = self.take(1)?[0];
        Some((if head >> 4 == 15 { self.unsigned()? } else { (head >> 4).into() }, head & 15))
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Option<()> {
        match kind {
            _ if depth > MAX_DEPTH => return None,
            1 | 2 => {}
            3 => _ = self.take(1)?,
            4..=6 => _ = self.unsigned()?,
            7 => _ = self.take(8)?,
            8 => _ = self.unsigned().and_then(|len| self.take(len))?,
            LIST => {
                let (count, kind) = self.list()?;
                // In a list, a boolean takes a byte of its own.
                let kind = if matches!(kind, 1 | 2) { 3 } else { kind };
                for _ in 0..count {
                    self.skip(kind, depth + 1)?;
                }
            }
            STRUCT => {
                let mut id = 0;
                while let kind @ 1.. = self.field(&mut id)? {
                    self.skip(kind, depth + 1)?;
                }
            }
            // Parquet uses no sets or maps.
            _ => return None,
        }
        Some(())
    }

    fn take(&mut self, len: u64) -> Option<&[u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    fn unsigned(&mut self) -> Option<u64> {
        let last = self.0.iter().take(10).position(|byte| byte & 0x80 == 0)?;
        let bytes = self.take(last as u64 + 1)?;
        Some(bytes.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }

    fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::Opened;

    /// A file with no rows whose one column lies in this many structs.
    fn nested(levels: usize) -> Vec<u8> {
        let nodes = levels + 2;
        let footer = [
            &b"\x15\x02\x19\xfc"[..],
            &[nodes as u8 | 0x80, (nodes >> 7) as u8 | 0x80, (nodes >> 14) as u8],
            b"\x48\x01r\x15\x02\x00",
            &b"\x35\x00\x18\x01g\x15\x02\x00".repeat(levels),
            b"\x15\x02\x25\x00\x18\x01x\x00\x16\x00\x19\x0c\x00",
        ]
        .concat();
        [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
    }

    #[test]
    fn a_schema_too_deep_for_the_stack_is_refused() {
        let data = Opened::new("read_parquet", "", &[("shard", &nested(63))]).unwrap();
        assert_eq!(data.schema(), format!("{}x: int32", "g.".repeat(63)));
        for levels in [64, 200_000] {
            let error = Opened::error("read_parquet", "", &[("shard", &nested(levels))]);
            assert!(error.contains("nests over 64"), "{error}");
        }
    }
}
