"""The methods and settings of the SCHiRM paper's comparisons, shared by the benchmarks that repeat them."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNetCV, LassoCV, LinearRegression, RidgeCV
from sklearn.metrics import roc_auc_score, roc_curve

import sc_ddboost as sdd
from sc_ddboost.pl._style import OKABE_ITO

#: The number of candidates, and how many of them are active.
SETTINGS = {2: 1, 3: 1, 4: 2, 5: 2, 6: 3, 7: 3, 8: 4, 12: 4, 16: 4, 20: 4}
REGRESSIONS = {"OLS": LinearRegression, "lasso": LassoCV, "elastic net": ElasticNetCV, "ridge": RidgeCV}
STYLES = {
    "published, sign": (OKABE_ITO[0], "-"),
    "published, mean": (OKABE_ITO[0], "--"),
    "default, sign": (OKABE_ITO[1], "-"),
    "default, mean": (OKABE_ITO[1], "--"),
    "OLS": (OKABE_ITO[2], "-"),
    "lasso": (OKABE_ITO[3], "-"),
    "elastic net": (OKABE_ITO[4], ":"),
    "ridge": (OKABE_ITO[5], ":"),
    "correlation": (OKABE_ITO[7], ":"),
}


def compare_methods(adata, target, regulators, paper_priors=None):
    """Score the candidates by every method. `.obs["size_factor"]` must have a mean of one."""
    rows = {}
    # As in the paper, no method is adjusted for confounders: its real-data positives share a cell state by design.
    models = {"published": {"model": "paper", "priors": paper_priors}, "default": {"adjust_confounders": False}}
    for name, options in models.items():
        sdd.tl.schirm(adata, target, regulators, method="laplace", draws=10, size_factor_key="size_factor", **options)
        fit = sdd.get.schirm(adata, target)
        rows[f"{name}, sign"] = (fit["mean"] / fit["sd"]).abs(), np.nan  # ranks as the score does, without ties at 1
        rows[f"{name}, mean"] = fit["mean"].abs(), fit["mean"]
    logs = np.log1p(adata[:, [*regulators, target]].X.toarray() / adata.obs[["size_factor"]].to_numpy())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for name, regression in REGRESSIONS.items():
            coefficients = regression().fit(logs[:, :-1], logs[:, -1]).coef_
            rows[name] = np.abs(coefficients), coefficients
    rows["correlation"] = np.abs(np.corrcoef(logs.T)[-1, :-1]), np.nan
    tables = {name: pd.DataFrame({"score": s, "estimate": e}, index=regulators) for name, (s, e) in rows.items()}
    return pd.concat(tables, names=["method", "regulator"]).reset_index().assign(candidates=len(regulators))


def tabulate_by_setting(results, measure):
    """Tabulate a measure of each setting's and method's rows."""
    table = results.groupby(["candidates", "method"]).apply(measure, include_groups=False).unstack()
    return table[list(STYLES)].dropna(axis=1)


def compute_auroc(rows):
    return roc_auc_score(rows["active"], rows["score"])


def draw_roc(results, path):
    figure, panels = plt.subplots(2, 5, figsize=(11, 5.3), sharex=True, sharey=True, layout="constrained")
    for ax, (m, setting) in zip(panels.flat, results.groupby("candidates"), strict=True):
        for method, (colour, line) in STYLES.items():
            rows = setting[setting["method"] == method]
            ax.plot(*roc_curve(rows["active"], rows["score"])[:2], line, color=colour, linewidth=1.2, label=method)
        ax.set_title(f"{SETTINGS[m]} of {m} active", fontsize=10)
        ax.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    figure.supxlabel("false positive rate")
    figure.supylabel("true positive rate")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=80)
