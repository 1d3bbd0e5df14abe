"""Networks of real cells against curated edges, knockouts and negative controls, beside correlation and boosting.

python benchmarks/network_real.py DATA_DIRECTORY {ranking,boosting,controls,knockouts,regulons,donors}...
"""

import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from network_boosting import fit_boosting, pivot_edges
from scipy import sparse, stats

import sc_ddboost as sdd

DATA_DIRECTORY = Path(sys.argv[1])
COVARIATES = {
    "pbmc4k": ["cell_type"],
    "kang_pbmc": ["condition", "cell_type"],
    "velmeshev_autism": ["cell_type", "donor"],
    "litvinukova_heart": ["cell_type", "donor"],
}
MAX_CELLS, N_REGULATORS, N_TARGETS, N_BOOSTED_TARGETS = 4000, 300, 2500, 200
PRIOR = pd.read_csv(DATA_DIRECTORY / "collectri.csv.gz").set_axis(["source", "target", "weight"], axis=1)


def load_study(name):
    """Return a subsample of cells, the transcription factors detected in 5% of them, and the most detected genes."""
    adata = ad.read_h5ad(DATA_DIRECTORY / f"{name}.h5ad")
    adata = adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:MAX_CELLS])].copy()
    detection = pd.Series(np.ravel((adata.X > 0).mean(0)), adata.var_names).sort_values(ascending=False, kind="stable")
    is_factor = detection.index.isin((DATA_DIRECTORY / "transcription_factors.txt").read_text().split())
    return adata, detection.index[is_factor & (detection >= 0.05)][:N_REGULATORS], detection.index[:N_TARGETS]


def adjust_log_counts(adata, genes, covariates):
    """Return log-normalized counts, standardized after regression on log depth and `covariates`."""
    totals = np.ravel(adata.X.sum(1))
    values = np.log1p(adata[:, genes].X.toarray() / totals[:, None] * np.median(totals))
    design = pd.get_dummies(adata.obs[covariates], dtype=float).assign(depth=np.log(totals)).to_numpy()
    return np.nan_to_num(stats.zscore(values - design @ np.linalg.lstsq(design, values, rcond=1e-8)[0]))


def compute_correlations(adata, regulators, targets, covariates):
    x, y = (adjust_log_counts(adata, genes, covariates) for genes in (regulators, targets))
    return pd.DataFrame(x.T @ y / adata.n_obs, regulators, targets)


def get_scores(adata, kind, regulators, targets):
    """Return signed regulators-by-targets scores in the order of the table."""
    edges = sdd.get.network(adata, kind=kind)
    edges["score"] = np.sign(edges["mean"]) * (edges["prob"] + 1e-6 * np.linspace(1, 0, len(edges)))
    like = pd.DataFrame(index=regulators, columns=targets)
    return pd.DataFrame(pivot_edges(edges, "score", like), regulators, targets)


def rank_pairs(scores):
    """Return the pairs of distinct genes by decreasing magnitude, with ties in random order."""
    pairs = scores.rename_axis(index="source", columns="target").stack().rename("score").reset_index()
    pairs = pairs[pairs["source"] != pairs["target"]].sample(frac=1, random_state=0)
    return pairs.sort_values("score", key=abs, ascending=False, kind="stable")


def compute_precision_ratio(scores):
    """Return the fraction of curated edges among as many top pairs, divided by their fraction among all pairs."""
    pairs = rank_pairs(scores).merge(PRIOR, how="left")
    curated = pairs.dropna()
    is_curated = pairs["weight"].notna()[
        pairs["source"].isin(curated["source"]) & pairs["target"].isin(curated["target"])
    ]
    return is_curated.head(len(curated)).mean() / is_curated.mean()


def measure_ranking():
    for name, covariates in COVARIATES.items():
        adata, *genes = load_study(name)
        sdd.tl.schirm_network(adata, *genes, covariates=covariates)
        row = {"data": name, "correlation": compute_precision_ratio(compute_correlations(adata, *genes, covariates))}
        for kind in ("coexpression", "direct"):
            significant = sdd.get.network(adata, kind=kind, fdr=0.05)
            row |= {kind: compute_precision_ratio(get_scores(adata, kind, *genes)), f"n_{kind}": len(significant)}
        yield row | {"direct regulators": significant["regulator"].value_counts().head(3).to_dict()}


def measure_boosting(names=("kang_pbmc",)):
    for name in names:
        covariates = COVARIATES[name]
        adata, regulators, targets = load_study(name)
        sdd.tl.schirm_network(adata, regulators, targets, covariates=covariates)
        curated = PRIOR["target"][PRIOR["source"].isin(regulators)]
        targets = targets[targets.isin(curated) & ~targets.isin(regulators)].to_series()
        genes = regulators, targets.sample(N_BOOSTED_TARGETS, random_state=0).index
        importances, _ = fit_boosting(*(adjust_log_counts(adata, each, covariates) for each in genes))
        yield {
            "data": name,
            "coexpression": compute_precision_ratio(get_scores(adata, "coexpression", *genes)),
            "correlation": compute_precision_ratio(compute_correlations(adata, *genes, covariates)),
            "boosting": compute_precision_ratio(pd.DataFrame(importances, *genes)),
        }


def measure_controls():
    rng = np.random.default_rng(0)
    for name, covariates in COVARIATES.items():
        adata, *genes = load_study(name)
        in_half = rng.random(adata.n_obs) < 0.5
        half = sdd.tl.schirm_network(adata[in_half].copy(), *genes, covariates=covariates, copy=True)
        edges = sdd.get.network(half, fdr=0.05)
        held_out = compute_correlations(adata[~in_half], *genes, covariates).stack()
        same_sign = held_out[zip(edges["regulator"], edges["target"], strict=True)].to_numpy() * edges["mean"] > 0
        counts = adata.X.toarray()
        for cells in adata.obs.groupby(covariates, observed=True).indices.values():
            for rows in np.array_split(cells[np.argsort(counts[cells].sum(1))], -(-len(cells) // 25)):
                counts[rows] = rng.permuted(counts[rows], axis=0)
        adata.X = sparse.csr_matrix(counts)
        sdd.tl.schirm_network(adata, *genes, covariates=covariates)
        null_counts = {kind: len(sdd.get.network(adata, kind=kind, fdr=0.05)) for kind in ("coexpression", "direct")}
        yield {"data": name, "same sign": same_sign.mean(), **null_counts}


def measure_knockouts():
    screen = ad.read_h5ad(DATA_DIRECTORY / "papalexi_crispr.h5ad")
    genes = screen.var_names.intersection(screen.obs["target"].unique()), screen.var_names
    values, is_control = adjust_log_counts(screen, genes[1], ["replicate"]), screen.obs["target"] == "non-targeting"
    tests = [
        stats.ttest_ind(values[is_control], values[screen.obs["target"] == name], equal_var=False) for name in genes[0]
    ]
    effects = rank_pairs(pd.DataFrame([test.statistic for test in tests], *genes)).rename(columns={"score": "effect"})
    effects["effect"] *= stats.false_discovery_control(2 * stats.norm.sf(effects["effect"].abs())) <= 0.05
    controls = screen[is_control].copy()
    sdd.tl.schirm_network(controls, *genes, covariates="replicate")
    scores = {kind: get_scores(controls, kind, *genes) for kind in ("coexpression", "direct")}
    for method, table in (scores | {"correlation": compute_correlations(controls, *genes, ["replicate"])}).items():
        top = rank_pairs(table).head(50).merge(effects)
        yield {"method": method, "confirmed of the top 50": (top["score"] * top["effect"] > 0).sum()}


def measure_regulons():
    for name, covariates in COVARIATES.items():
        adata, regulators, targets = load_study(name)
        held_out = targets[::3]
        prior = PRIOR[PRIOR["target"].isin(targets.difference(held_out))]
        rewired = prior.assign(source=np.random.default_rng(0).permutation(prior["source"]))
        row = {
            "data": name,
            "correlation": compute_precision_ratio(compute_correlations(adata, regulators, held_out, covariates)),
        }
        for label, table in (("prior", prior), ("rewired", rewired.drop_duplicates(["source", "target"]))):
            sdd.tl.schirm_network(adata, regulators, held_out, prior=table, covariates=covariates)
            row[label] = compute_precision_ratio(get_scores(adata, "regulon", regulators, held_out))
            row[f"active, {label}"] = " ".join(sdd.get.regulons(adata, fdr=0.05).index)
        yield row


def measure_donors():
    for name in ("kang_full", "velmeshev_autism", "litvinukova_heart"):
        adata, regulators, targets = load_study(name)
        donors, row = adata.obs["donor"].cat.categories, {"data": name}
        for seed in range(3):
            adata.obs[f"split {seed}"] = adata.obs["donor"].isin(np.random.default_rng(seed).permutation(donors)[::2])
        for key in ("split 0", "split 1", "split 2", "condition"):
            covariates = ["cell_type", "condition"][: 2 if name == "kang_full" and key != "condition" else 1]
            options = {"covariates": covariates, "condition_key": key, "sample_key": "donor"}
            sdd.tl.schirm_network(adata, regulators[:100], targets[:500], **options)
            row[key] = [len(sdd.get.network(adata, kind=kind, change_fdr=0.05)) for kind in ("coexpression", "direct")]
        yield row


if __name__ == "__main__":
    sc.settings.verbosity = 0
    for section in sys.argv[2:]:
        print(pd.DataFrame(globals()[f"measure_{section}"]()).round(2).to_string(index=False), flush=True)
