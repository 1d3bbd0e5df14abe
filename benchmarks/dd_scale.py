"""Time, peak memory and stored size of tl.ddboost on simulated screens and cohorts, beside illico and edgeR.

Each measurement runs in a new process, from raw counts, after an untimed call on a small data set that loads the
compiled kernels. The peak memory is that of the process, and includes the counts unless they are backed.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import h5py
import numpy as np
import scanpy as sc
from dd_common import (
    N_THREADS,
    aggregate_pseudobulk,
    get_peak_memory,
    print_table,
    run_edger,
    run_illico,
    time_call,
    write_simulation,
)

import sc_ddboost as sdd

COLUMNS = ["job", "method", "time", "peak memory", "stored size", "time over sc_ddboost's"]
#: Cells per block of a file that is written in blocks.
BLOCK_SIZE = 50_000


class Study(NamedTuple):
    """A screen has `n_groups` knockouts and inferred subtypes. A cohort has `n_donors`, and annotated cell types."""

    n_cells: int
    n_genes: int
    n_groups: int = 1
    n_controls: int = 0
    n_donors: int = 0
    n_subtypes: int = 1
    depth: int = 3000
    is_backed: bool = False

    def format_name(self):
        units = f"{self.n_donors:,} donors, {self.n_subtypes} cell types"
        design = units if self.n_donors else f"{self.n_groups:,} knockouts"
        return f"{design}, {self.n_cells:,} cells x {self.n_genes:,} genes{', backed' * self.is_backed}"

    def rescale(self, factor):
        """Multiply the numbers of cells, genes, knockouts and donors by `factor`."""
        return self._replace(
            n_cells=max(round(self.n_cells * factor), 1000),
            n_genes=max(round(self.n_genes * factor), 300),
            n_groups=max(round(self.n_groups * factor), min(self.n_groups, 2)),
            n_controls=self.n_controls and max(round(self.n_controls * factor), 100),
            n_donors=self.n_donors and max(2 * round(self.n_donors * factor / 2), 6),
        )


STUDIES = {
    "screen": Study(50_000, 8000, n_groups=300, n_controls=5000),
    "large_screen": Study(300_000, 8000, n_groups=2500, n_controls=10_000, is_backed=True),
    "cohort": Study(100_000, 15_000, n_donors=100, n_subtypes=15),
    "large_cohort": Study(1_000_000, 20_000, n_donors=1000, n_subtypes=30, depth=1500, is_backed=True),
}
#: Pairs of studies, of which the second has ten times the groups, samples or subtypes.
SCALING_STUDIES = {
    "groups": [Study(2000 + 100 * n, 4000, n_groups=n, n_controls=2000) for n in (30, 300)],
    "samples": [Study(250 * n, 4000, n_donors=n, n_subtypes=10) for n in (20, 200)],
    "subtypes": [Study(50_000, 4000, n_donors=10, n_subtypes=n) for n in (10, 100)],
}


def simulate_screen(study):
    """Simulate one cell type, with 1% of the genes changed in each knockout.

    The simulator's groups have equal sizes, so the controls are a second simulation with the same seed and baseline.
    """
    options = {"n_subtypes": 1, "composition": 0, "depth": study.depth}
    n_cells = (study.n_cells - study.n_controls) * (study.n_groups + 1) // study.n_groups
    knockouts = sdd.datasets.simulate_dd(n_cells, study.n_genes, n_groups=study.n_groups, expression=0.01, **options)
    controls = sdd.datasets.simulate_dd(study.n_controls, study.n_genes, expression=0, **options)
    controls.obs["condition"] = "control"
    screen = ad.concat([controls, knockouts[knockouts.obs["condition"] != "control"]], index_unique="-")
    screen.obs = screen.obs[["condition"]].astype("category")
    return screen


def write_study(study, path):
    if not study.n_donors:
        simulate_screen(study).write_h5ad(path)
        return
    n_per_condition = study.n_donors // 2
    n_blocks = max(n for n in range(1, study.n_cells // BLOCK_SIZE + 2) if n_per_condition % n == 0)
    options = {"n_donors": n_per_condition // n_blocks, "n_subtypes": study.n_subtypes, "depth": study.depth}
    write_simulation(path, study.n_cells, study.n_genes, n_blocks=n_blocks, **options)


def run_ddboost(adata):
    options = {"sample_key": "donor", "subtype_key": "subtype"} if "donor" in adata.obs else {}
    sdd.tl.ddboost(adata, "condition", n_jobs=N_THREADS, **options)


def run_edger_by_subtype(adata):
    pseudobulk, samples = aggregate_pseudobulk(adata.X, adata.obs[["subtype", "donor", "condition"]])
    for _, rows in samples.groupby("subtype", observed=True):
        run_edger(pseudobulk[rows.index], np.column_stack([np.ones(len(rows)), rows["condition"] == "treated"]))


def measure_stored_size(adata):
    """Return the size of `.uns["ddboost"]` in an uncompressed HDF5 file, in MB."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "result.h5")
        with h5py.File(path, "w") as file:
            ad.io.write_elem(file, "ddboost", adata.uns["ddboost"])
        return path.stat().st_size / 1e6


def measure_method(method, study, path):
    """Return the time in seconds, and the other columns of the method's row."""
    sc.settings.verbosity = 0
    small_study = {"n_donors": 3} if study.n_donors else {"n_groups": 3}
    method(sdd.datasets.simulate_dd(600, 300, n_subtypes=2, **small_study))
    adata = ad.read_h5ad(path, backed="r" if study.is_backed else None)
    seconds = time_call(method, adata)
    row = {"job": study.format_name(), "time": f"{seconds:.1f} s", "peak memory": f"{get_peak_memory():.1f} GB"}
    if "ddboost" in adata.uns:
        row["stored size"] = f"{measure_stored_size(adata):,.0f} MB"
    return seconds, row


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def get_study_path(study, directory):
    """Return the file of `study` in `directory`, simulating it if it is missing."""
    path = directory / f"study_{'_'.join(map(str, study))}.h5ad"
    if not path.exists():
        call_in_new_process(write_study, study, path.with_suffix(".temporary.h5ad"))
        path.with_suffix(".temporary.h5ad").replace(path)
    return path


def benchmark_study(study, directory, *, with_peer):
    path = get_study_path(study, directory)
    seconds, row = call_in_new_process(measure_method, run_ddboost, study, path)
    yield row | {"method": "sc_ddboost"}
    if with_peer and not study.is_backed:
        name, peer = (
            ("pseudobulk + edgeR per cell type", run_edger_by_subtype)
            if study.n_donors
            else ("normalization + illico", run_illico)
        )
        peer_seconds, row = call_in_new_process(measure_method, peer, study, path)
        yield row | {"method": name, COLUMNS[-1]: f"{peer_seconds / seconds:.1f}"}


def benchmark_scaling(directory, scale):
    for name, studies in SCALING_STUDIES.items():
        small, large = (study.rescale(scale) for study in studies)
        small_seconds, large_seconds = (
            call_in_new_process(measure_method, run_ddboost, study, get_study_path(study, directory))[0]
            for study in (small, large)
        )
        yield {
            "ten times the": name,
            "from": small.format_name(),
            "to": large.format_name(),
            "times": f"{small_seconds:.1f} s, {large_seconds:.1f} s",
            "ratio": f"{large_seconds / small_seconds:.1f}",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*STUDIES, "scaling"])
    parser.add_argument("--cache", type=Path, help="a directory in which to keep the simulated files (up to 8 GB)")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the cells, genes, knockouts and donors")
    parser.add_argument("--no-peer", action="store_true", help="measure sc_ddboost only")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cache or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.job == "scaling":
            print_table(benchmark_scaling(directory, arguments.scale))
        else:
            study = STUDIES[arguments.job].rescale(arguments.scale)
            print_table(benchmark_study(study, directory, with_peer=not arguments.no_peer), COLUMNS)


if __name__ == "__main__":
    main()
