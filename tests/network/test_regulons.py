"""Regulons of a prior network: activity, the test against rewiring, and new targets."""

import os
from pathlib import Path

import decoupler as dc
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import sc_ddboost as sdd
from sc_ddboost._network import regulons

N_ACTIVE, N_FACTORS, REGULON_SIZE, N_KNOWN = 3, 30, 16, 12


@pytest.fixture(scope="module")
def study(sample_counts):
    """Unmeasured factors F0, F1, ... with 16 targets each, of which the prior has 12. F0 is higher in treated cells."""
    rng = np.random.default_rng(0)
    is_treated = np.arange(2000) % 2 == 1
    activities = rng.normal(size=(2000, N_FACTORS)) * (np.arange(N_FACTORS) < N_ACTIVE)
    activities[:, 0] += 1.5 * is_treated
    factor, position = np.divmod(np.arange(N_FACTORS * REGULON_SIZE), REGULON_SIZE)
    sign = np.where(position == 0, -1, 1)
    latent = 0.35 * activities[:, factor] * sign + rng.normal(0, 0.4, (2000, len(factor)))
    adata = sample_counts(latent, rng, condition=np.where(is_treated, "treated", "control"))
    truth = pd.DataFrame({"source": [f"F{index}" for index in factor], "target": adata.var_names, "weight": sign})
    prior = truth[position < N_KNOWN]
    sdd.tl.schirm_network(adata, prior=prior, covariates="condition")
    return adata, prior, truth, activities


def test_active_regulons_are_found_without_their_mrna(study):
    adata, *_ = study
    table = sdd.get.regulons(adata)
    assert set(table.index[table["prob"] > 0.5]) == set(sdd.get.regulons(adata, fdr=0.05).index) == {"F0", "F1", "F2"}
    assert (table["n_targets"] == N_KNOWN).all()
    assert table["coherence"][N_ACTIVE:].to_numpy() == pytest.approx(1, abs=0.15)
    assert sdd.get.network(adata).empty


def test_activities_follow_the_truth_and_retain_the_condition(study):
    adata, _, _, truth = study
    activities, is_treated = adata.obsm["schirm_network_activity"], adata.obs["condition"] == "treated"
    assert all(np.corrcoef(activities[f"F{index}"], truth[:, index])[0, 1] > 0.8 for index in range(N_ACTIVE))
    by_condition = activities.groupby(is_treated)
    assert by_condition.std().to_numpy() == pytest.approx(1, abs=0.2)
    difference = by_condition.mean().diff().iloc[1]
    assert difference["F0"] == pytest.approx(1.3, abs=0.25)
    assert difference.drop("F0").abs().max() < 0.25


def test_edges_are_the_known_and_the_held_out_targets(study):
    adata, prior, truth, _ = study
    edges = sdd.get.network(adata, kind="regulon", fdr=0.05).query("prob > 0.5")
    found = edges.merge(truth, left_on=["regulator", "target"], right_on=["source", "target"])
    assert len(edges) == len(found) == N_ACTIVE * REGULON_SIZE
    assert (np.sign(found["mean"]) == found["weight"]).all()
    assert (found["prior_weight"] == found["weight"] * found["target"].isin(prior["target"])).all()
    # A known target's own term is excluded, so it scores no higher than a new one.
    by_status = found["correlation"].abs().groupby(found["prior_weight"] == 0).mean()
    assert by_status[False] == pytest.approx(by_status[True], abs=0.04)


def test_a_rewired_prior_gives_no_active_regulon_and_no_edge(study):
    adata, prior, *_ = study
    rewired = prior.assign(source=np.random.default_rng(0).permutation(prior["source"]))
    result = sdd.tl.schirm_network(adata, prior=rewired, covariates="condition", copy=True)
    assert sdd.get.regulons(result, fdr=0.05).empty
    assert sdd.get.network(result, kind="regulon", fdr=0.05).empty


def test_the_order_and_overall_scale_of_the_prior_do_not_matter(study):
    adata, prior, *_ = study
    shuffled = pd.concat([prior, prior[:5]]).sample(frac=1, random_state=0).astype({"source": "category"})
    result = sdd.tl.schirm_network(adata, prior=shuffled.eval("weight = 4 * weight"), covariates="condition", copy=True)
    pd.testing.assert_frame_equal(sdd.get.regulons(result), sdd.get.regulons(adata), atol=1e-4)


def test_regulators_are_ranked_by_their_regulons(study, warnings):
    adata, _, truth, _ = study
    table = sdd.get.regulators(adata, truth.query("source == 'F1'")["target"])
    assert list(table.index[table["is_specific"]]) == [table.index[0]] == ["F1"]
    assert not warnings


def test_activities_agree_with_decoupler_and_edges_are_its_input(study):
    adata, prior, *_ = study
    logged = np.log1p(adata.to_df().div(adata.obs["size_factor"], axis=0))
    learned = sdd.get.network(adata, kind="regulon", fdr=0.05).rename(columns={"regulator": "source", "mean": "weight"})
    for net in (prior, learned):
        scores, _ = dc.mt.ulm(logged, net)
        assert scores["F1"].corr(adata.obsm["schirm_network_activity"]["F1"]) > 0.9


def test_rewiring_matches_random_draws_of_edges():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(40, 3))
    covariance = (factors @ factors.T + np.eye(40)).astype(np.float32)
    edges = sparse.random_array((30, 40), density=0.2, rng=rng, format="csr", dtype=np.float32)
    null = regulons._rewire_regulons(
        covariance, edges.indices, edges.data, np.array([4, 15]), np.array([900, 600]), rng
    )
    for size, draws in zip((4, 15), null.T, strict=True):
        expected = []
        for _ in range(600):
            order = rng.permutation(edges.nnz)
            selected = order[np.sort(np.unique(edges.indices[order], return_index=True)[1])[:size]]
            block, weights = covariance[np.ix_(*[edges.indices[selected]] * 2)], edges.data[selected]
            expected.append(weights @ block @ weights / (weights**2 @ np.diag(block)))
        assert stats.ks_2samp(draws[~np.isnan(draws)], expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("modify", "error", "message"),
    [
        (lambda prior: "collectri", TypeError, "must be a DataFrame"),
        (lambda prior: prior.rename(columns={"source": "tf"}), ValueError, "'source' and 'target'.*'tf'"),
        (lambda prior: prior.assign(weight="up"), ValueError, "finite numbers"),
        (lambda prior: prior.assign(weight=0), ValueError, "no edge"),
        (lambda prior: prior.assign(target=None), ValueError, "missing values"),
        (lambda prior: pd.concat([prior, prior.eval("weight = -weight")]), ValueError, "several weights"),
        (lambda prior: prior.assign(target=prior["target"].str.upper()), ValueError, "for this organism"),
        (lambda prior: None, ValueError, "Pass `regulators`"),
    ],
)
def test_an_invalid_prior_raises_without_mutation(small, small_prior, modify, error, message):
    with pytest.raises(error, match=message):
        sdd.tl.schirm_network(small, prior=modify(small_prior))
    assert not small.uns
    assert not small.obsm


def test_a_prior_with_one_unweighted_regulon_gives_an_activity_and_no_claim(small):
    small.obs.loc[small.obs_names[:3], "cell_type"] = np.nan
    prior = pd.DataFrame({"source": "A/B", "target": small.var_names[10:20]})
    sdd.tl.schirm_network(small, prior=prior, covariates="cell_type")
    assert list(small.obsm["schirm_network_activity"]["A_B"].isna()) == [True] * 3 + [False] * 1197
    assert sdd.get.regulons(small).loc["A/B", "fdr"] > 0.5
    sdd.tl.schirm_network(small, "r0")
    assert not small.obsm


def test_interferon_factors_explain_the_induced_genes(real_data):
    adata = real_data("kang_pbmc")
    path = Path(os.environ["SC_DDBOOST_DATA"]) / "collectri.csv.gz"
    if not path.is_file():
        pytest.skip("collectri.csv.gz is not in SC_DDBOOST_DATA")
    prior = pd.read_csv(path).rename(columns={"regulator": "source", "sign": "weight"})
    adata = adata[:, np.argsort(-np.ravel(adata.X.sum(0)))[:2000]].copy()
    factors = prior["source"].drop_duplicates()
    factors = factors[factors.str.match("STAT|IRF|REL|NFKB|JUN|FOS|CRE|MYC|HSF|RFX|ATF|KLF")]
    sdd.tl.schirm_network(adata, factors, prior=prior, covariates=["condition", "cell_type"])
    means = adata.to_df().groupby(adata.obs["condition"]).mean()
    top = sdd.get.regulators(adata, means.columns[means.loc["stim"] > 3 * means.loc["ctrl"]]).head(4)
    assert top.index.str.match("STAT|IRF").all()
    assert top["is_specific"].all()
