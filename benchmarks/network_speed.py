"""Time and peak memory of a large network, on two threads, beside boosting on a few of its targets.

python benchmarks/network_speed.py FILE.h5ad simulate [CELLS]    # 1,000 regulators and 15,000 targets
python benchmarks/network_speed.py FILE.h5ad memory              # or: backed, boosting
"""

import resource
import sys
import time

import anndata as ad
import numpy as np
from network_boosting import fit_boosting, log_normalize
from scipy import sparse

import sc_ddboost as sdd

REGULATORS, TARGETS, BOOSTED_TARGETS = 1000, 15000, 4

path, job, *cells = sys.argv[1:]
if job == "simulate":
    n_cells = int(cells[0]) if cells else 20000
    adata = sdd.datasets.simulate_network(
        n_cells=n_cells, n_regulators=REGULATORS, n_targets=TARGETS, mean_count=0.1, n_cell_types=8
    )
    beta = adata.varm["beta"].T
    adata.uns["beta"] = sparse.csr_array(beta.to_numpy())
    adata.varm.clear()
    adata.write_h5ad(path)
    sys.exit()

adata = ad.read_h5ad(path, backed="r" if job == "backed" else None)
regulators, targets = adata.var_names[:REGULATORS], adata.var_names[REGULATORS:]
if job == "boosting":
    seconds = fit_boosting(log_normalize(adata, regulators), log_normalize(adata, targets[:BOOSTED_TARGETS]))[1]
    print(f"{seconds:.1f} s a target: {seconds * TARGETS / 2:.0f} s for all on two cores")
else:
    start = time.perf_counter()
    sdd.tl.schirm_network(adata, regulators, targets, n_jobs=2)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    edges = sdd.get.network(adata, kind="direct", fdr=0.05)
    false = np.mean(
        adata.uns["beta"][*(adata.var_names.get_indexer(edges[end]) for end in ("regulator", "target"))] == 0
    )
    print(f"{adata.n_obs} cells: {seconds:.0f} s, CPU {time.process_time():.0f} s, peak {peak:.2f} GB")
    print(f"{len(edges)} direct edges, FDR {false:.3f}")
