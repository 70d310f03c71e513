//! Picks settings from timings. Every size counts alike: times are compared by their ratios.

/// The seconds of one size on `peer` or `shm`.
#[derive(Clone, Copy, Debug)]
pub struct Shots {
    pub bytes: usize,
    pub one: f64,
    pub two: f64,
}

/// The best `MDTRT_ONESHOT_BYTES`. One noisy size does not move it, as it would a first crossing.
pub fn oneshot_bytes(sizes: &[Shots]) -> usize {
    let limits = [0].into_iter().chain(sizes.iter().map(|size| size.bytes));
    limits.min_by(|&a, &b| cost_at(sizes, a).total_cmp(&cost_at(sizes, b))).unwrap_or(0)
}

/// The [`cost`] at the best `MDTRT_ONESHOT_BYTES`.
pub fn least_cost(sizes: &[Shots]) -> f64 {
    cost_at(sizes, oneshot_bytes(sizes))
}

/// Grows with the geometric mean.
pub fn cost(seconds: impl IntoIterator<Item = f64>) -> f64 {
    seconds.into_iter().map(f64::ln).sum()
}

/// The index of the least among those that were measured.
pub fn cheapest(costs: impl IntoIterator<Item = Option<f64>>) -> Option<usize> {
    let measured = costs.into_iter().enumerate().filter_map(|(index, cost)| Some((index, cost?)));
    measured.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

fn cost_at(sizes: &[Shots], limit: usize) -> f64 {
    cost(sizes.iter().map(|size| if size.bytes <= limit { size.one } else { size.two }))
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
        let against =
            |other: [f64; 6]| cheapest([Some(least_cost(&noisy)), None, Some(cost(other))]);
        assert_eq!(against([6.0, 9.0, 7.0, 9.0, 9.0, 9.0]), Some(2));
        assert_eq!(against([15.0, 15.0, 15.0, 10.0, 9.0, 5.0]), Some(0));
        assert_eq!(cheapest([None, None]), None);
    }
}
