//! Building a column from rows of others: the basis of shuffling and of batching.

use forebay_plan::{Error, Result};

use crate::{Arrays, Buffer, Column, Dense, Ragged, Shapes, Strings, Values, Views};

impl Column {
    /// Picks rows, each given as an index into `sources` and a row there. `sources` is not empty.
    pub fn gather(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        let dtype = sources[0].dtype();
        if let Some(other) = sources.iter().find(|source| source.dtype() != dtype) {
            let other = other.dtype();
            return Err(Error::data(format!("some records hold {dtype} and others {other}")));
        }
        // The values of every source, if all are of this variant.
        macro_rules! all {
            ($variant:ident) => {
                (sources.iter())
                    .map(|source| match &source.values {
                        Values::$variant(values) => Some(values),
                        _ => None,
                    })
                    .collect::<Option<Vec<_>>>()
            };
        }
        let values = if let Some(dense) = all!(Dense).filter(|dense| have_one_row_type(dense)) {
            Values::Dense(gather_dense(&dense, picks))
        } else if let Some(strings) = all!(Strings) {
            let views: Vec<_> = strings.iter().map(|strings| &strings.views).collect();
            Values::Strings(Strings { dtype, views: Views::gather(&views, picks) })
        } else if let Some(arrays) = all!(Arrays) {
            Values::Arrays(gather_arrays(&arrays, picks))
        } else if let Some(ragged) = all!(Ragged) {
            Values::Ragged(gather_ragged(&ragged, picks)?)
        } else {
            Values::Arrays(gather_mixed(sources, picks)?)
        };
        Ok(Self { values, nulls: gather_nulls(sources, picks) })
    }

    /// As [`Self::gather`], but no string is copied.
    pub fn point_to(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        let Some(views) = views_of_plain_strings(sources) else {
            return Self::gather(sources, picks);
        };
        Ok(Strings { dtype: sources[0].dtype(), views: Views::point_to(&views, picks) }.into())
    }

    /// Joins columns end to end. `sources` is not empty.
    pub fn concat(sources: &[&Self]) -> Result<Self> {
        let dense = sources.iter().map(|source| match &source.values {
            Values::Dense(dense) if source.nulls.is_none() => Some(dense),
            _ => None,
        });
        if let Some(dense) =
            dense.collect::<Option<Vec<_>>>().filter(|dense| have_one_row_type(dense))
        {
            let mut data = Buffer::with_capacity(dense.iter().map(|part| part.data.len()).sum());
            for part in &dense {
                data.extend_from_slice(&part.data);
            }
            let mut shape = dense[0].shape.clone();
            shape[0] = dense.iter().map(|part| part.shape[0]).sum();
            return Ok(Dense { dtype: dense[0].dtype, shape, data }.into());
        }
        if let Some(views) = views_of_plain_strings(sources) {
            return Ok(Strings { dtype: sources[0].dtype(), views: Views::concat(&views) }.into());
        }
        let mut picks = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            picks.extend((0..source.rows() as u32).map(|row| (index as u32, row)));
        }
        Self::gather(sources, &picks)
    }
}

/// The values of all `sources`, if they are strings of one type and none is missing.
fn views_of_plain_strings<'a>(sources: &[&'a Column]) -> Option<Vec<&'a Views>> {
    let dtype = sources[0].dtype();
    let strings = sources.iter().map(|source| match &source.values {
        Values::Strings(strings) if source.nulls.is_none() && strings.dtype == dtype => {
            Some(&strings.views)
        }
        _ => None,
    });
    strings.collect()
}

fn have_one_row_type(sources: &[&Dense]) -> bool {
    let first = sources[0];
    sources.iter().all(|dense| dense.dtype == first.dtype && dense.shape[1..] == first.shape[1..])
}

fn gather_nulls(sources: &[&Column], picks: &[(u32, u32)]) -> Option<Vec<bool>> {
    if sources.iter().all(|source| source.nulls.is_none()) {
        return None;
    }
    let is_null = |&(source, row): &(u32, u32)| sources[source as usize].is_null(row as usize);
    let nulls: Vec<bool> = picks.iter().map(is_null).collect();
    nulls.contains(&true).then_some(nulls)
}

fn gather_dense(sources: &[&Dense], picks: &[(u32, u32)]) -> Dense {
    /// A constant size turns each copy into one load and one store.
    fn copy<const N: usize>(sources: &[&[u8]], picks: &[(u32, u32)], out: &mut [u8]) {
        for (slot, &(source, row)) in out.as_chunks_mut::<N>().0.iter_mut().zip(picks) {
            *slot = sources[source as usize].as_chunks::<N>().0[row as usize];
        }
    }
    let shape = [&[picks.len()], &sources[0].shape[1..]].concat();
    let mut out = Dense::stale(sources[0].dtype, shape);
    let sources: Vec<&[u8]> = sources.iter().map(|dense| &dense.data[..]).collect();
    match out.row_bytes() {
        0 => {}
        1 => copy::<1>(&sources, picks, &mut out.data),
        4 => copy::<4>(&sources, picks, &mut out.data),
        8 => copy::<8>(&sources, picks, &mut out.data),
        len => {
            for (slot, &(source, row)) in out.data.chunks_exact_mut(len).zip(picks) {
                slot.copy_from_slice(&sources[source as usize][row as usize * len..][..len]);
            }
        }
    }
    out
}

fn gather_arrays(sources: &[&Arrays], picks: &[(u32, u32)]) -> Arrays {
    let shapes = match &sources[0].shapes {
        same @ Shapes::Same(_) if sources.iter().all(|source| source.shapes == *same) => {
            same.clone()
        }
        _ => {
            let shape = |&(source, row): &(u32, u32)| {
                sources[source as usize].shapes.get(row as usize).to_vec()
            };
            Shapes::Each(picks.iter().map(shape).collect())
        }
    };
    let views: Vec<_> = sources.iter().map(|source| &source.views).collect();
    Arrays { dtype: sources[0].dtype, shapes, views: Views::gather(&views, picks) }
}

fn gather_ragged(sources: &[&Ragged], picks: &[(u32, u32)]) -> Result<Ragged> {
    let (mut offsets, mut items) = (vec![0], Vec::new());
    for &(source, row) in picks {
        let bounds = &sources[source as usize].offsets[row as usize..];
        items.extend((bounds[0]..bounds[1]).map(|item| (source, item as u32)));
        offsets.push(items.len() as i64);
    }
    let sources: Vec<&Column> = sources.iter().map(|source| &*source.items).collect();
    Ok(Ragged { offsets, items: Box::new(Column::gather(&sources, &items)?) })
}

/// Arrays from sources that differ in shape or in layout.
fn gather_mixed(sources: &[&Column], picks: &[(u32, u32)]) -> Result<Arrays> {
    let rows = picks.iter().map(|&(source, row)| sources[source as usize].array(row as usize));
    let rows: Vec<_> = rows
        .collect::<Option<_>>()
        .ok_or_else(|| Error::data("some records hold lists and others do not"))?;
    Ok(Arrays {
        dtype: sources[0].dtype(),
        shapes: Shapes::Each(rows.iter().map(|(_, shape)| shape.to_vec()).collect()),
        views: Views::copy_of(rows.iter().map(|&(bytes, _)| bytes)),
    })
}

#[cfg(test)]
mod tests {
    use forebay_plan::DType;

    use super::*;

    fn strings(values: &[&[u8]]) -> Column {
        Strings { dtype: DType::Bytes, views: Views::copy_of(values.iter().copied()) }.into()
    }

    #[test]
    fn long_values_are_shared_and_short_ones_copied() {
        let long = [7; 5000];
        let (a, b) = (strings(&[b"a", &long]), strings(&[b"", b"b"]));
        let picked = Column::gather(&[&a, &b], &[(1, 1), (0, 1), (1, 0), (0, 0)]).unwrap();
        assert_eq!(picked, strings(&[b"b", &long, b"", b"a"]));
        let (Values::Strings(from), Values::Strings(to)) = (&a.values, &picked.values) else {
            panic!("not strings");
        };
        assert_eq!(from.views.get(1).as_ptr(), to.views.get(1).as_ptr());
    }

    #[test]
    fn pointing_copies_nothing_and_holds_only_the_buffers_in_use() {
        let a = Column::concat(&[&strings(&[b"a"]), &strings(&[b"bb", b"c"])]).unwrap();
        let b = strings(&[b"d"]);
        let picked = Column::point_to(&[&a, &b], &[(0, 2), (1, 0), (0, 1)]).unwrap();
        assert_eq!(picked, strings(&[b"c", b"d", b"bb"]));
        let (Values::Strings(from), Values::Strings(to)) = (&a.values, &picked.values) else {
            panic!("not strings");
        };
        assert_eq!(from.views.get(1).as_ptr(), to.views.get(2).as_ptr());
        assert_eq!(to.views.buffers.len(), 2);
    }

    #[test]
    fn lists_and_nulls_follow_their_rows() {
        let list = |offsets: &[i64], items: &[i64], nulls: &[bool]| Column {
            nulls: Some(nulls.to_vec()),
            ..Ragged { offsets: offsets.to_vec(), items: Box::new(Dense::copy_of(items).into()) }
                .into()
        };
        let source = list(&[0, 2, 2, 3], &[1, 2, 3], &[false, true, false]);
        let picked = Column::gather(&[&source], &[(0, 2), (0, 1), (0, 0)]).unwrap();
        assert_eq!(picked, list(&[0, 1, 1, 3], &[3, 1, 2], &[false, true, false]));
    }

    #[test]
    fn stacking_names_the_first_row_of_another_shape() {
        let row = |len| Column::from(Dense::stale(DType::U8, vec![2, len]));
        let Values::Arrays(arrays) = Column::concat(&[&row(3), &row(4)]).unwrap().values else {
            panic!("not arrays");
        };
        assert_eq!(arrays.stack().unwrap_err().row, 2);
    }
}
