"""`get.network`, `get.regulons` and `get.regulators`."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from .. import _inputs, _log
from .._network.edges import EdgeKind
from .._network.specificity import compute_enrichment
from .._results.network import NetworkResult


def network(
    adata: AnnData,
    *,
    kind: EdgeKind | None = None,
    fdr: float | None = None,
    change_fdr: float | None = None,
    group: object = None,
    key: str = "schirm_network",
) -> pd.DataFrame:
    """Get the edges that :func:`~sc_ddboost.tl.schirm_network` found, sorted by significance.

    The table describes the cells and genes that were fitted, also after `adata` is subset or reordered.

    Parameters
    ----------
    adata
        Holds the result.
    kind
        ``"coexpression"``
            The default. The two genes are correlated beyond `min_correlation`, given the covariates.
        ``"direct"``
            The regulator has an effect given all other regulators and their shared programs. This is the default, and
            the only kind, for results that version 0.1 wrote.
        ``"regulon"``
            The regulator's regulon in `prior` is active, and the target is correlated with its activity.
    fdr
        Return the edges that are significant at this false discovery rate. By default, all stored edges, most of which
        are improbable.
    change_fdr
        Return the edges that differ between the conditions at this false discovery rate, sorted by `change_prob`.
    group
        The condition to compare with the reference. By default, a row for each edge and each condition.
    key
        The `key_added` of the fit.

    Returns
    -------
    A row for each edge, with the columns:

    `regulator`, `target`
        The genes.
    `mean`, `sd`
        The slope of the target's log expression on the regulator's, or on the regulon's activity. For a direct edge,
        it is conditional on the edge's being real.
    `prob`
        The posterior probability of the edge. Except for direct edges, that includes its sign.
    `fdr`
        The expected fraction of false edges in the table up to this row.
    `explained`
        The fraction of the target's latent variance that the edge explains.
    `correlation`
        Except for direct edges: the shrunken correlation, corrected for Poisson sampling noise.
    `prior_weight`
        For regulon edges: the weight in `prior`, or 0 for a new target.

    If conditions were compared, also:

    `group`, `reference`
        The two conditions.
    `mean_reference`, `change`, `change_sd`
        The slope in the reference, and that in `group` minus it, with its sd.
    `change_prob`, `change_fdr`
        The probability that the two differ, and the corresponding false discovery rate.
    """
    _check_rates(fdr=fdr, change_fdr=change_fdr)
    result = NetworkResult.from_adata(adata, key)
    kind, groups = result.resolve_kind(kind), result.groups
    if groups.empty and (group is not None or change_fdr is not None):
        raise ValueError("No conditions were compared. Run `tl.schirm_network` with `condition_key`.")
    table = result.tabulate_edges(kind, fdr)
    if group is not None:
        groups = pd.Index([_inputs.find_level(pd.Categorical(groups), group, str(result.parameters.condition_key))])
    if not groups.empty:
        table = pd.concat(result.add_changes(table, kind, name) for name in groups).sort_index(kind="stable")
    if change_fdr is not None:
        table = table[table["change_fdr"] <= change_fdr]
        table = table.iloc[np.lexsort((-(table["change"] / table["change_sd"]).abs(), -table["change_prob"]))]
    return table.reset_index(drop=True)


def regulons(adata: AnnData, *, fdr: float | None = None, key: str = "schirm_network") -> pd.DataFrame:
    """Get the regulons of the `prior` of :func:`~sc_ddboost.tl.schirm_network`, sorted by significance.

    A regulon is active if its targets covary among cells more than those of a rewired prior do, given the covariates.

    Parameters
    ----------
    adata
        Holds the result.
    fdr
        Return the regulons that are active at this false discovery rate. By default, all that were tested.
    key
        The `key_added` of the fit.

    Returns
    -------
    A row for each regulator, with the columns:

    `n_targets`
        The number of its targets in the prior that were used.
    `coherence`
        The variance of its activity, divided by that variance if the targets were independent.
    `prob`, `fdr`
        The probability that it is active, and the false discovery rate of the table up to this row.
    """
    _check_rates(fdr=fdr)
    result = NetworkResult.from_adata(adata, key)
    if result.regulons is None:
        raise ValueError("The result has no regulons. Run `tl.schirm_network` with `prior`.")
    table = result.regulons.tabulate().sort_values(["prob", "coherence"], ascending=False)
    return table if fdr is None else table[table["fdr"] <= fdr]


def regulators(
    adata: AnnData,
    genes: str | Iterable[str],
    *,
    kind: EdgeKind | None = None,
    fdr: float = 0.05,
    key: str = "schirm_network",
) -> pd.DataFrame:
    """Rank the regulators by the specificity of their edges for a set of genes.

    A regulator is specific if more of its significant edges end in `genes` than in a random set of targets with similar
    expression. A warning is logged if none is.

    Parameters
    ----------
    adata
        Holds the result of :func:`~sc_ddboost.tl.schirm_network`.
    genes
        Such as the significant genes of :func:`~sc_ddboost.get.dd_genes`. Those that were not targets are excluded.
    kind
        The kind of edge, as in :func:`network`. By default ``"regulon"`` if the fit had a `prior`.
    fdr
        The false discovery rate at which edges are counted, and at which a regulator is specific.
    key
        The `key_added` of the fit.

    Returns
    -------
    A row for each regulator, sorted by significance, with the columns:

    `n_expected`, `fdr`, `is_specific`
        The expected number of significant edges to `genes`, the Benjamini-Hochberg adjusted p-value of `n_targets`, and
        whether that is at most `fdr`. Results that version 0.1 wrote lack these, and are sorted by `explained`.
    `explained`, `explained_elsewhere`
        The fraction of a gene's latent variance that the regulator explains, weighted by the edge's probability and
        averaged over `genes`, and over all other targets.
    `n_targets`, `n_positive`, `n_negative`
        The number of its significant edges to `genes`: all, and by sign.
    `targets`
        The targets of those edges, sorted by significance and separated by commas.
    """
    _check_rates(fdr=fdr)
    result = NetworkResult.from_adata(adata, key)
    kind = result.resolve_kind(kind or ("regulon" if result.regulons else None))
    names, edges, gene_mask = result.get_sources(kind), result.edges[kind], _find_targets(genes, result.targets)
    in_set = gene_mask[edges.target]
    weight = edges.prob.astype(float) * edges.explained
    table = pd.DataFrame(index=names.rename("regulator"))
    for column, edge_mask, n_genes in (
        ("explained", in_set, gene_mask.sum()),
        ("explained_elsewhere", ~in_set, (~gene_mask).sum()),
    ):
        table[column] = np.bincount(edges.regulator, weight * edge_mask, len(names)) / (n_genes or np.nan)
    significant = result.tabulate_edges(kind, fdr)
    rows, significant = significant.index, significant[in_set[significant.index]]
    for column, part in (
        ("n_targets", significant),
        ("n_positive", significant[significant["mean"] > 0]),
        ("n_negative", significant[significant["mean"] < 0]),
    ):
        table[column] = part["regulator"].value_counts().reindex(names, fill_value=0)
    table["targets"] = significant.groupby("regulator")["target"].agg(", ".join).reindex(names, fill_value="")
    if result.target_reliability is None:
        return table.sort_values("explained", ascending=False, kind="stable")

    expected, p_values = compute_enrichment(
        edges.regulator[rows], edges.target[rows], len(names), gene_mask, result.target_reliability
    )
    adjusted = stats.false_discovery_control(p_values)
    table = table.assign(n_expected=expected, fdr=adjusted, is_specific=adjusted <= fdr)
    if not table["is_specific"].any():
        _log.warning(
            f"No regulator is specific for these {gene_mask.sum()} genes at `fdr={fdr}`, so the order of the table is "
            f"weak evidence. {'' if result.regulons else 'A fit with `prior` has more power.'}".strip()
        )
    return table.iloc[np.lexsort((-table["explained"], p_values))][[*table.columns.drop("targets"), "targets"]]


def _find_targets(genes: str | Iterable[str], targets: pd.Index) -> np.ndarray:
    """Return a mask of the `targets` that are in `genes`."""
    requested = pd.Index([genes] if isinstance(genes, str) else list(map(str, genes)), dtype=object).unique()
    if requested.empty:
        raise ValueError("`genes` is empty. Pass the genes whose regulators are to be ranked.")
    missing = requested.difference(targets, sort=False)
    if len(missing) == len(requested):
        remedy = "None of `genes` was a target of the network."
        raise _inputs.build_unknown_name_error("target", requested[0], targets, remedy)
    if len(missing):
        _log.warning(f"Excluding {len(missing)} of the {len(requested)} genes, such as {missing[0]!r}: not targets.")
    return targets.isin(requested)


def _check_rates(**rates: float | None) -> None:
    for name, value in rates.items():
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"`{name}` must be between 0 and 1, such as 0.05; got {value}.")
