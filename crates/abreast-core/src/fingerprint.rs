//! Small stand-ins for tensors, by which workers notice that their copies differ.
//!
//! A large tensor is only sampled, so that a step's checks cost the same whatever its size.

use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A [`digest`] reads all of a tensor up to this size.
pub const READ_WHOLE_BYTES: usize = 64 << 10;
/// The elements of a larger one that it reads.
pub const DIGEST_SAMPLES: usize = 2048;
/// The elements that a [`magnitude`] reads.
pub const MAGNITUDE_SAMPLES: usize = 512;

/// Every how many of `len` elements to take one, so as to have at most `most`.
pub fn sampling_step(len: usize, most: usize) -> usize {
    // Odd, so that it doesn't fall on the same column of every row.
    if len <= most { 1 } else { (len / most + 1) | 1 }
}

/// Adds the bits of elements that are `width` bytes each to an `earlier` digest.
pub fn digest(bytes: &[u8], width: usize, earlier: u64) -> u64 {
    if bytes.len() <= READ_WHOLE_BYTES {
        return xxh3_64_with_seed(bytes, earlier);
    }
    let step = sampling_step(bytes.len() / width, DIGEST_SAMPLES);
    let sample: Vec<u8> = bytes.chunks(width).step_by(step).flatten().copied().collect();
    xxh3_64_with_seed(&sample, earlier)
}

/// A number that rounding moves no more than it moves the values, but that their order changes.
pub fn magnitude(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    static WEIGHTS: LazyLock<[f64; MAGNITUDE_SAMPLES]> =
        LazyLock::new(|| std::array::from_fn(|place| (place.pow(2) as f64).sin().exp()));
    let step = sampling_step(values.len(), MAGNITUDE_SAMPLES);
    let weighted = values.step_by(step).zip(WEIGHTS.iter()).map(|(value, weight)| value * weight);
    weighted.map(|value| value * value).sum::<f64>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_sees_any_bit_of_a_small_tensor_and_any_row_of_a_large_one() {
        for (len, changed) in [(READ_WHOLE_BYTES, 777..778), (4 << 20, 8192..12288)] {
            let mut bytes = vec![0; len];
            let before = digest(&bytes, 4, 0);
            bytes[changed].fill(1);
            assert_ne!(digest(&bytes, 4, 0), before);
        }
        assert_ne!(digest(&[1], 1, 7), digest(&[1], 1, 8));
    }

    #[test]
    fn a_magnitude_tells_order_and_forgives_rounding() {
        let of = |values: [f64; 3]| magnitude(values.into_iter());
        assert!((of([1.0, 2.0, 3.0]) / of([3.0, 2.0, 1.0]) - 1.0).abs() > 0.01);
        assert!((of([1.0, 2.0, 3.0]) / of([1.0, 2.0 + 1e-7, 3.0]) - 1.0).abs() < 1e-7);
    }

    #[test]
    fn a_sample_is_never_too_large() {
        for len in [0usize, 512, 513, 1024, 1025, 1 << 30] {
            assert!(len.div_ceil(sampling_step(len, 512)) <= 512);
        }
    }
}
