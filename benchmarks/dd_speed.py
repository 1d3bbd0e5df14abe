"""Time tl.ddboost from raw counts, with compiled kernels loaded, beside its peers in the same run.

python benchmarks/dd_speed.py [paper typical real peers pipeline scaling]

The job `real` reads its files from $SC_DDBOOST_DATA.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import anndata as ad
import scanpy as sc
from dd_common import N_THREADS, log_normalize, print_table, run_illico, time_call

import sc_ddboost as sdd

COLUMNS = ["job", "time", "extra memory", "peer", "peer's time", "ratio"]
simulate_study = partial(sdd.datasets.simulate_dd, n_subtypes=10, composition=0.3, depth_ratio=1.3)


def run_ddboost(adata, condition_key="condition", **options):
    sdd.tl.ddboost(adata, condition_key, n_jobs=N_THREADS, **options)


def run_wilcoxon(adata, *, with_clustering=False):
    log_normalize(adata)
    if with_clustering:
        sc.pp.highly_variable_genes(adata, n_top_genes=2000)
        sc.pp.pca(adata)
        sc.pp.neighbors(adata)
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    sc.tl.rank_genes_groups(adata, "condition", reference="control", method="wilcoxon")


def measure_minimum_time(function, adata, repeats=3, **options):
    """Return the shortest of `repeats` runs. Each gets its own copy of `adata`, which is not timed."""
    return min(time_call(function, adata.copy(), **options) for _ in range(repeats))


def measure_extra_memory(adata, **options):
    tracemalloc.start()
    run_ddboost(adata, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"extra memory": f"{peak_bytes / 1e6:.0f} MB"}


def format_row(job, seconds):
    return {"job": job, "time": f"{seconds:.2f} s"}


def time_job(job, adata, repeats=3, **options):
    return format_row(job, measure_minimum_time(run_ddboost, adata, repeats, **options))


def format_peer_row(job, seconds, peer, peer_seconds):
    peer_columns = {"peer": peer, "peer's time": f"{peer_seconds:.1f} s", "ratio": f"{peer_seconds / seconds:.1f}"}
    return format_row(job, seconds) | peer_columns


def benchmark_published_model():
    run_ddboost(simulate_study(400, 500), model="paper", n_subtypes=3)
    for n_cells, n_genes, n_subtypes in ((400, 17_421, 7), (200, 20_000, 9)):
        adata = simulate_study(n_cells, n_genes, depth=60_000, n_subtypes=n_subtypes, composition=0.6)
        job = f'`model="paper"`, {n_cells} cells x {n_genes:,} genes, K = {n_subtypes}, 50 clusterings'
        options = {"model": "paper", "n_subtypes": n_subtypes}
        yield time_job(job, adata, 1, **options) | measure_extra_memory(adata, n_draws=1, **options)


def benchmark_typical_studies():
    adata = simulate_study(400, 17_421, depth=60_000, n_subtypes=7, composition=0.6)
    yield time_job("400 cells x 17,421 genes, inferred subtypes", adata)
    adata = simulate_study(30_000, 4000, n_subtypes=40)
    yield time_job("30,000 cells x 4,000 genes, 40 annotated subtypes", adata, subtype_key="subtype")
    adata = simulate_study(40_000, 10_000, n_donors=20)
    yield time_job("40,000 cells x 10,000 genes, 40 donors, inferred subtypes", adata, 1, sample_key="donor")


def benchmark_real_data():
    data_directory = Path(os.environ["SC_DDBOOST_DATA"])
    path = data_directory / "kang_pbmc.h5ad"
    yield time_job("Kang's 2,000 PBMCs", ad.read_h5ad(path))
    script = (
        "import sys, time, anndata, sc_ddboost as sdd\n"
        "adata = anndata.read_h5ad(sys.argv[1]); start = time.perf_counter()\n"
        f"sdd.tl.ddboost(adata, 'condition', n_jobs={N_THREADS}); print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        output = subprocess.check_output([sys.executable, "-c", script, path], env=environment)
    yield format_row("Kang's 2,000 PBMCs, empty kernel cache", float(output))
    screen = ad.read_h5ad(data_directory / "papalexi_crispr.h5ad")
    yield time_job(
        "25 knockouts, 20,729 cells, 3 replicates", screen, 1, condition_key="target", sample_key="replicate"
    )


def benchmark_rank_tests():
    run_illico(simulate_study(400, 500))
    adata = simulate_study(50_000, 15_000, depth=5000)
    job = "50,000 cells x 15,000 genes, 10 annotated subtypes"
    seconds = measure_minimum_time(run_ddboost, adata, subtype_key="subtype")
    yield format_peer_row(job, seconds, "normalization + illico", measure_minimum_time(run_illico, adata))
    wilcoxon_seconds = measure_minimum_time(run_wilcoxon, adata, 1)
    yield format_peer_row(job, seconds, "normalization + scanpy's Wilcoxon", wilcoxon_seconds)
    job = f"the same, beside a matrix of {(adata.X.data.nbytes + adata.X.indices.nbytes) / 1e6:.0f} MB"
    yield {"job": job} | measure_extra_memory(adata, subtype_key="subtype")
    yield {"job": "the same, inferred subtypes"} | measure_extra_memory(adata)


def benchmark_scanpy_pipeline():
    run_wilcoxon(simulate_study(10_000, 2500, depth=1000), with_clustering=True)  # compiles the approximate neighbours
    for n_cells, n_genes, repeats in ((3000, 4000, 3), (50_000, 15_000, 1)):
        adata = simulate_study(n_cells, n_genes, depth=min(n_genes, 5000))
        yield format_peer_row(
            f"{n_cells:,} cells x {n_genes:,} genes, inferred subtypes",
            measure_minimum_time(run_ddboost, adata),
            "scanpy through Leiden to Wilcoxon",
            measure_minimum_time(run_wilcoxon, adata, repeats, with_clustering=True),
        )


def benchmark_cell_scaling():
    studies = [simulate_study(n_cells, 15_000, depth=2000) for n_cells in (30_000, 300_000)]
    for name, options in (("annotated", {"subtype_key": "subtype"}), ("inferred", {})):
        small_seconds, large_seconds = (time_call(run_ddboost, adata, **options) for adata in studies)
        row = format_row(f"300,000 cells against 30,000, {name} subtypes", large_seconds)
        yield row | {"ratio": f"{large_seconds / small_seconds:.1f}"}


def main():
    jobs = {
        "paper": benchmark_published_model,
        "typical": benchmark_typical_studies,
        "real": benchmark_real_data,
        "peers": benchmark_rank_tests,
        "pipeline": benchmark_scanpy_pipeline,
        "scaling": benchmark_cell_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=list(jobs))
    names = parser.parse_args().jobs or jobs
    sc.settings.verbosity, sc.settings.n_jobs = 0, N_THREADS
    run_ddboost(simulate_study(400, 500), n_subtypes=14)  # loads the compiled kernels
    print_table((row for name in names for row in jobs[name]()), COLUMNS)


if __name__ == "__main__":
    main()
