//! Batch norm on one worker's rows in host memory, with the whole batch's statistics.
//!
//! Each direction has two halves, and between them the workers exchange two numbers a channel:
//!
//! | | Before | Exchange | After |
//! |---|---|---|---|
//! | Forward | [`Rows::moments`] | gather, then [`Moments::pooled`] | [`Rows::normalise`] |
//! | Backward | [`Rows::gradient_sums`] | sum | [`Rows::input_gradient`] |
//!
//! The exchange is the caller's. All functions panic if a slice's length doesn't fit the rows.

#[cfg(test)]
mod tests;
mod tiles;

use num_traits::{AsPrimitive, Float};

use crate::tiles::Grid;

/// `f32` or `f64`.
pub trait Real: Float + AsPrimitive<f64> + Default {
    /// The nearest value.
    fn nearest(value: f64) -> Self;
}

impl Real for f32 {
    fn nearest(value: f64) -> Self {
        value as Self
    }
}

impl Real for f64 {
    fn nearest(value: f64) -> Self {
        value
    }
}

/// The mean and the biased variance of one channel.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    /// Of the values.
    pub mean: f64,
    /// The mean squared distance from `mean`.
    pub variance: f64,
}

impl Moments {
    /// The moments of all values, from those of parts with so many values each.
    pub fn pooled(parts: impl Iterator<Item = (u64, Self)> + Clone) -> Self {
        let parts = parts.filter(|&(count, _)| count > 0).map(|(count, part)| (count as f64, part));
        let total: f64 = parts.clone().map(|(count, _)| count).sum();
        let average = |of: &dyn Fn(Self) -> f64| {
            parts.clone().map(|(count, part)| count / total * of(part)).sum()
        };
        let mean = average(&|part| part.mean);
        Self { mean, variance: average(&|part| part.variance + (part.mean - mean).powi(2)) }
    }
}

/// How one channel is normalised: `(x - mean) * invstd * weight + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    /// Over the whole batch.
    pub mean: f64,
    /// One over the whole batch's standard deviation.
    pub invstd: f64,
    /// 1 if the layer has none.
    pub weight: f64,
}

/// A gapless array of shape `[any, channels, plane]`. A channels-last one has a plane of 1.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a, T> {
    values: &'a [T],
    grid: Grid,
}

impl<'a, T: Real> Rows<'a, T> {
    /// `None` unless `values` are one or more whole rows.
    pub fn new(values: &'a [T], channels: usize, plane: usize) -> Option<Self> {
        let width = channels.checked_mul(plane)?;
        let is_whole = !values.is_empty() && values.len().is_multiple_of(width);
        is_whole.then_some(Self { values, grid: Grid { channels, plane } })
    }

    /// Each channel's moments over these rows.
    pub fn moments(&self) -> Vec<Moments> {
        let (grid, x) = (self.grid, [self.values]);
        let count = (self.values.len() / grid.channels) as f64;
        let rough = grid.sum(x, &vec![[]; grid.channels], |[x], []| [x]);
        let rough: Vec<_> = rough.into_iter().map(|[sum]| [T::nearest(sum / count)]).collect();
        // Measured from a rough mean, the squares don't cancel, and the offsets correct that mean.
        let sums = grid.sum(x, &rough, |[x], [mean]| [x - mean, (x - mean) * (x - mean)]);
        let moments = |([rough], [offsets, squares]): ([T; 1], [f64; 2])| {
            let (offset, variance) = (offsets / count, squares / count);
            match variance.is_finite() {
                true => Moments {
                    mean: rough.as_() + offset,
                    variance: (variance - offset * offset).max(0.0),
                },
                false => Moments { mean: rough.as_(), variance },
            }
        };
        rough.into_iter().zip(sums).map(moments).collect()
    }

    /// Writes the layer's output.
    pub fn normalise(&self, scalings: &[Scaling], biases: &[f64], into: &mut [T]) {
        let factors =
            |(s, &bias): (&Scaling, _)| [s.mean, s.invstd * s.weight, bias].map(T::nearest);
        let factors: Vec<_> = scalings.iter().zip(biases).map(factors).collect();
        let output = |[x]: [T; 1], [mean, gain, bias]: [T; 3]| (x - mean) * gain + bias;
        self.grid.map([self.values], &factors, output, into);
    }

    /// These rows' terms of each channel's gradients: its weight's, and its bias's.
    pub fn gradient_sums(&self, grad: &[T], scalings: &[Scaling]) -> Vec<[f64; 2]> {
        let means: Vec<_> = scalings.iter().map(|scaling| [T::nearest(scaling.mean)]).collect();
        let terms = |[x, grad]: [T; 2], [mean]: [T; 1]| [grad * (x - mean), grad];
        let sums = self.grid.sum([self.values, grad], &means, terms);
        sums.into_iter().zip(scalings).map(|([dot, sum], s)| [dot * s.invstd, sum]).collect()
    }

    /// Writes the input's gradient. `averages` are the whole batch's [`Self::gradient_sums`], over
    /// its number of values a channel.
    pub fn input_gradient(
        &self,
        grad: &[T],
        scalings: &[Scaling],
        averages: &[[f64; 2]],
        into: &mut [T],
    ) {
        let factors = |(s, &[of_weight, of_bias]): (&Scaling, &[f64; 2])| {
            [s.mean, of_weight * s.invstd, of_bias, s.invstd * s.weight].map(T::nearest)
        };
        let factors: Vec<_> = scalings.iter().zip(averages).map(factors).collect();
        let gradient = |[x, grad]: [T; 2], [mean, slope, shift, gain]: [T; 4]| {
            (grad - shift - (x - mean) * slope) * gain
        };
        self.grid.map([self.values, grad], &factors, gradient, into);
    }
}
