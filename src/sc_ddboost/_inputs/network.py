"""The inputs of `tl.schirm_network`: regulators, the prior network, conditions, samples and their limits."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .annotations import read_categorical
from .names import build_unknown_name_error, find_names, format_names
from .reference import choose_reference

#: The regulators' covariance takes memory and time in proportion to the square and the cube of their number.
MAX_REGULATORS = 3000
#: Each condition has its own covariance.
MAX_CONDITIONS, MAX_REGULATORS_TIMES_CONDITIONS = 30, 8000
#: With `sample_key`, the sums of the first pass have this many columns at most: sources times sample blocks.
MAX_SAMPLE_COLUMNS = 32_000
#: Each gene's null model solves a system of this size in every iteration.
MAX_COVARIATE_COLUMNS = 150
#: The minimum residual degrees of freedom of each condition.
MIN_CELLS = 20
SYMBOL_REMEDY = "If the symbols are in a column of `.var`, pass it as `gene_symbols`."


def read_prior(prior: pd.DataFrame | None) -> pd.DataFrame | None:
    """Validate a prior network, and return its edges with a nonzero weight as `source`, `target` and `weight`."""
    if prior is None:
        return None
    if not isinstance(prior, pd.DataFrame):
        raise TypeError(
            f"`prior` must be a DataFrame, as `decoupler.op.collectri()` returns; got {type(prior).__name__}."
        )
    if not {"source", "target"} <= set(prior.columns):
        raise ValueError(
            "`prior` needs the columns 'source' and 'target', and may have 'weight'; "
            f"got {format_names(prior.columns)}. Rename them."
        )
    if prior[["source", "target"]].isna().any(axis=None):
        raise ValueError("`prior` has missing values in 'source' or 'target'. Drop those rows.")
    table = prior[["source", "target"]].astype(str).reset_index(drop=True)
    weights = pd.to_numeric(prior["weight"], errors="coerce") if "weight" in prior else pd.Series(1, prior.index)
    table["weight"] = weights.to_numpy(dtype=float, na_value=np.nan)
    if not np.isfinite(table["weight"]).all():
        raise ValueError("The column 'weight' of `prior` must hold finite numbers, negative for repression.")
    table = table[table["weight"] != 0].drop_duplicates()
    if len(conflicts := table[table.duplicated(["source", "target"])]):
        source, target, _ = conflicts.iloc[0]
        raise ValueError(f"`prior` has several weights for the edge from {source!r} to {target!r}. Keep one of them.")
    if table.empty:
        raise ValueError("`prior` has no edge with a nonzero weight.")
    return table


def read_regulator_names(regulators: str | Iterable[str] | None, prior: pd.DataFrame | None) -> pd.Index:
    """Return the distinct names in `regulators`, by default the sources of `prior`."""
    if regulators is None:
        if prior is None:
            raise ValueError("Pass `regulators`, such as a list of transcription factors, or a `prior` network.")
        regulators = prior["source"]
    names = pd.Index([regulators] if isinstance(regulators, str) else list(map(str, regulators)), dtype=object).unique()
    if names.empty:
        raise ValueError("`regulators` is empty. Name the candidates, such as a list of transcription factors.")
    return names


def find_regulators(names: pd.Index, genes: pd.Index, *, is_required: bool) -> np.ndarray:
    """Return the indices in `genes` of the `names` that it has."""
    is_found = names.isin(genes)
    if is_required and not is_found.any():
        remedy = f"None of the {len(names)} regulators is in the data. {SYMBOL_REMEDY}"
        raise build_unknown_name_error("gene", names[0], genes, remedy)
    return find_names(names[is_found], genes)


def match_prior(
    prior: pd.DataFrame, regulators: pd.Index, candidates: pd.Series, *, max_genes: int, min_targets: int
) -> tuple[pd.Index, np.ndarray, sparse.csr_array]:
    """Restrict `prior` to the first `max_genes` of its targets in `candidates`, which maps names to gene indices.

    Returns
    -------
    The `regulators` that have `min_targets`; the indices of the targets; and the weights, sources by targets, with
    those regulators first. The order of the rows of `prior` does not matter.
    """
    targets = candidates[candidates.index.isin(prior["target"])][:max_genes]
    targets = targets.sort_index()
    prior = prior[prior["target"].isin(targets.index)]
    sizes = prior["source"].value_counts().sort_index()
    tested = sizes.index[(sizes >= min_targets) & sizes.index.isin(regulators)]
    if tested.empty:
        raise ValueError(
            f"None of the regulators has {min_targets} expressed targets in `prior`, of whose targets {len(targets)} "
            f"are expressed. Check that `prior` is for this organism. {SYMBOL_REMEDY}"
        )
    sources = tested.append(sizes.index.difference(tested))
    coordinates = sources.get_indexer(prior["source"]), targets.index.get_indexer(prior["target"])
    weights = sparse.csr_array((prior["weight"].to_numpy(), coordinates), (len(sources), len(targets)))
    return tested, targets.to_numpy(), weights


def read_conditions(adata: AnnData, key: str | None, reference: object) -> tuple[np.ndarray, list[str]]:
    """Return the cells' condition codes, with 0 for the reference, and the levels. Without `key` there is one level."""
    if key is None:
        if reference is not None:
            raise ValueError("`reference` names a condition, so it needs `condition_key`.")
        return np.zeros(adata.n_obs, int), [""]
    values = read_categorical(adata, key)
    reference_level = choose_reference(values, reference, key)
    levels = [reference_level, *values.categories.drop(reference_level)]
    return values.reorder_categories(levels).codes.astype(int), levels


def check_limits(n_regulators: int, n_conditions: int, n_columns: int) -> None:
    """Raise if the fit would take too much time or memory."""
    if n_conditions > MAX_CONDITIONS:
        raise ValueError(
            f"There are {n_conditions} conditions, and the limit is {MAX_CONDITIONS}. "
            "Compare a few at a time, with missing labels for the cells of the others."
        )
    if n_regulators > (limit := min(MAX_REGULATORS, MAX_REGULATORS_TIMES_CONDITIONS // n_conditions)):
        raise ValueError(
            f"There are {n_regulators} regulators, and the limit is {limit}"
            f"{f' for {n_conditions} conditions' * (limit < MAX_REGULATORS)}. "
            "Pass transcription factors only, or the most highly expressed candidates."
        )
    if n_columns > MAX_COVARIATE_COLUMNS:
        raise ValueError(
            f"`covariates` and `sample_key` need {n_columns} columns, one for each level, and the limit is "
            f"{MAX_COVARIATE_COLUMNS}. Merge levels, or fit subsets of the cells separately."
        )


def check_cells(
    condition: np.ndarray,
    levels: list[str],
    design: pd.DataFrame,
    key: str | None,
    sample: np.ndarray | None,
    sample_key: str | None,
) -> None:
    """Raise if a condition has too few cells or samples, or if a covariate is collinear with the condition."""
    for code, level in enumerate(levels):
        members = design[condition == code]
        n_samples = 1 if sample is None else len(np.unique(sample[condition == code]))
        if sample is not None and n_samples < 2:
            raise ValueError(
                f"`sample_key={sample_key!r}` has {n_samples} level{f' in the condition {level!r}' * bool(key)}, and "
                "replication needs at least 2. Omit `sample_key` to treat cells as independent."
            )
        n_required = MIN_CELLS + int((members.max() > members.min()).sum()) + n_samples - 1
        if len(members) < n_required:
            raise ValueError(
                f"{f'The condition {level!r} has' if key else 'There are'} only {len(members)} usable cells; with "
                f"these covariates a network needs at least {n_required}. Add cells"
                f"{', or give the cells of that condition a missing label' * bool(key)}."
            )
    for name in design.columns.unique("key") if key else ():
        values = design[name][condition >= 0].groupby(condition[condition >= 0])
        if values.max().equals(values.min()) and len(values.max().drop_duplicates()) > 1:
            raise ValueError(
                f"The covariate {name!r} is collinear with `condition_key={key!r}`. "
                "Remove it from `covariates`: the condition is already adjusted for."
            )


def check_sample_columns(n_sources: int, n_blocks: int) -> None:
    """Raise if the sums by sample would take too much memory."""
    if n_sources * n_blocks > MAX_SAMPLE_COLUMNS:
        raise ValueError(
            f"There are {n_sources} regulators and regulons, and with these samples and conditions the limit is "
            f"{MAX_SAMPLE_COLUMNS // n_blocks}. Pass fewer `regulators`, or compare fewer conditions at a time."
        )
