"""The wall time of a new process that runs a tool, over that of one that only imports scanpy.

Each script reads a file and calls the tool with its default options. A first, untimed run fills the disk caches.
The scripts alternate, and the fastest run of each counts, which discounts other load on the machine.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import sc_ddboost as sdd

TOOL_SCRIPT = "import anndata, sc_ddboost as sdd; adata = anndata.read_h5ad({path!r}); sdd.{call}"


def time_script(script):
    """Return the wall time and the CPU time of a new Python process, in seconds."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has cached bytecode
    cpu_start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall_start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
    return {
        "wall": time.perf_counter() - wall_start,
        "cpu": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kang_pbmc", type=Path, help="kang_pbmc.h5ad")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        simulated = Path(directory) / "simulated.h5ad"
        sdd.datasets.simulate_schirm(250, beta=[0.8, -0.7, 0], mu=[2, 4, 3]).write_h5ad(simulated)
        scripts = {
            "import scanpy": "import scanpy",
            "import sc_ddboost.tl": "import sc_ddboost.tl",
            "tl.ddboost": TOOL_SCRIPT.format(path=str(args.kang_pbmc), call="tl.ddboost(adata, 'condition')"),
            "tl.schirm": TOOL_SCRIPT.format(
                path=str(simulated), call="tl.schirm(adata, 'target', ['R1', 'R2', 'R3'], method='nuts')"
            ),
        }
        runs = [
            {"script": name} | time_script(script) for _ in range(args.repeats + 1) for name, script in scripts.items()
        ]
    seconds = pd.DataFrame(runs[len(scripts) :]).groupby("script", sort=False).min()
    print(seconds.join((seconds / seconds.loc["import scanpy"]).add_suffix(" ratio")).round(2).to_string())


if __name__ == "__main__":
    main()
