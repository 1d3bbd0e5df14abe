"""The tool that infers subtypes."""

from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _log
from .._inputs.condition_design import ConditionSpecification
from .._inputs.validation import build_clustering_options, is_published, read_cells
from .._results.ddboost import list_field_names
from .._results.fields import build_subtype_fields
from .._results.parameters import CountSource
from .._results.storage import check_writable, write_results
from .._results.subtypes import SubtypesResult, get_stored_tool
from .._subtypes.pipeline import infer_subtypes


def subtypes(
    adata: AnnData,
    condition_key: str | None = None,
    *,
    n_subtypes: int | None = None,
    model: Literal["full", "paper"] = "full",
    use_rep: str | None = None,
    clusterer: Any = None,
    sample_key: str | Literal[False] | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    size_factor_key: str | None = None,
    key_added: str = "ddboost",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Cluster cells into subtypes that the conditions and samples share.

    :func:`~sc_ddboost.tl.ddboost` does this by itself. Call it to inspect the subtypes first, or to use them elsewhere.

    Parameters
    ----------
    adata
        Cells by genes, with counts.
    condition_key
        A column of `.obs`. With it, neither a response to the condition nor a difference in depth splits a subtype.
    n_subtypes, model, use_rep, clusterer, sample_key
        As in :func:`~sc_ddboost.tl.ddboost`.
    layer, use_raw, gene_symbols, size_factor_key, key_added, rng, n_jobs, copy
        As in :func:`~sc_ddboost.tl.ddboost`. Earlier results under the same `key_added` are replaced.

    Returns
    -------
    The copy if `copy=True`, else `None`. Sets:

    `.obs["ddboost_subtype"]`
        The subtype, numbered from the largest down. Excluded cells have none.
    `.obs["ddboost_stability"]`
        The cell's co-clustering frequency with the rest of its subtype, over the randomized clusterings.
    `.obsm["X_ddboost"]`
        The embedding, where one was computed.
    `.uns["ddboost"]`
        `params` and `format_version`.
    """
    check_writable(adata, key_added, copy=copy)
    published = is_published(model)
    source = CountSource(layer, use_raw, gene_symbols, size_factor_key)
    expression = source.read(adata, n_jobs)
    specification = ConditionSpecification(
        adata=adata, condition_key=condition_key, sample_key=sample_key, is_compared=False
    )
    build_options = partial(
        build_clustering_options,
        adata,
        published=published,
        n_subtypes=n_subtypes,
        n_draws=None,
        use_rep=use_rep,
        clusterer=clusterer,
    )
    build_options(specification.annotated_design.design)  # raises before the counts are read
    cells, labeled = read_cells(expression, specification)
    clusterings, embedding = infer_subtypes(cells, build_options(labeled.design), np.random.default_rng(rng))

    names = [str(index) for index in range(clusterings.labels.max() + 1)]
    _log.info(f"Found {len(names)} subtypes.")
    if get_stored_tool(adata, key_added) == "ddboost":
        _log.warning(f"Replacing the result in `.uns[{key_added!r}]`, which was computed from other subtypes.")
    params = {"condition_key": condition_key, "sample_key": sample_key, "model": model, "use_rep": use_rep}
    result = SubtypesResult(params | asdict(source), names).to_uns()
    labels = pd.Categorical.from_codes(clusterings.labels, names)
    fields = build_subtype_fields(key_added, cells, clusterings, labels, embedding)
    return write_results(adata, copy=copy, uns={key_added: result}, var={}, **fields, stale=list_field_names(key_added))
