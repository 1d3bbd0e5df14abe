import numpy as np

from sc_ddboost._stats.fdr import compute_cumulative_fdr, select_significant_genes


def test_cumulative_fdr_is_the_running_mean_and_keeps_ties_together():
    actual = compute_cumulative_fdr(np.array([0.3, np.nan, 0.0, 0.1, 0.1]))
    np.testing.assert_allclose(actual, [0.125, np.nan, 0, 0.2 / 3, 0.2 / 3])


def test_a_likely_null_gene_is_not_significant_at_any_cumulative_fdr():
    local_fdr = np.array([0.0] * 99 + [0.6])
    np.testing.assert_array_equal(select_significant_genes(local_fdr, target_fdr=0.05), local_fdr == 0)
