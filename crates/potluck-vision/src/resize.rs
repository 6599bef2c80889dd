//! Pillow's `resize`: two passes with fixed-point weights, and bytes between them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::f64::consts::PI;
use std::ops::Range;
use std::rc::Rc;

use crate::blocks::{Block, LANES, WEIGHT_BITS, vectorized};
use crate::lines;
use crate::pixels::Pixels;
use crate::plane::{Canvas, Plane, Rectangle};

/// Random crops come in a few hundred widths and heights, so their weights are worth keeping.
const KEPT_WEIGHTS: usize = 2048;
const MAX_KEPT_VALUES: usize = 2048;

/// A filter, the bits of an axis's span, its two lengths, and the part that is wanted.
type WeightsKey = (Filter, [u32; 2], [usize; 2], Range<usize>);

thread_local! {
    static KEPT: RefCell<HashMap<WeightsKey, Rc<Weights>>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = offset.abs();
        match self {
            Self::Bilinear if x < 1.0 => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos if (-3.0..3.0).contains(&offset) => sinc(offset) * sinc(offset / 3.0),
            _ => 0.0,
        }
    }
}

/// What a resize does in one direction: it stretches `span` of `from` pixels over `to` pixels.
#[derive(Clone, Debug)]
pub struct Axis {
    pub from: usize,
    pub span: Range<f32>,
    pub to: usize,
}

impl Axis {
    pub(crate) fn is_valid(&self) -> bool {
        let Range { start, end } = self.span;
        self.to > 0 && 0.0 <= start && start < end && end <= self.from as f32
    }
}

#[derive(Clone, Debug)]
pub struct Resize {
    pub x: Axis,
    pub y: Axis,
    pub filter: Filter,
    /// Rounding between the passes makes their order matter, and it depends on Pillow's version.
    pub goes_down_first: bool,
}

impl Resize {
    /// Works out `part` of the result. `source` is asked for the pixels that it depends on.
    pub(crate) fn apply<E>(
        &self,
        part: &Rectangle,
        source: impl FnOnce(&Rectangle) -> Result<Pixels, E>,
    ) -> Result<Pixels, E> {
        let x = Weights::remembered(&self.x, self.filter, part.x.clone());
        let y = Weights::remembered(&self.y, self.filter, part.y.clone());
        let pixels = source(&Rectangle { x: x.reach.clone(), y: y.reach.clone() })?;
        let width = part.x.len();
        let across = |it: &Pixels| lines::across(it, width, &mut |line, out| weigh(&x, line, out));
        let down = |it: &Pixels| it.map(|plane| weigh_rows(&y, plane));
        Ok(if self.goes_down_first { across(&down(&pixels)) } else { down(&across(&pixels)) })
    }
}

/// For each new pixel of a line, the weights of some neighbouring old ones. All have equally many,
/// if need be of zero, so that the loop over them is predicted.
struct Weights {
    /// The old pixels that are read.
    reach: Range<usize>,
    /// Where each new pixel's neighbours start within `reach`.
    starts: Vec<usize>,
    count: usize,
    values: Vec<i32>,
}

impl Weights {
    fn remembered(axis: &Axis, filter: Filter, part: Range<usize>) -> Rc<Self> {
        let span = [axis.span.start, axis.span.end].map(f32::to_bits);
        let key = (filter, span, [axis.from, axis.to], part.clone());
        KEPT.with_borrow_mut(|kept| {
            kept.get(&key).cloned().unwrap_or_else(|| {
                let weights = Rc::new(Self::new(axis, filter, part));
                if kept.len() == KEPT_WEIGHTS {
                    kept.clear();
                }
                kept.extend(
                    (weights.values.len() <= MAX_KEPT_VALUES).then(|| (key, weights.clone())),
                );
                weights
            })
        })
    }

    fn new(axis: &Axis, filter: Filter, part: Range<usize>) -> Self {
        let scale = f64::from(axis.span.end - axis.span.start) / axis.to as f64;
        let (support, shrink) = (filter.support() * scale.max(1.0), 1.0 / scale.max(1.0));
        let neighbours = |new: usize| {
            let center = f64::from(axis.span.start) + (new as f64 + 0.5) * scale;
            let end = ((center + support + 0.5) as u32 as usize).clamp(1, axis.from);
            (center, ((center - support + 0.5) as u32 as usize).min(end - 1)..end)
        };
        let all: Vec<_> = part.map(neighbours).collect();
        let reach = all[0].1.start..all[all.len() - 1].1.end;
        let count = all.iter().map(|(_, old)| old.len()).fold(1, usize::max);

        let (mut starts, mut values) = (Vec::with_capacity(all.len()), vec![0; all.len() * count]);
        let mut exact = Vec::with_capacity(count);
        for ((center, old), values) in all.into_iter().zip(values.chunks_exact_mut(count)) {
            let start = old.start.min(reach.end - count);
            starts.push(start - reach.start);
            exact.clear();
            let offsets = old.clone().map(|at| (f64::from(at as u32) - center + 0.5) * shrink);
            exact.extend(offsets.map(|offset| filter.weight(offset)));
            let total: f64 = exact.iter().sum();
            for (value, weight) in values[old.start - start..].iter_mut().zip(&exact) {
                *value = fixed_point(if total == 0.0 { *weight } else { weight / total });
            }
        }
        Self { reach, starts, count, values }
    }
}

pub(crate) fn fixed_point(weight: f64) -> i32 {
    (weight * f64::from(1 << WEIGHT_BITS) + 0.5_f64.copysign(weight)) as i32
}

vectorized!(
    fn weigh(weights: &Weights, line: &[Block], out: &mut [Block]) {
        let each = weights.starts.iter().zip(weights.values.chunks_exact(weights.count));
        for (block, (start, values)) in out.iter_mut().zip(each) {
            *block = blocks::weighted_sum(line[*start..][..values.len()].iter().copied(), values);
        }
    }
);

vectorized!(
    /// Makes each new row from the old rows where they lie, which needs no copy of a column.
    fn weigh_rows(weights: &Weights, plane: &Plane) -> Plane {
        let (view, row_blocks) = (plane.view(), plane.width.div_ceil(LANES));
        let mut out = Vec::with_capacity(row_blocks * weights.starts.len());
        for (start, values) in weights.starts.iter().zip(weights.values.chunks_exact(weights.count))
        {
            for x in (0..plane.width).step_by(LANES) {
                out.push(blocks::weighted_sum((*start..).map(|y| view.block(x, y)), values));
            }
        }
        Canvas::of_blocks(out, plane.width).finish()
    }
);
