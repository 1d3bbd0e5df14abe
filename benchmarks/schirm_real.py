"""`tl.schirm` on real cells: negative controls (`controls`), donors (`donors`) and known regulation (`power`)."""

import argparse
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import sc_ddboost as sdd

HOUSEKEEPING_GENES = (
    "ACTB GAPDH B2M RPL13A EEF1A1 PPIA TPT1 RPLP0 UBC PGK1 YWHAZ RPS18 MALAT1 TMSB4X PFN1 OAZ1 RPL13 RPS6 NACA BTF3"
)
INTERFERON_GENES = "ISG15 IFIT1 IFIT3 MX1 ISG20 LY6E IFI6 OAS1"
MARKER_GENES = ["LYZ", "CD79A", "CD3E", "NKG7", "FCER1A"]
ADJUSTMENTS = {"default": {}, "unadjusted": {"adjust_confounders": False}}


def fit_target(adata, target, regulators, **options):
    sdd.tl.schirm(adata, target, regulators, method="laplace", draws=10, **options)
    table = sdd.get.schirm(adata, target)
    del adata.uns["schirm"]
    return table.assign(significant=table["score"] > 0.975)


def count_significant(adata, regressions, **options):
    significant = pd.concat(fit_target(adata, *regression, **options) for regression in regressions)["significant"]
    return f"{significant.sum()} of {len(significant)}"


def select_expressed_genes(adata, n_genes):
    return adata.var_names[np.argsort(-np.ravel(adata.X.mean(0)))[:n_genes]]


def compare_adjustments(label, adata, regressions, **options):
    counts = {name: count_significant(adata, regressions, **options, **extra) for name, extra in ADJUSTMENTS.items()}
    return {"case": label} | counts


def benchmark_controls(load_dataset, rng):
    """Candidates that are not expected to regulate the target."""
    kang, pbmc = load_dataset("kang_pbmc"), load_dataset("pbmc4k")
    housekeeping = np.reshape(HOUSEKEEPING_GENES.split(), (-1, 4))
    isg15 = [("ISG15", genes) for genes in housekeeping]
    yield compare_adjustments("kang_pbmc: ISG15, housekeeping genes", kang, isg15)
    yield compare_adjustments("the same, given the condition", kang, isg15, covariates="condition")
    markers = [(target, [gene for gene in MARKER_GENES if gene != target]) for target in MARKER_GENES]
    yield compare_adjustments("pbmc4k: markers of different cell types", pbmc, markers)
    yield compare_adjustments("pbmc4k: LYZ, housekeeping genes", pbmc, [("LYZ", genes) for genes in housekeeping])
    for name, adata in (("kang_pbmc", kang), ("pbmc4k", pbmc)):
        genes = select_expressed_genes(adata, 500)
        gene_sets = [rng.choice(genes[~genes.str.match("RP[LS]")], 5, replace=False) for _ in range(30)]
        yield compare_adjustments(f"{name}: random genes", adata, [(each[0], each[1:]) for each in gene_sets])


def benchmark_power(load_dataset, rng):
    """Regulators that are known to act on the target."""
    kang = load_dataset("kang_pbmc")
    for candidate in ("IRF7", "RSAD2"):  # RSAD2 responds to interferon too, and is not a transcription factor
        regressions = [(target, [candidate]) for target in INTERFERON_GENES.split()]
        yield compare_adjustments(f"kang_pbmc: {candidate}", kang, regressions, covariates="condition")
    sergio = load_dataset("sergio_grn")
    network = pd.DataFrame(sergio.varp["true_network"].toarray(), sergio.var_names, sergio.var_names)
    targets = rng.choice(sergio.var_names[~sergio.var["is_regulator"]], 15, replace=False)
    candidates = sergio.var_names[sergio.var["is_regulator"]]
    is_edge = np.concatenate([network.loc[candidates, target] != 0 for target in targets])
    significant = {
        name: pd.concat(fit_target(sergio, target, candidates, **options) for target in targets)["significant"]
        for name, options in ADJUSTMENTS.items()
    }
    for label, mask in (("SERGIO: true edges", is_edge), ("SERGIO: other pairs", ~is_edge)):
        yield {"case": label} | {name: f"{calls[mask].sum()} of {mask.sum()}" for name, calls in significant.items()}


def benchmark_donors(load_dataset, rng, n_repeats=20):
    """A target is simulated in real cells, with a dependence on a real gene in some of the eight donors."""
    adata = load_dataset("kang_full")
    adata = adata[(adata.obs["condition"] == "stim") & (adata.obs["cell_type"] == "CD14 mono")].copy()
    size_factors = np.ravel(adata.X.sum(1)) / adata.X.sum(1).mean()
    adata = adata[:, select_expressed_genes(adata, 1000)].copy()
    adata.X = adata.X.toarray()
    target, donors = adata.var_names[-1], adata.obs["donor"].cat.codes.to_numpy()
    for n_affected in (0, 1, 8):
        n_significant = {"cells": 0, "donors": 0}
        for regulator in rng.choice(adata.var_names[:100], n_repeats, replace=False):
            # The target depends on the regulator's count, which includes its Poisson noise.
            log_rate = np.log1p(np.ravel(adata[:, regulator].X) / size_factors)
            is_affected = np.isin(donors, rng.choice(8, n_affected, replace=False))
            log_mean = 1 + 0.6 * is_affected * (log_rate - log_rate.mean()) + rng.normal(0, 0.4, adata.n_obs)
            adata.X[:, -1] = rng.poisson(size_factors * np.exp(log_mean))
            for name, options in (("cells", {"covariates": "donor"}), ("donors", {"sample_key": "donor"})):
                n_significant[name] += fit_target(adata, target, regulator, **options)["significant"].sum()
        yield {"affected donors": n_affected, "repeats": n_repeats} | n_significant


def main():
    parts = {"controls": benchmark_controls, "donors": benchmark_donors, "power": benchmark_power}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    rows = parts[args.part](lambda name: ad.read_h5ad(args.data_directory / f"{name}.h5ad"), rng)
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
