"""`model="paper"` against stored outputs of the R package, and against Algorithm 1 written out."""

import anndata as ad
import kmedoids
import numpy as np
import pytest
from scipy import special
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import sc_ddboost as sdd
from sc_ddboost._core.executor import Executor
from sc_ddboost._dd import double_dirichlet
from sc_ddboost._dd.partitions import enumerate_patterns
from sc_ddboost._subtypes import medoids
from sc_ddboost._subtypes import published_distance as modal


@pytest.fixture
def r_adata(fixtures):
    adata = ad.read_h5ad(fixtures / "r_small.h5ad")
    adata.obs["one"] = 1.0
    return adata


def to_dense(matrix):
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, float)


def fit_published_model(adata, **options):
    return sdd.tl.ddboost(adata, "condition", model="paper", size_factor_key="one", copy=True, **options)


def test_modal_clustering(r_adata):
    stored = to_dense(r_adata.layers["r_modal"])
    np.testing.assert_array_equal(modal.compute_modal_labels(to_dense(r_adata.X), Executor()), stored - stored.min(0))


def test_distance(r_adata):
    np.testing.assert_allclose(
        modal.compute_published_distance(to_dense(r_adata.X), Executor(2)),
        to_dense(r_adata.obsp["r_distance"]),
        atol=1e-12,
    )


def test_validity_score(r_adata):
    distance = to_dense(r_adata.obsp["r_distance"])
    np.testing.assert_allclose(
        [medoids.compute_validity_score(distance, k) for k in range(2, 10)], r_adata.uns["r_validity"], rtol=1e-6
    )


def test_subtypes_and_probabilities(r_adata):
    result = fit_published_model(r_adata)
    assert adjusted_rand_score(result.obs["ddboost_subtype"], r_adata.obs["r_subtype"]) == 1
    assert (result.var["ddboost_prob"] - r_adata.var["r_prob_randomised"]).abs().mean() < 0.04
    assert result.uns["ddboost"]["params"]["n_draws"] == 50
    assert (
        fit_published_model(r_adata, subtype_key="r_subtype").var["ddboost_prob"] - r_adata.var["r_prob"]
    ).abs().mean() < 0.05


def test_algorithm_1_by_brute_force(r_adata):
    r_adata = r_adata[r_adata.obs["r_subtype"].isin(["1", "3", "4", "7"])].copy()
    r_adata = r_adata[:, to_dense(r_adata.X).any(0)].copy()
    x, z = to_dense(r_adata.X), r_adata.obs["r_subtype"].cat.codes.to_numpy()
    q = x.mean(0) / np.mean([x[z == k].var(0) for k in range(4)], 0)
    q[q >= 1] = 0.99
    size, partitions = x.mean(0) * q / (1 - q), enumerate_patterns(4)

    def compute_block_term(cells):
        return special.betaln(0.4 + size * cells.sum(), 2 + x[cells].sum(0)) - special.betaln(0.4, 2)

    log_likelihood = np.array([sum(compute_block_term(pi[z] == b) for b in set(pi)) for pi in partitions.labels]).T
    weights = np.ones(15)
    for _ in range(20):
        weights = special.softmax(log_likelihood + np.log(weights), 1).mean(0)
    counts = np.array(
        [np.bincount(z[r_adata.obs["condition"] == level], minlength=4) for level in r_adata.obs["condition"].unique()]
    )
    equivalent = (
        special.softmax(log_likelihood + np.log(weights), 1)
        @ double_dirichlet.compute_uniform_posterior(1.0 * counts, partitions).prob_pattern_unchanged
    )
    np.testing.assert_allclose(
        fit_published_model(r_adata, subtype_key="r_subtype").var["ddboost_prob"], 1 - equivalent, atol=1e-4
    )


def test_random_weights_have_unit_mean_and_the_fitted_shape():
    rng = np.random.default_rng(0)
    weights = 1 / medoids.randomize_distances(np.ones((2000, 2000)), 40, rng)[np.triu_indices(2000, 1)]
    assert (weights.mean(), 1 / weights.var()) == pytest.approx((1, 40), rel=0.1)
    distance = np.triu(rng.gamma(12, size=(200, 200)) / rng.gamma(8, size=(200, 200)), 1)
    assert medoids.fit_weight_shape(distance + distance.T) == pytest.approx(20, rel=0.15)


@pytest.mark.parametrize("model", ["paper", "full"])
@pytest.mark.parametrize(
    "clusterer", [kmedoids.KMedoids(3), AgglomerativeClustering(3, metric="precomputed", linkage="complete")]
)
def test_estimators_replace_medoids(r_adata, clusterer, model):
    sdd.tl.subtypes(r_adata, model=model, clusterer=clusterer)
    assert len(r_adata.obs["ddboost_subtype"].cat.categories) == 3
    sdd.tl.subtypes(r_adata, model=model, clusterer=clusterer, n_subtypes=4)
    assert len(r_adata.obs["ddboost_subtype"].cat.categories) == 4
    assert clusterer.n_clusters == 3
    assert not hasattr(clusterer, "labels_")


def test_a_stored_distance_gives_the_same_subtypes(r_adata):
    sdd.tl.subtypes(r_adata, model="paper", use_rep="r_distance")
    assert adjusted_rand_score(r_adata.obs["ddboost_subtype"], r_adata.obs["r_subtype"]) == 1
