"""Results do not depend on how the groups are batched, or on where they are fitted."""

import os
from functools import partial

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import sc_ddboost as sdd
from sc_ddboost._dd import pipeline


def fit_tables(n_donors=None):
    adata = sdd.datasets.simulate_dd(1500, 150, n_subtypes=3, n_groups=4, depth=600, n_donors=n_donors)
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype", sample_key="donor" if n_donors else False)
    genes = sdd.get.dd_genes(adata).set_index("group", append=True).sort_index()
    effects = sdd.get.subtype_effects(adata).set_index(["group", "subtype", "gene"]).sort_index()
    return genes, effects, sdd.get.composition(adata), adata.obs


def assert_tables_equal(actual, expected):
    for pair in zip(actual, expected, strict=True):
        # A cumulative FDR jumps where rounding breaks a tie between the genes' own error rates.
        cumulative = list(pair[0].filter(like="fdr"))
        pd.testing.assert_frame_equal(*(table.drop(columns=cumulative) for table in pair), rtol=1e-5, atol=1e-6)
        pd.testing.assert_frame_equal(*(table[cumulative] for table in pair), rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("n_donors", [None, 2])
@pytest.mark.parametrize("batch_entries", [1, 9000])
def test_results_do_not_depend_on_the_batch_size(monkeypatch, n_donors, batch_entries):
    expected, passes, sum_pseudobulk = fit_tables(n_donors), [], pipeline.sum_pseudobulk
    monkeypatch.setattr(pipeline, "BATCH_ENTRIES", batch_entries)
    monkeypatch.setattr(pipeline, "sum_pseudobulk", lambda *args: passes.append(args) or sum_pseudobulk(*args))
    assert_tables_equal(fit_tables(n_donors), expected)
    assert len(passes) > 1


def test_a_dask_cluster_gives_the_local_results_even_if_a_worker_dies(monkeypatch, tmp_path):
    expected, parent_id = fit_tables(), os.getpid()

    def fit_on_worker(directory, *args):
        from sc_ddboost._dd.pipeline import _fit_comparison

        assert os.getpid() != parent_id
        if (directory / "exit").exists():
            (directory / "exit").unlink()
            os._exit(1)
        (directory / f"worker_{os.getpid()}").touch()
        return _fit_comparison(*args)

    monkeypatch.setattr(pipeline, "_fit_comparison", partial(fit_on_worker, tmp_path))
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster):
        assert_tables_equal(fit_tables(), expected)
        (tmp_path / "exit").touch()
        assert_tables_equal(fit_tables(), expected)
    assert len(list(tmp_path.glob("worker_*"))) == 2
