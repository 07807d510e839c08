//! Turns a field's numbers back into colours.

use forebay_image::{Filter, Input, Renderer, Size, Step};
use forebay_plan::{Branch, DType, Plan, Stage};

use forebay_columns::cell::{Number, Numbers};

/// Pictures are enlarged or reduced to lie between these, so that labels fit and the grid is small.
const MIN_SIDE: usize = 160;
const MAX_SIDE: usize = 512;

/// Rows of RGB.
pub(super) struct Picture {
    pub size: Size,
    pub pixels: Vec<u8>,
    /// How many of its pixels stand for one of the image's, each way.
    zoom: f64,
}

impl Picture {
    /// Outlines the `number`th box of the image, given by its left, top, right and bottom.
    pub fn outline(&mut self, number: usize, edges: [f64; 4]) {
        const THICKNESS: usize = 2;
        const COLOURS: [[u8; 3]; 6] =
            [[255, 0, 0], [0, 255, 0], [0, 128, 255], [255, 255, 0], [255, 0, 255], [0, 255, 255]];
        let [left, top, right, bottom] = edges.map(|edge| (edge * self.zoom).round() as usize);
        let (right, bottom) = (right.min(self.size.width), bottom.min(self.size.height));
        for y in top..bottom {
            for x in left..right {
                if (x - left).min(y - top).min(right - 1 - x).min(bottom - 1 - y) < THICKNESS {
                    let pixel = y * self.size.width + x;
                    self.pixels.as_chunks_mut().0[pixel] = COLOURS[number % COLOURS.len()];
                }
            }
        }
    }
}

/// What a pipeline has done to a field.
#[derive(Default)]
pub(super) struct Look {
    /// Whether it was an image folder's `label`, before any `rename`.
    pub is_label: bool,
    /// Factors and offsets, one or one for each channel, that undo its conversions in this order.
    undo: Vec<(Vec<f64>, Vec<f64>)>,
    decoded: bool,
    planar: bool,
    mask: bool,
    /// Whether its first dimension counts the records of a sliding window.
    is_window: bool,
    /// Whether the branches convert it differently, so that nothing can be undone.
    has_several_scales: bool,
}

impl Look {
    /// What holds for all branches, since a batch does not say which of them a record came from.
    pub fn of(branches: &[Branch], field: &str) -> Self {
        let mut look = Self::of_branch(&branches[0].plan, field);
        for branch in &branches[1..] {
            let other = Self::of_branch(&branch.plan, field);
            look.has_several_scales |= other.undo != look.undo;
            look.decoded &= other.decoded;
            look.is_label |= other.is_label;
            look.planar |= other.planar;
            look.mask |= other.mask;
            look.is_window |= other.is_window;
        }
        if look.has_several_scales {
            look.undo.clear();
        }
        look
    }

    fn of_branch(plan: &Plan, field: &str) -> Self {
        let (mut look, mut name) = (Self::default(), field.to_owned());
        // `normalize` divides uint8 by 255, and only the stage before it tells whether it had that.
        let (mut takes_uint8, mut mapped) = (false, false);
        for stage in plan.stages().iter().rev() {
            name = stage.earlier_name(&name).to_owned();
            look.mask |= stage.annotations().is_some_and(|moved| moved.masks.contains(&name));
            match stage {
                Stage::SlidingWindow(_) => look.is_window = !mapped,
                // A function may have changed the scale, so only the values can tell it.
                Stage::Map(_) => mapped = true,
                Stage::Normalize(normalize) if normalize.field == name => {
                    look.undo.push((normalize.std.0.clone(), normalize.mean.0.clone()));
                    takes_uint8 = true;
                }
                Stage::Cast(cast) if cast.field == name => {
                    if std::mem::take(&mut takes_uint8) && cast.dtype == DType::U8 {
                        look.undo.push((vec![255.0], vec![0.0]));
                    }
                    if cast.scale != 0.0 && cast.scale != 1.0 {
                        look.undo.push((vec![1.0 / cast.scale], vec![0.0]));
                    }
                }
                Stage::ChannelsFirst(stage) if stage.field == name => look.planar = true,
                Stage::DecodeImage(stage) if stage.field == name => look.decoded = !mapped,
                _ => {}
            }
        }
        if takes_uint8 {
            look.undo.push((vec![255.0], vec![0.0]));
        }
        Self { is_label: name == "label", ..look }
    }

    /// The first frames of a clip or a sliding window, if the numbers are one.
    pub fn draw_frames(&self, numbers: &Numbers, most: usize) -> Option<Vec<Picture>> {
        let has_frames = self.is_window || numbers.shape.len() == 4;
        let (&records, shape) = numbers.shape.split_first().filter(|_| has_frames)?;
        if numbers.bytes.is_empty() {
            return None;
        }
        let draw = |bytes| self.draw(&Numbers { dtype: numbers.dtype, shape: shape.into(), bytes });
        numbers.bytes.chunks(numbers.bytes.len() / records).take(most).map(draw).collect()
    }

    /// `None` if the numbers are not shaped like an image.
    pub fn draw(&self, numbers: &Numbers) -> Option<Picture> {
        let is_channels = |dim| [1, 3, 4].contains(&dim);
        let (height, width, channels, planar) = match numbers.shape[..] {
            [h, w] if self.mask || h.min(w) >= 8 => (h, w, 1, false),
            [h, w, c] if is_channels(c) && !self.planar => (h, w, c, false),
            [c, h, w] if is_channels(c) => (h, w, c, true),
            _ => return None,
        };
        let size = Size { height, width }.checked().ok()?;
        let index = |pixel: usize, channel: usize| {
            if planar { channel * size.pixels() + pixel } else { pixel * channels + channel }
        };
        let mut values: Vec<_> = numbers.iter().map(|n| Number::float(n) as f32).collect();
        for (at, value) in values.iter_mut().enumerate() {
            let channel = if planar { at / size.pixels() } else { at % channels };
            let pick = |list: &[f64]| list.get(channel).or(list.first()).map_or(0.0, |&x| x as f32);
            *value = self.undo.iter().fold(*value, |x, (by, plus)| x * pick(by) + pick(plus));
        }
        let (low, high) = self.range(numbers.dtype, &values);
        let colour = |pixel: usize| {
            let level = |c: usize| (values[index(pixel, c % channels)] - low) / (high - low);
            if self.mask && channels == 1 {
                return class_colour(values[pixel].round() as i64);
            }
            // A chequerboard shows through wherever the image is transparent.
            let behind = [0.6, 0.8][(pixel / width / 8 + pixel % width / 8) % 2];
            let alpha = if channels == 4 { level(3).clamp(0.0, 1.0) } else { 1.0 };
            [0, 1, 2].map(|c| (255.0 * (alpha * level(c) + (1.0 - alpha) * behind)).round() as u8)
        };
        Some(self.fit(size, &(0..size.pixels()).flat_map(colour).collect::<Vec<_>>()))
    }

    /// The values that stand for black and white.
    fn range(&self, dtype: DType, values: &[f32]) -> (f32, f32) {
        let finite = values.iter().copied().filter(|value| value.is_finite());
        let (low, high) = finite.fold((0f32, 0f32), |(low, high), x| (low.min(x), high.max(x)));
        match () {
            () if self.has_several_scales && low < high => (low, high),
            () if self.decoded || dtype == DType::U8 => (0.0, 255.0),
            () if low >= 0.0 && high <= 1.0 => (0.0, 1.0),
            () if low > -1.0 && high < 256.0 => (0.0, 255.0),
            () => (low, high),
        }
    }

    fn fit(&self, size: Size, pixels: &[u8]) -> Picture {
        let longest = size.height.max(size.width);
        let side = if longest > MAX_SIDE { MAX_SIDE } else { longest * MIN_SIDE.div_ceil(longest) };
        let scaled = |length: usize| (length * side / longest).max(1);
        let new = Size { height: scaled(size.height), width: scaled(size.width) };
        let smooth = side < longest && !self.mask;
        let step = Step::Resize(new, if smooth { Filter::Bilinear } else { Filter::Nearest });
        let (input, mut out) =
            (Input::Pixels { data: pixels, size, channels: 3 }, vec![0; 3 * new.pixels()]);
        Renderer::default().render(input, &[step], &mut out).expect("both sizes are valid");
        Picture { size: new, pixels: out, zoom: side as f64 / longest as f64 }
    }
}

/// Black for class 0, and colours that tell neighbouring classes apart.
fn class_colour(class: i64) -> [u8; 3] {
    [199, 83, 151].map(|step: i64| class.wrapping_mul(step) as u8)
}
