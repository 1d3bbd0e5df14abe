"""The subset recursions against the paper's formulas, summed over every partition."""

import json
from itertools import product

import numpy as np
import pytest
from scipy.special import factorial, gammaln, logsumexp, softmax
from scipy.stats import dirichlet_multinomial

from sc_ddboost._dd import double_dirichlet as ddm
from sc_ddboost._dd.partitions import Patterns, Tree, collect_unique_patterns, enumerate_patterns


def list_blocks(labels):
    return [np.flatnonzero(labels == b) for b in np.unique(labels)]


def compute_paper_log_predictive(labels, counts):
    """Log of Property 4 for each condition times Property 5, as printed."""
    blocks = list_blocks(labels)
    within = sum(
        dirichlet_multinomial.logpmf(t[b], np.ones(len(b)), t[b].sum()) for t in counts for b in blocks if t[b].sum()
    )
    totals = np.array([[t[b].sum() for b in blocks] for t in counts])
    beta = np.array([2.0 * len(b) for b in blocks])
    between = gammaln(totals.sum(1) + 1).sum() - gammaln(totals + 1).sum() + gammaln(beta.sum()) - gammaln(beta).sum()
    return within + between + gammaln(beta + totals.sum(0)).sum() - gammaln(totals.sum() + beta.sum())


def compute_predictive(labels, counts):
    """The package's probability of the counts: its block terms are relative to no change."""
    counts = np.asarray(counts)
    terms = ddm.compute_block_terms(np.array([labels == b for b in np.unique(labels)]), counts.astype(float))
    return np.exp(terms.sum() + compute_paper_log_predictive(np.arange(len(labels)), counts))


def is_refinement(fine, coarse):
    return all(len(set(coarse[block])) == 1 for block in list_blocks(fine))


def enumerate_posterior(counts, log_prior):
    partitions = enumerate_patterns(counts.shape[1]).labels
    prior = np.array([log_prior(labels) for labels in partitions])
    joint = prior - logsumexp(prior) + [compute_paper_log_predictive(labels, counts) for labels in partitions]
    prob_unchanged = [
        sum(w for w, fine in zip(softmax(joint), partitions, strict=True) if is_refinement(fine, pi))
        for pi in partitions
    ]
    return logsumexp(joint) - compute_paper_log_predictive(partitions[-1], counts), prob_unchanged


def assert_agrees(component, expected):
    assert component.log_evidence == pytest.approx(expected[0], abs=1e-8)
    np.testing.assert_allclose(component.prob_pattern_unchanged, expected[1], rtol=1e-7, atol=1e-12)
    assert component.prob_unchanged == pytest.approx(expected[1][-1], rel=1e-7)


@pytest.fixture(params=range(3))
def counts(request):
    return np.random.default_rng(request.param).poisson(np.random.default_rng(request.param).gamma(3, 8, (2, 5)))


def test_partition_counts_are_bell_numbers():
    assert [len(enumerate_patterns(k).labels) for k in range(1, 8)] == [1, 2, 5, 15, 52, 203, 877]


def test_uniform_prior_is_equation_10(counts):
    assert_agrees(
        ddm.compute_uniform_posterior(counts.astype(float), enumerate_patterns(5)),
        enumerate_posterior(counts, lambda _: 0.0),
    )


def test_ewens_prior(counts):
    def compute_log_prior(labels):
        return sum(np.log(0.3 * factorial(len(block) - 1)) for block in list_blocks(labels))

    assert_agrees(
        ddm.compute_exact_posterior(counts.astype(float), enumerate_patterns(5), ddm.compute_ewens_prior(0.3, 5)),
        enumerate_posterior(counts, compute_log_prior),
    )


def test_clade_prior(counts):
    tree = Tree(np.array([[0, 3], [1, 2], [5, 4], [6, 7]]))
    clades = [{0}, {1}, {2}, {3}, {4}, {0, 3}, {1, 2}, {0, 3, 4}, {0, 1, 2, 3, 4}]

    def prior(labels):
        return 0.0 if all(set(block) in clades for block in list_blocks(labels)) else -np.inf

    assert_agrees(
        ddm.compute_clade_posterior(counts.astype(float), enumerate_patterns(5), tree),
        enumerate_posterior(counts, prior),
    )


@pytest.mark.parametrize("mass", [0.1, 20.0])
def test_sampler_matches_the_recursion(mass):
    counts = np.array([[200, 100, 150, 80, 60, 300, 120, 90], [100, 200, 155, 78, 90, 260, 125, 92]], float)
    patterns = Patterns(enumerate_patterns(8).labels[::37])
    exact = ddm.compute_exact_posterior(counts, patterns, ddm.compute_ewens_prior(mass, 8))
    sampled = ddm.sample_posterior(counts, patterns, mass, np.random.default_rng(0))
    assert sampled.log_evidence == pytest.approx(exact.log_evidence, abs=0.7)
    np.testing.assert_allclose(sampled.prob_pattern_unchanged, exact.prob_pattern_unchanged, atol=0.15)


def test_stored_r_output(fixtures):
    for case in json.loads((fixtures / "r_double_dirichlet.json").read_text()):
        counts, partitions = np.array([case["t1"], case["t2"]]), np.array(case["partitions"]) - 1
        weights = np.array([compute_predictive(labels, counts) for labels in partitions])
        np.testing.assert_allclose(weights / weights.sum(), case["omega_post"], rtol=1e-6, atol=1e-12)
        np.testing.assert_allclose(
            ddm.compute_uniform_posterior(counts.astype(float), Patterns(partitions)).prob_pattern_unchanged,
            case["p_A"],
            rtol=1e-6,
        )


ONE_CELL, NO_CELL = np.eye(3, dtype=int), np.zeros(3, int)


@pytest.mark.parametrize("labels", enumerate_patterns(3).labels)
def test_property_1_conditions_are_independent_under_the_single_block_alone(labels):
    joint = compute_predictive(labels, [ONE_CELL[0], ONE_CELL[0]])
    product_of_marginals = compute_predictive(labels, [ONE_CELL[0], NO_CELL]) * compute_predictive(
        labels, [NO_CELL, ONE_CELL[0]]
    )
    assert np.isclose(joint, product_of_marginals) == (labels.max() == 0)


@pytest.mark.parametrize("labels", enumerate_patterns(3).labels)
def test_property_2_marginal_means(labels):
    sizes = np.bincount(labels)[labels]
    means = [compute_predictive(labels, [cell, NO_CELL]) for cell in ONE_CELL]
    np.testing.assert_allclose(means, 1 / sizes * (2 * sizes) / 6)


def test_property_3_independence_given_the_block_totals():
    labels = np.array([0, 0, 1])
    table = np.array([[compute_predictive(labels, [[i, 4 - i, 2], [j, 3 - j, 5]]) for j in range(4)] for i in range(5)])
    np.testing.assert_allclose(table * table.sum(), np.outer(table.sum(1), table.sum(0)))


@pytest.mark.parametrize("labels", enumerate_patterns(3).labels)
def test_properties_4_and_5_give_a_distribution(labels):
    def list_compositions(n):
        return [t for t in product(range(n + 1), repeat=3) if sum(t) == n]

    assert sum(
        compute_predictive(labels, pair) for pair in product(list_compositions(2), list_compositions(3))
    ) == pytest.approx(1)


def test_theorem_3_weights_are_those_of_the_prior_given_the_counts():
    rng, counts, n = np.random.default_rng(0), np.array([[5, 1, 2], [1, 4, 2]]), 200_000
    likelihoods = []
    for labels in enumerate_patterns(3).labels:
        blocks, proportions = list_blocks(labels), np.empty((2, n, 3))
        totals = rng.dirichlet([2 * len(block) for block in blocks], n)
        for total, block in zip(totals.T, blocks, strict=True):
            proportions[..., block] = total[:, None] * rng.dirichlet(np.ones(len(block)), (2, n))
        likelihoods.append((proportions ** counts[:, None]).prod((0, 2)).mean())
    weights = np.array([compute_predictive(labels, counts) for labels in enumerate_patterns(3).labels])
    np.testing.assert_allclose(weights / weights.sum(), np.array(likelihoods) / sum(likelihoods), rtol=0.05)


def test_theorem_4_posterior_concentrates_on_the_finest_true_partition():
    proportions, truth = np.array([[0.3, 0.1, 0.35, 0.25], [0.1, 0.3, 0.35, 0.25]]), Patterns(np.array([[0, 0, 1, 2]]))
    prob_unchanged = [
        ddm.compute_uniform_posterior(n * proportions, truth).prob_pattern_unchanged[0] for n in (1e2, 1e4, 1e6, 1e8)
    ]
    assert prob_unchanged == sorted(prob_unchanged)
    assert prob_unchanged[-1] > 0.999


def test_false_positive_rate_for_equal_multinomials():
    rng, patterns, tree = np.random.default_rng(0), enumerate_patterns(4), Tree(np.array([[0, 1], [2, 3], [4, 5]]))
    draws = (rng.multinomial(1000, rng.dirichlet(np.full(4, 5.0)), 2).astype(float) for _ in range(300))
    assert (
        np.mean(
            [ddm.compute_mixture_posterior(counts, patterns, tree, 0.1, 0).prob_unchanged < 0.1 for counts in draws]
        )
        < 0.03
    )


@pytest.mark.parametrize("n_subtypes", [1, 4, ddm.MAX_EXACT_SUBTYPES + 1])
def test_a_batch_of_contrasts_equals_separate_fits(n_subtypes):
    rng = np.random.default_rng(0)
    counts, tree = rng.poisson(30, (3, 2, n_subtypes)) * 1.0, Tree.from_profiles(rng.normal(size=(n_subtypes, 20)))
    patterns = collect_unique_patterns(tree.clades)
    batch = ddm.compute_mixture_posterior(counts, patterns, tree, 0.1, 0)
    for index, rows in enumerate(counts):
        for name, expected in vars(ddm.compute_mixture_posterior(rows, patterns, tree, 0.1, 0)).items():
            np.testing.assert_allclose(getattr(batch, name)[index], expected, atol=1e-10)
