"""Time every public function and the command line, cold and warm, at three sizes.

python benchmarks/interfaces.py [CELLS ...]

Each size runs in a new process with an empty cache of compiled code, so a first call includes its compiling.
The loaders in `datasets` are excluded, since they download. So are `get.regulons`, which requires a prior network,
`pl.groups`, which requires several groups, and `pl.samples`, which requires donors.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
from dd_common import print_table, time_call

import sc_ddboost as sdd

CELL_COUNTS, N_GENES = (500, 5000, 50_000), 5000
EXCLUDED = {"get.regulons", "pl.groups", "pl.samples"}


def draw_plot(plot, adata):
    plot(adata, show=False)
    plt.gcf().canvas.draw()
    plt.close("all")


def run_command(cache, *arguments):
    with tempfile.TemporaryDirectory() as directory:
        program = [Path(sys.executable).with_name("sc-ddboost"), *arguments, "-o", f"{directory}/out"]
        subprocess.run(program, check=True, capture_output=True, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)})


def list_calls(n_cells, directory):
    simulate = partial(sdd.datasets.simulate_dd, n_cells, N_GENES, n_subtypes=8, expression=0.03)
    yield "datasets.simulate_dd", simulate
    yield "datasets.simulate_schirm", partial(sdd.datasets.simulate_schirm, n_cells)
    adata = simulate()
    adata.write_h5ad(directory / "cells.h5ad")
    genes = list(adata.var_names[adata.X.sum(0).A1.argsort()[::-1]])
    yield "tl.subtypes", partial(sdd.tl.subtypes, adata, "condition", n_jobs=2)
    yield "tl.ddboost", partial(sdd.tl.ddboost, adata, "condition", n_jobs=2)
    yield "tl.calibrate", partial(sdd.tl.calibrate, adata, n_jobs=2)
    yield "tl.export_rank_genes_groups", partial(sdd.tl.export_rank_genes_groups, adata)
    yield "tl.schirm", partial(sdd.tl.schirm, adata, genes[300], genes[301:307], n_jobs=2)
    yield "tl.schirm_network", partial(sdd.tl.schirm_network, adata, genes[:2000:10], n_jobs=2)
    for name in sdd.get.__all__:
        yield f"get.{name}", partial(getattr(sdd.get, name), adata, *[genes[:200]] * (name == "regulators"))
    for name in sdd.pl.__all__:
        yield f"pl.{name}", partial(draw_plot, getattr(sdd.pl, name), adata)
    yield (
        "sc-ddboost run",
        partial(run_command, directory / "run", "run", directory / "cells.h5ad", "--condition", "condition"),
    )
    if n_cells == CELL_COUNTS[0]:
        yield "sc-ddboost demo", partial(run_command, directory / "demo", "demo")


def measure_calls(n_cells, directory):
    plt.switch_backend("agg")
    times = {
        name: f"{time_call(call):.2f} / {time_call(call):.2f}"
        for name, call in list_calls(n_cells, directory)
        if name not in EXCLUDED
    }
    (directory / "times.json").write_text(json.dumps(times))


def main(sizes):
    columns = {}
    for n_cells in sizes:
        with tempfile.TemporaryDirectory() as directory:
            caches = {"NUMBA_CACHE_DIR": f"{directory}/numba"}
            subprocess.run(
                [sys.executable, __file__, "--in", directory, str(n_cells)], check=True, env=os.environ | caches
            )
            columns[f"{n_cells:,} cells"] = json.loads(Path(directory, "times.json").read_text())
    names = dict.fromkeys(name for times in columns.values() for name in times)
    print_table(
        [{"call": f"`{name}`"} | {size: times.get(name, "") for size, times in columns.items()} for name in names]
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        measure_calls(int(sys.argv[3]), Path(sys.argv[2]))
    else:
        main([int(size) for size in sys.argv[1:]] or CELL_COUNTS)
