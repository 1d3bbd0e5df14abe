"""tl.ddboost on real cells and donors, beside the Wilcoxon test and pseudobulk edgeR, at a 5% FDR.

cells, donors, other_donors, screens: each method calls genes, with signs, in a discovery set. The held-out cells or
donors give each gene's sign independently. An unchanged gene disagrees half of the time, so the number of replicated
genes, agreeing minus disagreeing, estimates a lower bound on the true discoveries.

splits: real donors are assigned to two conditions at random, without and with effects added by binomial thinning.

The .h5ad files are read from $SC_DDBOOST_DATA.
"""

import argparse
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from dd_common import N_THREADS, aggregate_pseudobulk, compute_rates, print_table, run_edger, select_signs
from scipy import sparse, stats

import sc_ddboost as sdd


class Comparison(NamedTuple):
    dataset: str
    #: Expressions over `.obs`: the treated cells, and the cells to use (`None` for all).
    treated: str
    subset: str | None = None


#: Each comparison, and its discovery cells per condition.
CELL_CASES = {
    "interferon, all cell types": (Comparison("kang_full", "condition == 'stim'"), 150),
    "interferon, CD4 T cells": (Comparison("kang_full", "condition == 'stim'", "cell_type == 'CD4 T'"), 100),
    "interferon, monocytes": (Comparison("kang_full", "condition == 'stim'", "cell_type == 'CD14 mono'"), 30),
    "CD8 against CD4 T cells": (Comparison("pbmc4k", "cell_type == 'CD8 T'", "cell_type in ['CD4 T', 'CD8 T']"), 80),
    "heart fibroblasts": (Comparison("litvinukova_heart", "chamber == 'atrium'", "cell_type == 'fibroblast'"), 150),
    "astrocytes": (Comparison("velmeshev_autism", "condition == 'ASD'", "cell_type == 'fibrous astrocyte'"), 400),
    "panobinostat": (Comparison("zhao_glioblastoma", "condition == 'panobinostat'", "donor == 'PW030'"), 60),
    "cell cycle, read counts": (Comparison("buettner_cellcycle", "phase == 'G2M'", "phase in ['G1', 'G2M']"), 30),
    "SMAD4 knockout": (Comparison("papalexi_crispr", "target == 'SMAD4'", "target in ['non-targeting', 'SMAD4']"), 150),
}
#: Each paired comparison, and its `subtype_key`.
DONOR_CASES = {
    "interferon": (Comparison("kang_full", "condition == 'stim'"), "cell_type"),
    "interferon, NK cells": (Comparison("kang_full", "condition == 'stim'", "cell_type == 'NK'"), "cell_type"),
    "heart chambers": (Comparison("litvinukova_heart", "chamber == 'atrium'"), "cell_type"),
    "heart chambers, inferred subtypes": (Comparison("litvinukova_heart", "chamber == 'atrium'"), None),
}
#: Each data set, and the cells that make one sample per donor.
HEART_FIBROBLASTS = Comparison("litvinukova_heart", "chamber == 'atrium'", "cell_type == 'fibroblast'")
#: Each comparison, and its number of discovery donors.
OTHER_DONOR_CASES = {
    "interferon, monocytes, 2 donors": (Comparison("kang_full", "condition == 'stim'", "cell_type == 'CD14 mono'"), 2),
    "interferon, B cells, 3 donors": (Comparison("kang_full", "condition == 'stim'", "cell_type == 'B'"), 3),
    "heart chambers, 2 donors": (Comparison("litvinukova_heart", "chamber == 'atrium'"), 2),
    "heart chambers, 5 donors": (Comparison("litvinukova_heart", "chamber == 'atrium'"), 5),
    "heart fibroblasts, 3 donors": (HEART_FIBROBLASTS, 3),
    "heart fibroblasts, 5 donors": (HEART_FIBROBLASTS, 5),
}
COHORTS = {
    "heart ventricles": ("litvinukova_heart", "chamber == 'ventricle'"),
    "cortex": ("velmeshev_autism", None),
    "untreated PBMCs": ("kang_full", "condition == 'ctrl'"),
}
#: Each screen, and its discovery cells per target.
SCREEN_CASES = {"Papalexi's knockouts": ("papalexi_crispr", 100), "Replogle's knockdowns": ("replogle_crispri", 32)}
CONTROL_TARGET = "non-targeting"
MIN_DETECTED_CELLS, N_DETECTED_GENES = 3, 4000
N_DISCOVERY_DONORS, MAX_CELLS_PER_SAMPLE, MAX_CELLS_PER_DONOR = 3, 300, 500
#: The fraction of genes with an added effect, and the range of the fraction of molecules that thinning retains.
EFFECT_FRACTION, RETENTION_RANGE = 0.1, (0.3, 0.7)
#: A random split with more calls than this counts as a failure.
MAX_NULL_CALLS = 2


@cache
def read_dataset(name):
    return ad.read_h5ad(Path(os.environ["SC_DDBOOST_DATA"], f"{name}.h5ad"))


def select_cells(adata, expression):
    return adata if expression is None else adata[adata.obs.eval(expression).to_numpy(bool)]


def count_detections(matrix):
    return np.ravel((matrix > 0).sum(axis=0))


def select_most_detected_genes(adata):
    ranks = stats.rankdata(-count_detections(adata.X), "ordinal")
    return adata[:, ranks <= N_DETECTED_GENES].copy()


def label_conditions(adata, is_treated, columns=()):
    """Return the counts with a new `condition`, and no other `.obs` columns than `columns`."""
    condition = pd.Categorical.from_codes(np.asarray(is_treated, int), ["control", "treated"])
    return ad.AnnData(adata.X.copy(), adata.obs[list(columns)].assign(condition=condition), adata.var[[]])


def get_treated_mask(adata):
    return (adata.obs["condition"] == "treated").to_numpy()


def sample_cells(adata, columns, max_cells, rng):
    """Return a mask of up to `max_cells` random cells from each combination of `columns`."""
    keys = adata.obs[columns].assign(sampling_key=rng.permutation(adata.n_obs))
    return (keys.groupby(columns, observed=True)["sampling_key"].rank() <= max_cells).to_numpy()


def fit_ddboost(adata, **options):
    return sdd.tl.ddboost(adata.copy(), "condition", n_jobs=N_THREADS, copy=True, **options)


def get_ddboost_signs(fitted, group=None):
    """Return the sign of each significant change of the mean. A change of dispersion has no sign to replicate."""
    genes = sdd.get.dd_genes(fitted, group=group).query("is_dd")
    is_mean_change = genes["prob_shape"] <= np.fmax(genes["prob_composition"], genes["prob_expression"])
    return np.sign(genes.loc[is_mean_change, "log2fc"]).reindex(fitted.var_names, fill_value=0).to_numpy()


def compute_wilcoxon_signs(matrix, is_treated):
    """Run the tie-corrected rank-sum test on counts divided by library size."""
    values = matrix.toarray().astype(float)
    values /= values.sum(axis=1, keepdims=True).clip(1)
    statistic, p_values = stats.mannwhitneyu(values[is_treated], values[~is_treated], method="asymptotic")
    return select_signs(p_values, statistic - is_treated.sum() * (~is_treated).sum() / 2)


def compute_edger_signs(adata, *, is_paired):
    pseudobulk, samples = aggregate_pseudobulk(adata.X, adata.obs[["donor", "condition"]])
    intercepts = pd.get_dummies(samples["donor"].astype(str)) if is_paired else np.ones(len(samples))
    return run_edger(pseudobulk, np.column_stack([intercepts, samples["condition"] == "treated"]).astype(float))


def compute_validation_effects(adata, *, weight_cells_equally=True):
    """Return unshrunk log fold changes, centred on the median of the most highly expressed quarter of the genes.

    Each method is validated on its own estimand: cells have equal weights for sc_ddboost and Wilcoxon, and weights
    proportional to library size for edgeR. Donors have equal weights.
    """
    matrix = sparse.csr_array(adata.X, dtype=float)
    if weight_cells_equally:
        size_factors = (matrix @ (2 / (2 + matrix.mean(axis=0)))).clip(1e-9)  # bounds each gene's influence
        matrix = matrix * (size_factors.mean() / size_factors)[:, None]
    pseudobulk, samples = aggregate_pseudobulk(matrix, adata.obs.filter(["donor", "condition"]))
    fractions = pseudobulk / pseudobulk.sum(axis=1, keepdims=True)
    control, treated = (fractions[samples["condition"] == level].mean(axis=0) for level in ("control", "treated"))
    pseudocount = 0.5 / pseudobulk.sum()
    effects = np.log((treated + pseudocount) / (control + pseudocount))
    return effects - np.median(effects[control + treated >= np.quantile(control + treated, 0.75)])


def count_sign_agreement(signs, effects):
    """Return the numbers of calls that agree and that disagree with the signs of `effects`."""
    products = signs * effects
    return np.count_nonzero(products > 0), np.count_nonzero(products < 0)


def summarize_replication(cases, peer):
    """Yield a row for each name and counts (repeats x methods x agreeing, disagreeing), then the geometric mean."""
    ratios = []
    for name, counts in cases:
        agreeing, disagreeing = np.mean(counts, axis=0).T
        replicated, wrong_fraction = agreeing - disagreeing, disagreeing / np.maximum(agreeing + disagreeing, 1e-9)
        ratios.append(max(replicated[0], 1) / max(replicated[1], 1))
        yield {
            "case": name,
            "replicated, sc_ddboost": f"{replicated[0]:,.0f}",
            f"replicated, {peer}": f"{replicated[1]:,.0f}",
            "ratio": f"{ratios[-1]:.2f}",
            "wrong signs, sc_ddboost": f"{wrong_fraction[0]:.1%}",
            f"wrong signs, {peer}": f"{wrong_fraction[1]:.1%}",
        }
    yield {"case": "geometric mean", "ratio": f"{stats.gmean(ratios):.2f}"}
    yield {"case": "median", "ratio": f"{np.median(ratios):.2f}"}


def replicate_in_cells(comparison, n_cells, seeds):
    adata = select_cells(read_dataset(comparison.dataset), comparison.subset)
    adata = label_conditions(adata, adata.obs.eval(comparison.treated))
    for seed in seeds:
        is_discovery = sample_cells(adata, ["condition"], n_cells, np.random.default_rng(seed))
        is_detected = count_detections(adata.X[is_discovery]) >= MIN_DETECTED_CELLS
        discovery = adata[is_discovery, is_detected].copy()
        effects = compute_validation_effects(adata[~is_discovery, is_detected])
        yield [
            count_sign_agreement(get_ddboost_signs(fit_ddboost(discovery)), effects),
            count_sign_agreement(compute_wilcoxon_signs(discovery.X, get_treated_mask(discovery)), effects),
        ]


def replicate_in_donors(comparison, subtype_key, seeds, n_donors=N_DISCOVERY_DONORS):
    adata = select_cells(select_most_detected_genes(read_dataset(comparison.dataset)), comparison.subset)
    adata = label_conditions(adata, adata.obs.eval(comparison.treated), ["donor", "cell_type"])
    for seed in seeds:
        rng = np.random.default_rng(seed)
        donors = rng.permutation(adata.obs["donor"].unique())
        is_discovery = adata.obs["donor"].isin(donors[:n_donors]).to_numpy()
        discovery = adata[is_discovery & sample_cells(adata, ["donor", "condition"], MAX_CELLS_PER_SAMPLE, rng)].copy()
        validation = adata[~is_discovery].copy()
        fitted = fit_ddboost(discovery, sample_key="donor", subtype_key=subtype_key)
        yield [
            count_sign_agreement(get_ddboost_signs(fitted), compute_validation_effects(validation)),
            count_sign_agreement(
                compute_edger_signs(discovery, is_paired=True),
                compute_validation_effects(validation, weight_cells_equally=False),
            ),
        ]


def replicate_in_other_donors(comparison, n_donors, seeds):
    return replicate_in_donors(comparison, "cell_type", seeds, n_donors)


def replicate_in_screen(dataset, n_cells, seeds):
    """Discover in half of the controls and `n_cells` per target. Score the targets with as many held-out cells."""
    source = read_dataset(dataset)
    screen = ad.AnnData(source.X, pd.DataFrame({"condition": source.obs["target"]}), source.var[[]])
    targets, cell_counts = screen.obs["condition"].to_numpy(), screen.obs["condition"].value_counts()
    is_control = targets == CONTROL_TARGET
    for seed in seeds:
        rng = np.random.default_rng(seed)
        is_discovery = np.where(
            is_control, rng.random(screen.n_obs) < 0.5, sample_cells(screen, ["condition"], n_cells, rng)
        )
        fitted = fit_ddboost(screen[is_discovery], reference=CONTROL_TARGET, sample_key=False)
        counts = np.zeros((2, 2))
        for target in cell_counts.index[cell_counts >= 2 * n_cells].drop(CONTROL_TARGET):
            is_compared = is_control | (targets == target)
            discovery, validation = is_compared & is_discovery, is_compared & ~is_discovery
            effects = compute_validation_effects(label_conditions(screen[validation], ~is_control[validation]))
            counts[0] += count_sign_agreement(get_ddboost_signs(fitted, target), effects)
            counts[1] += count_sign_agreement(
                compute_wilcoxon_signs(screen.X[discovery], ~is_control[discovery]), effects
            )
        yield counts


def add_thinning_effects(adata, rng):
    """Thin random genes in one condition each. Return the thinned data and the mask of those genes."""
    has_effect, is_thinned_in_treated = rng.random(adata.n_vars) < EFFECT_FRACTION, rng.random(adata.n_vars) < 0.5
    retention = np.where(has_effect, rng.uniform(*RETENTION_RANGE, adata.n_vars), 1)
    thinned = adata.copy()
    matrix = thinned.X
    is_thinned = get_treated_mask(adata).repeat(np.diff(matrix.indptr)) == is_thinned_in_treated[matrix.indices]
    matrix.data[is_thinned] = rng.binomial(matrix.data[is_thinned].astype(int), retention[matrix.indices[is_thinned]])
    matrix.eliminate_zeros()
    return thinned, has_effect


def call_genes_with_donors(adata):
    """Return the masks of the significant genes of sc_ddboost and of edgeR."""
    fitted = fit_ddboost(adata, sample_key="donor", subtype_key="cell_type")
    return fitted.var["ddboost_is_dd"].to_numpy(bool, na_value=False), compute_edger_signs(adata, is_paired=False) != 0


def evaluate_split(cohort, n_donors, rng):
    """Return, for each method, the calls under the null, and the TPR and FDR with added effects."""
    arms = rng.permutation(cohort.obs["donor"].unique())[: 2 * n_donors].reshape(2, n_donors)
    is_sampled = sample_cells(cohort, ["donor"], MAX_CELLS_PER_DONOR, rng)
    adata = cohort[is_sampled & cohort.obs["donor"].isin(arms.ravel()).to_numpy()]
    adata = label_conditions(adata, adata.obs["donor"].isin(arms[0]), ["donor", "cell_type"])
    thinned, has_effect = add_thinning_effects(adata, rng)
    return [
        (null_calls.sum(), *compute_rates(calls, has_effect))
        for null_calls, calls in zip(call_genes_with_donors(adata), call_genes_with_donors(thinned), strict=True)
    ]


def summarize_splits(name, results):
    row = {"case": name}
    null_calls, tpr, fdr = np.transpose(results)
    for index, method in enumerate(("sc_ddboost", "edgeR")):
        failures = f"{(null_calls[index] > MAX_NULL_CALLS).sum()} of {len(results)}"
        row[f"null splits with over {MAX_NULL_CALLS} genes (maximum), {method}"] = (
            f"{failures} ({null_calls[index].max():,.0f})"
        )
    for index, method in enumerate(("sc_ddboost", "edgeR")):
        row[f"TPR / FDR, {method}"] = f"{tpr[index].mean():.2f} / {fdr[index].mean():.3f}"
    return row


def benchmark_splits(cohorts, seeds):
    all_results = []
    for name, (dataset, subset) in cohorts.items():
        cohort = select_most_detected_genes(select_cells(read_dataset(dataset), subset))
        for n_donors in sorted({N_DISCOVERY_DONORS, cohort.obs["donor"].nunique() // 2}):
            results = [evaluate_split(cohort, n_donors, np.random.default_rng([seed, n_donors])) for seed in seeds]
            all_results += results
            yield summarize_splits(f"{name}, {n_donors} donors per condition", results)
    yield summarize_splits("all", all_results)


def main():
    benchmarks = {
        "cells": (CELL_CASES, replicate_in_cells, "Wilcoxon"),
        "donors": (DONOR_CASES, replicate_in_donors, "edgeR"),
        "other_donors": (OTHER_DONOR_CASES, replicate_in_other_donors, "edgeR"),
        "splits": (COHORTS, None, "edgeR"),
        "screens": (SCREEN_CASES, replicate_in_screen, "Wilcoxon"),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first repeat")
    parser.add_argument("--repeats", type=int, default=4, help="random discovery sets or splits per case")
    parser.add_argument("--case", default="", help="run only the cases whose name contains this text")
    arguments = parser.parse_args()
    if "SC_DDBOOST_DATA" not in os.environ:
        parser.error("set SC_DDBOOST_DATA to the directory of the .h5ad files")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1; got {arguments.repeats}")
    all_cases, replicate, peer = benchmarks[arguments.benchmark]
    if not (cases := {name: case for name, case in all_cases.items() if arguments.case in name}):
        parser.error(f"--case matches none of: {'; '.join(all_cases)}")
    sc.settings.verbosity = 0
    seeds = range(arguments.seed, arguments.seed + arguments.repeats)
    if replicate is None:
        print_table(benchmark_splits(cases, seeds))
    else:
        print_table(summarize_replication(((name, list(replicate(*cases[name], seeds))) for name in cases), peer))


if __name__ == "__main__":
    main()
