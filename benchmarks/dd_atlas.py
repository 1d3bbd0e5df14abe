"""Large data: a million cells on disk, and the small biases that 200,000 cells would expose.

python benchmarks/dd_atlas.py bias
python benchmarks/dd_atlas.py write FILE.h5ad    # about 8 GB
python benchmarks/dd_atlas.py disk FILE.h5ad
"""

import argparse
from pathlib import Path

import anndata as ad
from dd_common import N_THREADS, compute_rates, get_peak_memory, print_table, time_call, write_simulation

import sc_ddboost as sdd

SIMULATION_OPTIONS = {"n_subtypes": 10, "depth_ratio": 1.3}


def evaluate_fit(job, adata, **options):
    seconds = time_call(sdd.tl.ddboost, adata, "condition", n_jobs=N_THREADS, **options)
    is_called = adata.var["ddboost_is_dd"].to_numpy(bool, na_value=False)
    tpr, fdr = compute_rates(is_called, adata.var["dd"])
    counts = {"subtypes": adata.obs["ddboost_subtype"].nunique(), "calls": is_called.sum()}
    return {"job": job, "time": f"{seconds:.0f} s", **counts, "TPR": f"{tpr:.2f}", "FDR": f"{fdr:.3f}"}


def benchmark_bias(n_cells):
    for name, composition in (("no change", 0), ("composition", 0.2)):
        adata = sdd.datasets.simulate_dd(
            n_cells, 10_000, depth=2500, composition=composition, expression=0, rng=1, **SIMULATION_OPTIONS
        )
        yield evaluate_fit(f"{n_cells:,} cells, {name}, annotated subtypes", adata, subtype_key="subtype")
        yield evaluate_fit(f"{n_cells:,} cells, {name}, inferred subtypes", adata)


def benchmark_backed_file(path):
    sdd.tl.ddboost(sdd.datasets.simulate_dd(400, 500), "condition")  # loads the compiled kernels
    adata = ad.read_h5ad(path, backed="r")
    row = evaluate_fit(f"{adata.n_obs:,} cells x {adata.n_vars:,} genes, backed, inferred subtypes", adata)
    yield row | {"peak memory": f"{get_peak_memory():.1f} GB"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["bias", "write", "disk"])
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--cells", type=int, help="by default 200,000 for bias, and 1,000,000 for write")
    arguments = parser.parse_args()
    if arguments.job == "bias":
        print_table(benchmark_bias(arguments.cells or 200_000))
    elif arguments.path is None:
        parser.error(f"{arguments.job} requires a path")
    elif arguments.job == "write":
        options = SIMULATION_OPTIONS | {"n_blocks": 20, "depth": 1500, "composition": 0.2, "rng": 2}
        write_simulation(arguments.path, arguments.cells or 1_000_000, 20_000, **options)
    else:
        print_table(benchmark_backed_file(arguments.path))


if __name__ == "__main__":
    main()
