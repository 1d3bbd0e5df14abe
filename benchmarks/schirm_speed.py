"""The CPU time of `tl.schirm`: against the plain PyMC model (`sampler`), and at several sizes (`sizes`)."""

import argparse
import time

import arviz as az
import numpy as np
import nutpie
import pandas as pd

import sc_ddboost as sdd

#: Cells, regulators and method.
SIZES = [(239, 6, "nuts"), (239, 6, "laplace"), (5000, 10, "laplace"), (20_000, 10, "laplace")]
N_REGULATORS = [6]


def simulate_regression(n_cells, m, rng, **options):
    beta = rng.uniform(-1, 1, m) * (np.arange(m) < min(m // 2, 4))
    mu = np.exp(rng.uniform(np.log(0.5), np.log(10), m))
    beta0 = np.log(2) - beta @ np.log(mu)
    return sdd.datasets.simulate_schirm(n_cells, beta=beta, beta0=beta0, mu=mu, rng=rng, **options)


def time_call(function, *args, **kwargs):
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def benchmark_sampler(rng, n_jobs):
    """Effective draws of the worst coefficient per second of the whole warm call. Neither side pays for compiling."""
    for m in N_REGULATORS:
        adata = simulate_regression(239, m, rng)
        for _ in range(2):
            collapsed, _ = time_call(sdd.tl.schirm, adata, "target", adata.var_names[:m], model="paper", n_jobs=n_jobs)
        compiled = nutpie.compile_pymc_model(sdd.get.schirm_model(adata), var_names=["beta"])
        options = {"draws": 1000, "chains": 4, "cores": n_jobs, "seed": 0, "save_warmup": False, "progress_bar": False}
        plain, trace = time_call(nutpie.sample, compiled, **options)
        rate, plain_rate = (
            sdd.get.schirm(adata)["ess"].min() / collapsed,
            az.ess(trace, var_names="beta")["beta"].min() / plain,
        )
        yield {"regulators": m, "seconds": collapsed, "plain seconds": plain, "draws/s": rate} | {
            "plain draws/s": float(plain_rate),
            "ratio": rate / float(plain_rate),
        }


def benchmark_sizes(rng, n_jobs):
    """The whole call with the default model. A small fit comes first, and loads the kernels."""
    sdd.tl.schirm(simulate_regression(100, 2, rng), "target", ["R1", "R2"], n_jobs=n_jobs)
    for n_cells, m, method in SIZES:
        adata = simulate_regression(n_cells, m, rng, correlation=0.3, n_background=min(2000, 20_000_000 // n_cells))
        seconds, _ = time_call(sdd.tl.schirm, adata, "target", adata.var_names[:m], method=method, n_jobs=n_jobs)
        yield {"cells": n_cells, "regulators": m, "method": method, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sampler", "sizes"])
    parser.add_argument("--n-jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = {"sampler": benchmark_sampler, "sizes": benchmark_sizes}[args.part](
        np.random.default_rng(args.seed), args.n_jobs
    )
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
