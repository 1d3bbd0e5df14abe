"""With `sample_key`, an edge or a change must be consistent across samples."""

import numpy as np
import pytest

import sc_ddboost as sdd

KINDS = ("coexpression", "direct")


def simulate_donors(sample_counts, donor, is_treated):
    """In treated cells, g0 to g3 each gain three targets in every donor, and g4 gains g40 in donor 0 alone."""
    rng = np.random.default_rng(0)
    latent = rng.normal(0, 0.6, (len(donor), 100))
    latent[:, 20:32] += 0.7 * np.repeat(latent[:, :4], 3, axis=1) * is_treated[:, None]
    latent[:, 40] += 1.2 * latent[:, 4] * (is_treated & (donor == 0))
    latent += rng.normal(0, 0.3, (donor.max() + 1, 100))[donor]
    return sample_counts(latent, rng, 4, donor=donor, condition=np.where(is_treated, "treated", "control"))


def fit_changed_targets(adata, **options):
    sdd.tl.schirm_network(
        adata, adata.var_names[:10], condition_key="condition", size_factor_key="size_factor", **options
    )
    return [
        set(sdd.get.network(adata, kind=kind, change_fdr=0.05).query("change_prob > 0.8")["target"]) for kind in KINDS
    ]


@pytest.mark.parametrize("is_paired", [False, True])
def test_an_edge_of_one_large_donor_is_not_a_change(sample_counts, is_paired):
    donor = np.repeat(np.arange(8), [2400, 600, 600, 600, 1000, 1000, 1000, 800]) % (4 if is_paired else 8)
    adata = simulate_donors(sample_counts, donor, np.arange(8000) < 4200)
    shared = {f"g{index}" for index in range(20, 32)}
    assert all("g40" in targets for targets in fit_changed_targets(adata))
    for targets in fit_changed_targets(adata, sample_key="donor"):
        assert targets <= shared
        assert len(targets) >= 6
    assert sdd.get.network(adata, fdr=0.05).query("target == 'g40' and prob > 0.8").empty


def test_more_samples_than_blocks_keep_their_power(sample_counts):
    donor = np.arange(6000) % 40
    adata = simulate_donors(sample_counts, donor, donor % 2 == 0)
    assert all(len(targets) == 12 for targets in fit_changed_targets(adata, sample_key="donor"))


def test_slopes_that_vary_between_donors_give_no_changes(sample_counts):
    rng = np.random.default_rng(0)
    donor, latent = np.arange(9000) % 6, rng.normal(0, 0.6, (9000, 150))
    latent[:, 10:110] += np.tile(latent[:, :10], 10) * rng.normal(0, 0.4, (6, 100))[donor]
    adata = sample_counts(latent, rng, 4, donor=donor, condition=np.where(donor < 3, "treated", "control"))
    assert min(map(len, fit_changed_targets(adata))) > 15
    assert max(map(len, fit_changed_targets(adata, sample_key="donor"))) <= 1


def test_random_splits_of_real_donors_give_no_changes(real_data):
    adata = real_data("velmeshev_autism")
    adata = adata[:, np.argsort(-np.ravel(adata.X.sum(0)))[:300]].copy()
    donors = adata.obs["donor"].cat.categories
    adata.obs["split"] = adata.obs["donor"].isin(np.random.default_rng(0).permutation(donors)[:11])
    sdd.tl.schirm_network(
        adata, adata.var_names[::6], covariates="cell_type", condition_key="split", sample_key="donor"
    )
    assert len(sdd.get.network(adata, fdr=0.05)) > 50
    assert all(sdd.get.network(adata, kind=kind, change_fdr=0.05).empty for kind in KINDS)
