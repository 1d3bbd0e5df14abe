"""Shared by the differential distribution benchmarks: timing, error rates, tables, peers and files of counts."""

import resource
import sys
import time

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scanpy as sc
from joblib import Parallel, delayed
from scipy import sparse, stats

import sc_ddboost as sdd

TARGET_FDR, N_THREADS = 0.05, 2
#: edgeR tests the genes with at least `EDGER_MIN_COUNT` counts in at least `EDGER_MIN_SAMPLES` samples.
EDGER_MIN_COUNT, EDGER_MIN_SAMPLES = 3, 3


def time_call(function, *arguments, **options):
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def get_peak_memory():
    """Return the peak resident set size of this process, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def compute_rates(is_called, is_true):
    """Return the true positive rate and the false discovery proportion."""
    is_called, is_true = np.asarray(is_called, bool), np.asarray(is_true, bool)
    return (is_called & is_true).sum() / max(is_true.sum(), 1), (is_called & ~is_true).sum() / max(is_called.sum(), 1)


def print_table(rows, columns=None):
    """Print dictionaries as a Markdown table, each as it arrives. `columns` defaults to the keys of the first."""
    for index, row in enumerate(rows):
        if index == 0:
            columns = list(columns or row)
            print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        print(f"| {' | '.join(str(row.get(column, '')) for column in columns)} |", flush=True)


def log_normalize(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)


def run_illico(adata):
    """Normalize in place, and compare each `condition` with ``control`` by illico's Wilcoxon test."""
    from illico import asymptotic_wilcoxon

    log_normalize(adata)
    asymptotic_wilcoxon(adata, is_log1p=True, group_keys="condition", reference="control", n_threads=N_THREADS)


def aggregate_pseudobulk(matrix, keys):
    """Sum the rows of `matrix` by the distinct rows of the data frame `keys`. Return the sums and those rows."""
    codes, levels = pd.MultiIndex.from_frame(keys).factorize(sort=True)
    indicator = sparse.csr_array((np.ones(len(codes), np.float32), (codes, np.arange(len(codes)))))
    return (indicator @ sparse.csr_array(matrix)).toarray().astype(float), levels.to_frame(False, list(keys))


def select_signs(p_values, effects):
    """Return the sign of each effect that is significant by Benjamini-Hochberg, and 0 for the others."""
    return np.sign(effects) * (stats.false_discovery_control(np.nan_to_num(p_values, nan=1)) <= TARGET_FDR)


def run_edger(pseudobulk, design_matrix):
    """Return signed calls for the last column of `design_matrix`: TMM, then edgeR's quasi-likelihood F-test."""
    import edgepython

    is_tested = np.count_nonzero(pseudobulk >= EDGER_MIN_COUNT, axis=0) >= EDGER_MIN_SAMPLES
    libraries = edgepython.calc_norm_factors(edgepython.make_dgelist(counts=pseudobulk.T[is_tested]))
    fit = edgepython.glm_ql_fit(libraries, design_matrix)
    tests = edgepython.glm_ql_ftest(fit, coef=design_matrix.shape[1] - 1)["table"]
    signs = np.zeros(len(is_tested))
    signs[is_tested] = select_signs(tests["PValue"].to_numpy(), tests["logFC"].to_numpy())
    return signs


def write_simulation(path, n_cells, n_genes, *, n_blocks=1, **options):
    """Write `datasets.simulate_dd` to an .h5ad file in `n_blocks` blocks, so that it need not fit in memory.

    The simulator draws the genes' parameters before any cell. Blocks with one seed and different numbers of cells
    therefore share the ground truth, and differ in their cells and donors. `n_donors` is per block.
    """
    offsets = (2 * np.arange(n_blocks) - n_blocks + 1) * max(n_cells // n_blocks // 1000, 1)
    blocks = Parallel(N_THREADS, prefer="threads", return_as="generator", pre_dispatch="n_jobs", batch_size=1)(
        delayed(sdd.datasets.simulate_dd)(n_cells // n_blocks + offset, n_genes, **options) for offset in offsets
    )
    incomplete_path, tables = path.with_suffix(".incomplete"), []
    with h5py.File(incomplete_path, "w") as file:
        for index, block in enumerate(blocks):
            if index == 0:
                block.X.indptr, var = block.X.indptr.astype(np.int64), block.var
                ad.io.write_elem(file, "/", ad.AnnData(block.X, var=var))
            elif block.var.equals(var):
                ad.io.sparse_dataset(file["X"]).append(block.X)
            else:
                raise RuntimeError("The ground truth of `simulate_dd` depends on `n_cells`; use `n_blocks=1`.")
            if "donor" in block.obs:
                block.obs["donor"] = block.obs["donor"].astype(str) + f"_{index}"
            tables.append(block.obs.drop(columns="size_factor"))
        ad.io.write_elem(file, "obs", pd.concat(tables, ignore_index=True).astype("category").rename(index=str))
    incomplete_path.replace(path)
