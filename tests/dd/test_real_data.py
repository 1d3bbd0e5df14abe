"""Random splits, held-out replication and known biology in public data."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import sc_ddboost as sdd
from sc_ddboost._dd.programs import CellPrograms


def select_subset(adata, query, n_genes):
    """Keep the cells of `query`, and the genes that most of them express."""
    adata = adata[adata.obs.eval(query).to_numpy(bool)]
    genes = np.argsort(-sparse.csr_array(adata.X).count_nonzero(0), kind="stable")[:n_genes]
    return adata[:, np.sort(genes)].copy()


def sample_cells(strata, n_cells, rng):
    """Return a mask of at most `n_cells` random cells in each stratum."""
    return pd.Series(rng.random(len(strata))).groupby(np.asarray(strata)).rank().to_numpy() <= n_cells


@pytest.mark.parametrize("depth", [1.0, 0.4])
@pytest.mark.parametrize("unit", ["counts", "TPM"])
@pytest.mark.parametrize("name", ["buettner_cellcycle", "zhao_glioblastoma"])
def test_random_splits_of_cells(real_data, call_genes, thin_counts, name, unit, depth):
    adata, rng = real_data(name), np.random.default_rng(0)
    adata.obs = pd.DataFrame({"condition": rng.random(adata.n_obs) < 0.4}, index=adata.obs_names)
    adata = thin_counts(adata, adata.obs["condition"], depth)
    adata = adata[adata.X.any(1)].copy()
    if unit == "TPM":
        rates = adata.X / rng.lognormal(7, 0.7, adata.n_vars)
        adata.X = rates / rates.sum(1, keepdims=True) * 1e6
    assert call_genes(adata, subtype_key=None, n_draws=2, require_direction=False).sum() <= 2


def split_donors(cohort, seed):
    """Assign 6 or 8 random donors, with up to 300 cells each, to two conditions."""
    rng = np.random.default_rng(seed)
    donors = rng.permutation(cohort.obs["donor"].unique())[: 6 + seed % 2 * 2]
    subset = cohort[cohort.obs["donor"].isin(donors) & sample_cells(cohort.obs["donor"], 300, rng)]
    obs = subset.obs[["donor", "cell_type"]].assign(condition=subset.obs["donor"].isin(donors[::2]))
    return ad.AnnData(subset.X, obs)


def test_the_variance_trend_over_programs_lowers_the_probabilities_of_random_splits(real_data, call_genes, monkeypatch):
    cohort, totals = select_subset(real_data("kang_full"), "condition == 'ctrl'", 1500), np.zeros(2)
    for index in range(2):
        for adata in (split_donors(cohort, seed) for seed in range(6)):
            call_genes(adata, sample_key="donor", subtype_key="cell_type")
            totals[index] += adata.var["ddboost_prob_expression"].nlargest(10).sum()
        monkeypatch.setattr(CellPrograms, "variance_trend", 1.0)
    assert totals[0] < totals[1]


def test_random_splits_of_donors(real_data, call_genes):
    """Under a complete null, the FDR is the probability of any call."""
    call_counts = []
    for name, query in [("litvinukova_heart", "chamber == 'ventricle'"), ("kang_full", "condition == 'ctrl'")]:
        cohort = select_subset(real_data(name), query, 1500)
        for adata in (split_donors(cohort, seed) for seed in range(6)):
            call_counts.append(call_genes(adata, sample_key="donor", subtype_key="cell_type").sum())
    assert np.count_nonzero(np.array(call_counts) > 2) <= stats.binom.ppf(0.95, len(call_counts), 0.05), call_counts
    assert sum(call_counts) < 50, call_counts


def test_targets_permuted_within_batches_give_few_calls(real_data):
    """Many samples have one or two cells, whose batch means a fit on the log scale underestimates."""
    adata, call_counts = real_data("jin_perturbseq"), []
    for rng in map(np.random.default_rng, range(4)):
        adata.obs["target"] = adata.obs.groupby("batch", observed=True)["target"].transform(rng.permutation)
        sdd.tl.ddboost(adata, "target", n_subtypes=1, covariates=["batch"])
        call_counts.append(sdd.get.dd_genes(adata).groupby("group", observed=True)["is_dd"].sum())
    assert np.median([(counts > 0).mean() for counts in call_counts]) < 0.15


def test_two_pairs_show_the_interferon_response(real_data, call_genes):
    cohort = select_subset(real_data("kang_full"), "cell_type == 'CD14 mono'", 2000)
    for donors in np.reshape(cohort.obs["donor"].unique(), (-1, 2)):
        adata = cohort[cohort.obs["donor"].isin(donors)].copy()
        assert call_genes(adata, sample_key="donor", subtype_key="cell_type").sum() > 500


def normalize_counts(x):
    """Divide by a library size in which highly expressed genes have less weight."""
    x = sparse.csr_array(x).toarray()
    return x / (x @ (1 / (2 + x.mean(0))))[:, None]


def compare_signs(adata, is_treated, is_discovery, normalized, call_genes):
    """Return +1 for each call whose sign the held-out cells share and -1 for the others, and all held-out signs."""
    means = [normalized[~is_discovery & (is_treated == level)].mean(0) + 1e-9 for level in (False, True)]
    log_ratio = np.log(means[1] / means[0])
    held_out_sign = np.sign(log_ratio - np.median(log_ratio[np.argsort(-sum(means))[: adata.n_vars // 4]]))
    obs = pd.DataFrame({"condition": np.where(is_treated, "treated", "control")}, adata.obs_names)
    discovery = ad.AnnData(adata.X[is_discovery], obs[is_discovery].copy())
    is_called = call_genes(discovery, subtype_key=None)
    return (np.sign(discovery.var["ddboost_log2fc"]) * held_out_sign)[is_called], held_out_sign


@pytest.mark.parametrize(
    ("name", "query", "treatment_query", "n_cells"),
    [
        ("kang_full", "cell_type == 'CD14 mono'", "condition == 'stim'", 30),
        pytest.param(
            "pbmc4k",
            "cell_type in ['CD4 T', 'CD8 T']",
            "cell_type == 'CD8 T'",
            80,
            marks=pytest.mark.xfail(reason="9% of the signs are opposite; seed 1 has 64 of 355."),
        ),
        ("litvinukova_heart", "cell_type == 'fibroblast'", "chamber == 'atrium'", 150),
    ],
)
def test_signs_replicate_in_held_out_cells(real_data, call_genes, name, query, treatment_query, n_cells):
    """A false call has the opposite sign half of the time, so agreeing less opposite signs bounds the true calls."""
    adata = select_subset(real_data(name), query, 3000)
    is_treated, normalized = adata.obs.eval(treatment_query).to_numpy(bool), normalize_counts(adata.X)
    agreements, wilcoxon_agreements = [], []
    for seed in range(8):
        is_discovery = sample_cells(is_treated, n_cells, np.random.default_rng(seed))
        agreement, held_out_sign = compare_signs(adata, is_treated, is_discovery, normalized, call_genes)
        agreements.extend(agreement)
        test = stats.mannwhitneyu(normalized[is_discovery & is_treated], normalized[is_discovery & ~is_treated])
        is_called = stats.false_discovery_control(np.nan_to_num(test.pvalue, nan=1)) <= 0.05
        wilcoxon_agreements.extend((np.sign(test.statistic - n_cells**2 / 2) * held_out_sign)[is_called])
    assert np.mean(np.array(agreements) < 0) <= 0.07
    assert sum(agreements) > 1.5 * sum(wilcoxon_agreements) > 0


def test_clusters_of_a_continuum_do_not_give_their_signs_to_all_genes(real_data, call_genes):
    """150 astrocytes per condition show hardly a change within clusters, whose means differ in most genes."""
    adata, agreements = select_subset(real_data("velmeshev_autism"), "cell_type == 'fibrous astrocyte'", 15_000), []
    is_treated, normalized = (adata.obs["condition"] == "ASD").to_numpy(), normalize_counts(adata.X)
    for seed in range(6):
        is_discovery = sample_cells(is_treated, 150, np.random.default_rng(seed))
        agreements.extend(compare_signs(adata, is_treated, is_discovery, normalized, call_genes)[0])
    assert len(agreements) > 100
    assert np.mean(np.array(agreements) < 0) <= 0.07


@pytest.mark.parametrize(
    ("name", "key", "sample_key", "group", "gene", "sign"),
    [
        ("kang_donors", "condition", "donor", None, "ISG15", 1),
        ("papalexi_crispr", "target", "replicate", "JAK2", "STAT1", -1),
    ],
)
def test_known_biology(real_data, name, key, sample_key, group, gene, sign):
    adata = real_data(name)
    sdd.tl.ddboost(adata, key, sample_key=sample_key)
    assert sign * sdd.get.dd_genes(adata, group=group, fdr=0.05).loc[gene, "log2fc"] > 0.7
