from itertools import product

import numpy as np
import pytest
from scipy import integrate, special, stats

from sc_ddboost._core.executor import Executor
from sc_ddboost._dd import patterns
from sc_ddboost._dd.beta_negative_binomial import compute_block_likelihood, log_beta
from sc_ddboost._dd.partitions import Tree, enumerate_patterns, relabel_blocks
from sc_ddboost._dd.patterns import SubtypeSums


def simulate_null_sums(n_genes, sizes, mean=0.5, shape=3.0, seed=0):
    size = np.repeat(np.array(sizes, float)[:, None], n_genes, 1)
    total = np.random.default_rng(seed).negative_binomial(shape * size, shape / (shape + mean))
    return SubtypeSums(total.astype(float), size, np.full(n_genes, shape))


def test_log_beta_matches_scipy():
    a, b = np.meshgrid(*[np.geomspace(1e-3, 1e8, 40)] * 2)
    np.testing.assert_allclose(np.vectorize(log_beta)(a, b), special.betaln(a, b), rtol=1e-10, atol=1e-6)


@pytest.mark.parametrize("counts", [[0, 0, 0], [1, 0, 4, 2], [30, 55, 12]])
def test_kernel_is_the_integral_over_q(counts):
    counts, a, b = np.array(counts), 0.4, 2.0
    shapes = 1.7 * np.linspace(0.5, 2, len(counts))
    value, _ = integrate.quad(
        lambda q: stats.nbinom.pmf(counts, shapes, q).prod() * stats.beta.pdf(q, a, b), 0, 1, epsabs=0
    )
    shared = (special.gammaln(counts + shapes) - special.gammaln(shapes) - special.gammaln(counts + 1)).sum()
    kernel = compute_block_likelihood(
        np.array([[counts.sum()]], float), np.array([[shapes.sum()]]), np.array([a]), np.array([b])
    )
    assert kernel.item() + shared == pytest.approx(np.log(value), abs=1e-5)


def test_center_is_integrated_out():
    sums = SubtypeSums(np.array([[40.0], [75.0], [52.0]]), np.array([[100.0], [110.0], [120.0]]), np.array([3.0]))
    odds = np.geomspace(1e-3, 1e2, 4001)

    def compute_log_marginal(labels, scale):
        a, b = (1 + 1 / odds) / scale**2, (1 + odds) / scale**2
        blocks = [(sums.total[labels == k].sum(), 3 * sums.exposure[labels == k].sum()) for k in np.unique(labels)]
        return special.logsumexp(sum(special.betaln(a + n, b + s) - special.betaln(a, b) for s, n in blocks))

    null, *others = enumerate_patterns(3).labels
    exact = [
        compute_log_marginal(labels, scale) - compute_log_marginal(null, scale)
        for labels, scale in product(others, patterns.EFFECT_SCALES)
    ]
    errors = np.abs(patterns.compute_log_bayes_factors(sums, enumerate_patterns(3))[0, 1:] - exact).reshape(4, -1)
    assert errors[:, :2].max() < 0.06
    assert errors.max() < 0.5  # the widest prior is far from normal


def test_null_genes_have_a_mean_bayes_factor_of_one():
    factors = patterns.compute_log_bayes_factors(simulate_null_sums(100_000, [40, 60, 30]), enumerate_patterns(3))
    np.testing.assert_allclose(np.exp(factors[:, 1 :: len(patterns.EFFECT_SCALES)]).mean(0), 1, atol=0.07)


def test_map_pattern_is_the_best_segmentation():
    rng, k = np.random.default_rng(0), 5
    size = np.repeat(rng.uniform(20, 200, (k, 1)), 30, 1)
    sums = SubtypeSums(rng.poisson(size * rng.lognormal(0, 0.5, size.shape)).astype(float), size, np.full(30, 4.0))
    labels_by_gene = relabel_blocks(patterns.find_map_patterns(sums))
    for g in range(30):
        odds, scale = sums.mean[g] / 4, patterns.EFFECT_SCALES[1]
        a, b = (1 + 1 / odds) / scale**2, (1 + odds) / scale**2
        scores = {}
        for cuts in product((0, 1), repeat=k - 1):
            labels = np.cumsum([0, *cuts])[np.argsort(np.argsort(sums.subtype_means[:, g]))]
            terms = special.betaln(a + 4 * np.bincount(labels, size[:, g]), b + np.bincount(labels, sums.total[:, g]))
            scores[tuple(relabel_blocks(labels[None])[0])] = (terms - special.betaln(a, b) - np.log(k)).sum()
        assert tuple(labels_by_gene[g]) == max(scores, key=scores.get)


def test_candidates_include_frequent_patterns_and_exclude_singletons():
    sums = simulate_null_sums(300, [500] * 8)
    sums.total[[1, 4, 6], :20] *= 4
    sums.total[[0, 2, 7], 20] *= 4
    tree = Tree(np.array([[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11], [12, 13]]))
    labels = {tuple(row) for row in patterns.select_candidate_patterns(sums, tree).labels}
    assert (0, 1, 0, 0, 1, 0, 1, 0) in labels
    assert (0, 1, 0, 1, 1, 1, 1, 0) not in labels


def test_weights_recover_pattern_frequencies():
    sums = simulate_null_sums(4000, [300] * 3)
    mean = 0.5 * np.random.default_rng(1).lognormal(0, 0.6 * np.sqrt(2), 800)
    sums.total[2, :800] = simulate_null_sums(800, [300], mean=mean, seed=1).total[0]
    fit = patterns.fit_centered_patterns(sums, enumerate_patterns(3), Executor())
    np.testing.assert_allclose(
        np.bincount(fit.pattern, fit.weights), [0.82, 0.18, 0, 0, 0], atol=0.02
    )  # the prior favors the null
    assert (fit.find_best_patterns()[:800][mean > 1] == 1).mean() > 0.98
