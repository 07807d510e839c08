//! `normalize`: subtracts a mean and divides by a deviation, channel by channel.

use forebay_plan::{DType, Result, Shape, stages};

use crate::{
    args::ensure,
    convert::{Affine, Change, Convert, planar_axis},
    op::Op,
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::Normalize, scope: &mut Scope) -> Result<Op> {
    let stages::Normalize { field, mean, std, dtype } = stage;
    let (mean, std) = (&mean.0[..], &std.0[..]);
    let channels = mean.len().max(std.len());
    ensure(dtype.is_float(), "dtype must be float16, bfloat16, float32 or float64")?;
    ensure(
        channels > 0 && [mean, std].iter().all(|list| list.len() == 1 || list.len() == channels),
        "mean and std must each be one number, or one for each channel",
    )?;
    ensure(mean.iter().all(|mean| mean.is_finite()), "mean must be finite")?;
    ensure(std.iter().all(|&std| std.is_normal() && std > 0.0), "std must be above 0")?;

    let input = scope.numbers(&field)?;
    let is_uint8 = input.as_ref().is_some_and(|input| input.dtype == DType::U8);
    ensure(
        !is_uint8 || mean.iter().all(|&mean| mean <= 1.0),
        "uint8 is first scaled to [0, 1], so a mean over 1 is a mistake; divide mean and std by \
         255, or cast to float32 first",
    )?;
    let planar = input.as_ref().map_or(Ok(false), |input| is_planar(input, &field, channels))?;
    scope.set(
        &field,
        input.clone().map(|input| Type { dtype, planar: planar || input.planar, ..input }),
    )?;

    let unit = if is_uint8 { 255.0 } else { 1.0 };
    let pairs = mean.iter().cycle().zip(std.iter().cycle()).take(channels);
    let affine = Affine::new(pairs.map(|(mean, std)| (1.0 / (unit * std), -mean / std)).collect());
    Ok(Op::Convert(field, Convert { input, change: Change::Numbers { dtype, affine, planar } }))
}

/// The dimension in front of the height and width of an image or a clip.
fn planar_channels(dims: &[Option<usize>]) -> Option<&Option<usize>> {
    dims.get(planar_axis(dims.len())).filter(|_| matches!(dims.len(), 3 | 4))
}

/// Whether the channels come before the height and width, rather than last.
fn is_planar(input: &Type, field: &str, channels: usize) -> Result<bool> {
    let fits =
        |dim: Option<&Option<usize>>| dim.is_some_and(|dim| dim.is_none_or(|n| n == channels));
    match &input.shape {
        _ if channels == 1 => Ok(false),
        Shape::Unknown => Ok(input.planar),
        Shape::Ragged(item) if item.last() == Some(&channels) => Ok(false),
        Shape::Array(dims) if !input.planar && fits(dims.last()) => Ok(false),
        Shape::Array(dims) if input.planar && fits(planar_channels(dims)) => Ok(true),
        // Some data sets store their images with channels first.
        Shape::Array(dims) if planar_channels(dims) == Some(&Some(channels)) => Ok(true),
        _ => Err(input.refuse(field, &format!("but mean and std are for {channels} channels"))),
    }
}
