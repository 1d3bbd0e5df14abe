"""The tool that finds differentially distributed genes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _log
from .._dd.pipeline import fit_differential_distribution
from .._inputs.formula import Contrast
from .._inputs.specification import build_specification
from .._inputs.validation import (
    build_clustering_options,
    check_fdr,
    is_published,
    read_cells,
    read_gene_mask,
)
from .._results.ddboost import list_field_names
from .._results.ddboost_assembly import build_result, name_subtypes
from .._results.fields import build_subtype_fields
from .._results.parameters import CountSource, build_params
from .._results.storage import check_writable, write_results
from .._subtypes.pipeline import infer_subtypes
from ._fitting import build_annotated_clusterings, build_model, check_pseudobulk_size


def ddboost(
    adata: AnnData,
    condition_key: str | None = None,
    *,
    design: str | None = None,
    contrast: Contrast | None = None,
    groups: str | int | Sequence[str | int] | None = None,
    reference: str | int | Mapping[str, str | int] | None = None,
    subtype_key: str | None = None,
    n_subtypes: int | None = None,
    n_draws: int | None = None,
    use_rep: str | None = None,
    clusterer: Any = None,
    sample_key: str | Literal[False] | None = None,
    covariates: str | Sequence[str] | None = None,
    mask_var: str | np.ndarray | pd.Series | None = None,
    model: Literal["full", "paper"] = "full",
    fdr: float = 0.05,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    size_factor_key: str | None = None,
    key_added: str = "ddboost",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes whose distribution differs between conditions, and the kind of each change.

    A gene is differentially distributed (DD) if the subtypes that differ in it changed in proportion (composition), if
    its mean changed within a subtype (expression), or if its dispersion did (shape). The method extends scDDboost (Ma,
    Korthauer, Kendziorski and Newton).

    Parameters
    ----------
    adata
        Cells by genes, with counts: in memory, backed, lazy or a Dask array. TPM and FPKM are accepted; log-transformed
        values are not.
    condition_key
        The column of `.obs` with the conditions. With `covariates`, it is the short form of a `design`.
    design
        A formula of `.obs` columns, such as ``"~ sex + age"`` or ``"~ genotype * treatment"``, in place of
        `condition_key`, `groups` and `covariates`.
    contrast
        The term of `design` to test, or a mapping from names to linear combinations of its coefficients, such as
        ``{"B vs A": "arm[T.B] - arm[T.A]"}``. Each name is a `group` for `get` and `pl`. A slope is per unit of its
        variable, and a term with several coefficients gives one omnibus test.
    groups
        The conditions to compare with the reference. By default, all others.
    reference
        The baseline level. By default, the one with a usual name for a control, else the first of two or of ordered
        levels. `"rest"` compares each group with all other cells. With `design`: a level of a tested factor, or a
        mapping from factors to levels.
    subtype_key
        A column of `.obs` with cell types or clusters. Without it, subtypes are inferred.
    n_subtypes
        The number of subtypes to infer. By default it is estimated.
    n_draws
        Randomized clusterings to average over: 50 for the published model, and up to 10 for the full one.
    use_rep
        An embedding in `.obsm`, or a matrix of all distances in `.obsp`, from which to infer subtypes.
    clusterer
        A scikit-learn-style estimator that takes precomputed distances, in place of K-medoids.
    sample_key
        The column of `.obs` with the independent units, such as donors or guides. Conditions and categorical covariates
        that vary within a unit define repeated samples, which share its random effect. `False` treats cells as
        independent.
    covariates
        Columns of `.obs` to adjust for. They may describe samples (sex, age) or cells (mitochondrial fraction). A
        column that is named like a batch and is associated with the condition is added, unless `covariates=[]`.
    mask_var
        The genes to test, as booleans or a column of `.var`. Size factors, subtypes and priors use all genes.
    model
        `"full"`, or `"paper"` for the published model: composition only, without replicates or covariates.
    fdr
        The target false discovery rate of each comparison.
    layer
        The layer with the counts, if they are not in `.X`.
    use_raw
        Whether the counts are in `.raw`.
    gene_symbols
        A column of `.var` with the names to show in tables and plots.
    size_factor_key
        A column of `.obs` with size factors, which are then not normalized further.
    key_added
        The key in `.uns`, and the prefix of the other fields.
    rng
        A seed or generator. The same seed gives the same result for any `n_jobs`.
    n_jobs
        Threads; -1 for all cores. By default, `scanpy.settings.n_jobs`.
    copy
        Whether to return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy=True`, else `None`. Sets these fields. With several comparisons `.var` gets none: use
    :func:`~sc_ddboost.get.dd_genes`. Untested genes and excluded cells have NaN.

    `.obs["ddboost_subtype"]`
        The subtype. Condition-specific clusters of one subtype are merged, as ``a + b``.
    `.obs["ddboost_stability"]`
        The cell's co-clustering frequency with its subtype over the randomized clusterings; 1 for annotated subtypes.
    `.obs["ddboost_size_factor"]`
        The cell's size factor, including the normalization factor of its sample.
    `.obsm["X_ddboost"]`
        The embedding, where one was computed.
    `.var["ddboost_prob"]`
        The posterior probability that the gene is DD.
    `.var["ddboost_lfsr"]`
        The local false sign rate: the probability that nothing changed, or that the mean moved against `log2fc`.
    `.var["ddboost_fdr"]`, `.var["ddboost_is_dd"]`
        The mean `lfsr` of the genes that rank at least as high, and whether the gene is significant at `fdr`.
        `model="paper"` has no `lfsr`, and uses ``1 - prob``.
    `.var["ddboost_score"]`
        A signed z-like statistic, for ranking and enrichment analysis.
    `.var["ddboost_prob_composition"]`, `.var["ddboost_prob_expression"]`, `.var["ddboost_prob_shape"]`
        The probability of each kind of change.
    `.var["ddboost_log2fc"]`, `.var["ddboost_log2fc_composition"]`, `.var["ddboost_log2fc_expression"]`
        The shrunken log2 fold change of the mean over all cells, and the two components that sum to it.
    `.var["ddboost_pattern"]`
        Which subtypes share the gene's mean, such as ``B = NK < Mono``.
    `.uns["ddboost"]`
        `params`, `format_version`, the posteriors of every comparison and subtype, the subtypes' counts and proportions
        with intervals, the probability that composition changed, pattern weights and diagnostics.
    """
    check_writable(adata, key_added, copy=copy)
    check_fdr(fdr)
    published = is_published(model)
    clustering: dict[str, Any] = {
        "n_subtypes": n_subtypes,
        "n_draws": n_draws,
        "use_rep": use_rep,
        "clusterer": clusterer,
    }
    if subtype_key is not None and (names := [name for name, value in clustering.items() if value is not None]):
        raise ValueError(f"`{names[0]}` is for inferring subtypes, and `subtype_key` gives them. Pass one of the two.")
    source = CountSource(layer, use_raw, gene_symbols, size_factor_key)
    expression = source.read(adata, n_jobs)
    mask = read_gene_mask(expression, mask_var)
    specification = build_specification(
        adata,
        condition_key=condition_key,
        design=design,
        contrast=contrast,
        groups=groups,
        reference=reference,
        sample_key=sample_key,
        covariates=covariates,
        subtype_key=subtype_key,
        published=published,
    )
    labeled = specification.annotated_design
    check_size = partial(check_pseudobulk_size, n_genes=len(mask), published=published)
    if labeled.subtypes is None:
        build_clustering_options(adata, labeled.design, published=published, **clustering)  # raises before any pass
    check_size(labeled.design, n_subtypes or 1 if labeled.subtypes is None else len(labeled.subtypes.categories))

    start = _log.info(f"Comparing {_format_comparisons(labeled.groups)} in {condition_key or design!r}")
    cells, labeled = read_cells(expression, specification)
    if not expression.totals.gene[mask].any():
        raise ValueError("None of the genes in `mask_var` has any counts.")
    generator = np.random.default_rng(rng)
    if labeled.subtypes is None:
        options = build_clustering_options(adata, labeled.design, published=published, **clustering)
        clusterings, embedding = infer_subtypes(cells, options, generator)
        check_size(labeled.design, int(max(labels.max() for labels in [clusterings.labels, *clusterings.draws])) + 1)
    else:
        clusterings, embedding = build_annotated_clusterings(labeled), None
    fit = fit_differential_distribution(cells, clusterings, build_model(cells, generator, published=published))

    params = build_params(
        specification, labeled.groups[0], source, model=model, fdr=fdr, use_rep=use_rep, clusterer=clusterer, rng=rng
    )
    result = build_result(fit, labeled, expression, mask, params)
    subtypes = _label_subtypes(clusterings.labels, fit.merge_targets, labeled.subtypes, subtype_key)
    fields = build_subtype_fields(key_added, cells, clusterings, subtypes, embedding)
    fields["obs"][f"{key_added}_size_factor"] = np.where(cells.is_used, fit.size_factor, np.nan)
    stale = set(list_field_names(key_added))
    if subtype_key == f"{key_added}_subtype" and f"{key_added}_stability" in adata.obs:  # from `tl.subtypes`
        del fields["obs"][f"{key_added}_stability"]
        stale -= {f"{key_added}_stability", f"X_{key_added}"}
    var = result.build_var_columns(key_added, expression.var.index, adata.var_names)
    n_calls = result.count_significant_genes().sum()
    _log.info(
        f"    {len(result.subtypes)} subtypes; {n_calls} DD calls among {len(result.gene_index)} genes", time=start
    )
    return write_results(adata, copy=copy, uns={key_added: result.to_uns()}, var=var, **fields, stale=stale)


def _label_subtypes(
    clusters: np.ndarray, merge_targets: np.ndarray, annotated: pd.Categorical | None, subtype_key: str | None
) -> pd.Categorical:
    """Return each used cell's subtype, and warn if annotated clusters were merged."""
    names, order = name_subtypes(merge_targets, annotated)
    if annotated is not None and (merged := [name for name in names if name not in annotated.categories]):
        _log.warning(
            f"Merging condition-specific clusters of `subtype_key={subtype_key!r}`: {', '.join(map(repr, merged))}. "
            "Their differences count as differential expression."
        )
    return pd.Categorical.from_codes(np.argsort(order)[merge_targets][clusters], names)


def _format_comparisons(groups: list[str]) -> str:
    return f"{repr(groups[1]) if len(groups) == 2 else f'{len(groups) - 1} groups'} with {groups[0]!r}"
