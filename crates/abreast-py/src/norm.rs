//! `abreast._native.norm`: batch norm's arithmetic on host tensors of float32 or float64.
//!
//! Where a span is optional, an empty one stands for a tensor that the layer doesn't have. What is
//! exchanged has the shape `[2, channels]`.

use abreast_comm::Element;
use abreast_norm::{Moments, Real, Rows, Scaling};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::memory::{Lent, Span};

/// Runs a generic method for the layer's element type, without the GIL.
macro_rules! in_precision {
    ($py:ident, $layer:ident.$method:ident($($argument:expr),*)) => {
        $py.detach(|| match $layer.is_double {
            true => $layer.$method::<f64>($($argument),*),
            false => $layer.$method::<f32>($($argument),*),
        })
    };
}

/// One layer's input, as `[any, channels, plane]`, of which each part has `counts` values a channel.
#[pyclass(frozen, module = "abreast._native.norm")]
struct Layer {
    channels: usize,
    plane: usize,
    counts: Vec<u64>,
    is_double: bool,
}

#[pymethods]
impl Layer {
    #[new]
    fn new(channels: usize, plane: usize, counts: Vec<u64>, is_double: bool) -> Self {
        Self { channels, plane, counts, is_double }
    }

    /// Writes the means and variances of `x`.
    fn moments(&self, py: Python<'_>, x: Span, into: Span) -> PyResult<()> {
        in_precision!(py, self.write_moments(x, into))
    }

    /// From every part's `moments`, writes the output, the mean and one over the deviation, and
    /// moves the `running` mean and variance.
    #[allow(clippy::too_many_arguments)]
    fn normalise(
        &self,
        py: Python<'_>,
        x: Span,
        moments: Span,
        affine: [Span; 2],
        running: [Span; 2],
        momentum: f64,
        eps: f64,
        into: [Span; 3],
    ) -> PyResult<()> {
        in_precision!(py, self.write_output(x, moments, affine, running, momentum, eps, into))
    }

    /// Writes the terms of the weight's and the bias's gradients. `saved` is as `normalise` wrote.
    fn gradient_sums(
        &self,
        py: Python<'_>,
        x: Span,
        grad: Span,
        saved: [Span; 2],
        into: Span,
    ) -> PyResult<()> {
        in_precision!(py, self.write_sums(x, grad, saved, into))
    }

    /// From the whole batch's `sums`, writes the gradients of `x`, the weight and the bias.
    #[allow(clippy::too_many_arguments)]
    fn gradients(
        &self,
        py: Python<'_>,
        x: Span,
        grad: Span,
        saved: [Span; 2],
        weight: Span,
        sums: Span,
        into: [Span; 3],
    ) -> PyResult<()> {
        in_precision!(py, self.write_gradients(x, grad, saved, weight, sums, into))
    }
}

impl Layer {
    fn write_moments<T: Real + Element>(&self, x: Span, into: Span) -> PyResult<()> {
        let moments = self.rows(&Lent::<T>::new(x)?)?.moments();
        let (means, variances) =
            (moments.iter().map(|m| m.mean), moments.iter().map(|m| m.variance));
        write::<T>(into, means.chain(variances).collect())
    }

    #[allow(clippy::too_many_arguments)]
    fn write_output<T: Real + Element>(
        &self,
        x: Span,
        moments: Span,
        [weight, bias]: [Span; 2],
        [running_mean, running_variance]: [Span; 2],
        momentum: f64,
        eps: f64,
        [output, mean, invstd]: [Span; 3],
    ) -> PyResult<()> {
        let channels = self.channels;
        let parts = read::<T>(moments, 2 * channels * self.counts.len(), 0.0)?;
        let pooled = |channel: usize| {
            let of =
                |part: &[f64]| Moments { mean: part[channel], variance: part[channels + channel] };
            Moments::pooled(self.counts.iter().copied().zip(parts.chunks(2 * channels).map(of)))
        };
        let (means, variances): (Vec<_>, Vec<_>) =
            (0..channels).map(pooled).map(|all| (all.mean, all.variance)).unzip();

        let unbiased = self.total() / (self.total() - 1.0);
        for (running, new, factor) in
            [(running_mean, &means, 1.0), (running_variance, &variances, unbiased)]
        {
            let moved = |(old, new): (f64, &f64)| (1.0 - momentum) * old + momentum * factor * new;
            let old = read::<T>(running, channels, 0.0)?;
            write::<T>(running, old.into_iter().zip(new).map(moved).collect())?;
        }
        write::<T>(mean, means)?;
        write::<T>(
            invstd,
            variances.iter().map(|variance| (variance + eps).sqrt().recip()).collect(),
        )?;

        let (scalings, biases) =
            (self.scalings::<T>([mean, invstd], weight)?, read::<T>(bias, channels, 0.0)?);
        self.rows(&Lent::<T>::new(x)?)?.normalise(&scalings, &biases, like(x, output)?.as_mut());
        Ok(())
    }

    fn write_sums<T: Real + Element>(
        &self,
        x: Span,
        grad: Span,
        saved: [Span; 2],
        into: Span,
    ) -> PyResult<()> {
        let scalings = self.scalings::<T>(saved, (0, 0))?;
        let sums =
            self.rows(&Lent::<T>::new(x)?)?.gradient_sums(like(x, grad)?.as_ref(), &scalings);
        write::<T>(into, (0..2).flat_map(|n| sums.iter().map(move |pair| pair[n])).collect())
    }

    fn write_gradients<T: Real + Element>(
        &self,
        x: Span,
        grad: Span,
        saved: [Span; 2],
        weight: Span,
        sums: Span,
        [of_x, of_weight, of_bias]: [Span; 3],
    ) -> PyResult<()> {
        let mut weights = read::<T>(sums, 2 * self.channels, 0.0)?;
        let biases = weights.split_off(self.channels);
        if of_x.1 > 0 {
            let average =
                |(weight, bias): (&f64, &f64)| [weight / self.total(), bias / self.total()];
            let averages: Vec<_> = weights.iter().zip(&biases).map(average).collect();
            self.rows(&Lent::<T>::new(x)?)?.input_gradient(
                like(x, grad)?.as_ref(),
                &self.scalings::<T>(saved, weight)?,
                &averages,
                like(x, of_x)?.as_mut(),
            );
        }
        write::<T>(of_weight, weights)?;
        write::<T>(of_bias, biases)
    }

    fn total(&self) -> f64 {
        self.counts.iter().sum::<u64>() as f64
    }

    fn rows<'a, T: Real + Element>(&self, x: &'a Lent<T>) -> PyResult<Rows<'a, T>> {
        let (len, channels, plane) = (x.as_ref().len(), self.channels, self.plane);
        Rows::new(x.as_ref(), channels, plane).ok_or_else(|| {
            PyValueError::new_err(format!("{len} values are no rows of {channels} x {plane}"))
        })
    }

    fn scalings<T: Real + Element>(
        &self,
        saved: [Span; 2],
        weight: Span,
    ) -> PyResult<Vec<Scaling>> {
        let [means, invstds, weights] =
            [saved[0], saved[1], weight].map(|span| read::<T>(span, self.channels, 1.0));
        let each = means?.into_iter().zip(invstds?).zip(weights?);
        Ok(each.map(|((mean, invstd), weight)| Scaling { mean, invstd, weight }).collect())
    }
}

/// Memory that must be as long as `model`.
fn like<T: Element>(model: Span, span: Span) -> PyResult<Lent<T>> {
    match span.1 == model.1 {
        true => Lent::new(span),
        false => Err(PyValueError::new_err(format!("expected {} bytes, not {}", model.1, span.1))),
    }
}

/// A copy, so that a script may give one tensor in two roles.
fn read<T: Real + Element>(span: Span, len: usize, if_absent: f64) -> PyResult<Vec<f64>> {
    if span.1 == 0 {
        return Ok(vec![if_absent; len]);
    }
    Ok(like::<T>((0, len * size_of::<T>()), span)?
        .as_ref()
        .iter()
        .map(|value| value.as_())
        .collect())
}

fn write<T: Real + Element>(span: Span, values: Vec<f64>) -> PyResult<()> {
    if span.1 > 0 {
        let mut lent = like::<T>((0, values.len() * size_of::<T>()), span)?;
        lent.as_mut().iter_mut().zip(values).for_each(|(place, value)| *place = T::nearest(value));
    }
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Layer>()
}
