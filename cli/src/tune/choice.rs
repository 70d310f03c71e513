//! Picks settings from timings. Every size counts alike: times are compared by their ratios.

/// The seconds of one size on the peer transport.
#[derive(Clone, Copy, Debug)]
pub struct Shots {
    pub bytes: usize,
    pub one: f64,
    pub two: f64,
}

/// The best `MDTRT_ONESHOT_BYTES`. One noisy size does not move it, as it would a first crossing.
pub fn oneshot_bytes(sizes: &[Shots]) -> usize {
    let limits = [0].into_iter().chain(sizes.iter().map(|size| size.bytes));
    limits.min_by(|&a, &b| cost(sizes, a).total_cmp(&cost(sizes, b))).unwrap_or(0)
}

/// Whether NCCL, with these seconds for the same sizes, beats the peer transport at its best.
pub fn prefers_nccl(sizes: &[Shots], nccl: &[f64]) -> bool {
    nccl.iter().map(|seconds| seconds.ln()).sum::<f64>() < cost(sizes, oneshot_bytes(sizes))
}

fn cost(sizes: &[Shots], limit: usize) -> f64 {
    sizes.iter().map(|size| if size.bytes <= limit { size.one } else { size.two }.ln()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tuning_follows_the_trend_and_not_one_noisy_size() {
        let sizes = |ones: &[f64]| -> Vec<_> {
            ones.iter()
                .zip(0..)
                .map(|(&one, at)| Shots { bytes: 1024 << at, one, two: 10.0 })
                .collect()
        };
        assert_eq!(oneshot_bytes(&sizes(&[11.0, 20.0])), 0);
        assert_eq!(oneshot_bytes(&sizes(&[5.0, 9.0])), 2048);
        let noisy = sizes(&[5.0, 10.5, 7.0, 14.0, 9.9, 40.0]);
        assert_eq!(oneshot_bytes(&noisy), 4096);
        assert!(prefers_nccl(&noisy, &[6.0, 9.0, 7.0, 9.0, 9.0, 9.0]));
        assert!(!prefers_nccl(&noisy, &[15.0, 15.0, 15.0, 10.0, 9.0, 5.0]));
    }
}
