"""Recognition of `.obs` columns that identify donors, samples or batches, to prevent pseudoreplication."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _log
from .annotations import DONOR_PLACEHOLDERS, convert_to_labels, read_column

DONOR_WORDS = frozenset(
    "donor patient subject individual indiv ind participant person volunteer animal mouse mice rat monkey macaque "  # noqa: SIM905
    "pig fish embryo".split()
)
SAMPLE_WORDS = frozenset({"sample", "biosample", "specimen", "replicate", "rep", "library", "orig", "hashtag", "hto"})
BATCH_WORDS = frozenset({"batch", "dataset", "study"})
#: Words that can accompany the words above in the name of an identifier.
IDENTIFIER_WORDS = frozenset(
    "id ids ident identifier name number num no nr code label key uuid accession tag biological bio".split()  # noqa: SIM905
)
#: Words in the names of columns that divide a condition by a property of the cells, not by their origin.
CELL_PROPERTY_WORDS = frozenset(
    "cluster clusters leiden louvain res type types celltype subtype state annotation phase clone clonotype guide "  # noqa: SIM905
    "guides grna sgrna perturbation target".split()
)
#: A column whose median level has fewer cells than this describes cells, not samples.
MIN_SAMPLE_CELLS = 5
MAX_BATCHES = 1000


def split_words(name: object) -> set[str]:
    """Split a column name at punctuation, digits and camel case, without `IDENTIFIER_WORDS`."""
    words = (word.lower() for word in re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+", str(name)))
    return {re.sub(r"(?<=...)(id|name)$", "", word) for word in words} - IDENTIFIER_WORDS


def _find_columns(adata: AnnData, words: frozenset[str]) -> list[str]:
    """List the columns whose names consist of `words` and `IDENTIFIER_WORDS`."""
    return [name for name in list_columns(adata) if set() < split_words(name) <= words]


def list_columns(adata: AnnData) -> list[str]:
    """List the columns of `.obs` that have a unique name."""
    columns = pd.Index(adata.obs.columns)
    return [name for name in columns[~columns.duplicated(keep=False)] if isinstance(name, str)]


def read_codes(adata: AnnData, name: str) -> np.ndarray:
    """Return the level codes of a column, or -1 throughout if its values describe single cells."""
    column = read_column(adata.obs, name)
    no_codes = np.full(adata.n_obs, -1)
    if pd.api.types.is_float_dtype(column) and (column % 1 > 0).any() and not split_words(name) <= DONOR_WORDS:
        return no_codes
    if column.dtype == object:  # may hold lists, which cannot be hashed
        column = column.astype("str")
    cell_counts = column.value_counts()
    if not cell_counts[cell_counts > 0].median() >= MIN_SAMPLE_CELLS:
        return no_codes
    return convert_to_labels(column, DONOR_PLACEHOLDERS).codes


def _list_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct pairs of codes among the cells that have both."""
    is_known = (first >= 0) & (second >= 0)
    base = int(second.max()) + 1
    return np.divmod(pd.unique(first[is_known].astype(np.int64) * base + second[is_known]), max(base, 1))


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Test whether each level of `inner` occurs in one level of `outer`."""
    return np.bincount(_list_pairs(inner, outer)[0]).max(initial=0) == 1


def _count_levels_by_group(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(_list_pairs(codes, groups)[1], minlength=groups.max() + 1)


def read_replicate_codes(adata: AnnData) -> dict[str, np.ndarray]:
    """Read the level codes of each column that is named like a donor or a sample, donors first."""
    names = [*_find_columns(adata, DONOR_WORDS), *_find_columns(adata, DONOR_WORDS | SAMPLE_WORDS)]
    return {name: read_codes(adata, name) for name in dict.fromkeys(names)}


def read_batch_codes(adata: AnnData) -> np.ndarray | None:
    """Return the codes of the finest column that is named like a donor, sample or batch, if any has two levels."""
    columns = (read_codes(adata, name) for name in _find_columns(adata, DONOR_WORDS | SAMPLE_WORDS | BATCH_WORDS))
    return max((codes for codes in columns if 0 < codes.max() < MAX_BATCHES), key=np.max, default=None)


def _find_nested_columns(adata: AnnData, groups: np.ndarray, design_keys: Collection[object]) -> list[str]:
    """List the columns of any name that divide every condition into levels of its own, as samples do."""
    columns = {name: read_codes(adata, name) for name in list_columns(adata)}
    is_property = {name: bool(split_words(name) & CELL_PROPERTY_WORDS) or name in design_keys for name in columns}
    properties = [
        codes for name, codes in columns.items() if is_property[name] and _count_levels_by_group(codes, groups)[0] > 1
    ]

    def is_property_by_condition(codes: np.ndarray) -> bool:
        level_counts = _count_levels_by_group(codes, groups)
        return any(
            is_nested(codes, other) and np.array_equal(level_counts, _count_levels_by_group(other, groups))
            for other in properties
        )

    return [
        name
        for name, codes in columns.items()
        if not is_property[name]
        and is_nested(codes, groups)
        and _count_levels_by_group(codes, groups).min() > 1
        and not is_property_by_condition(codes)
    ]


def check_undeclared_replicates(adata: AnnData, groups: np.ndarray, design_keys: Collection[object]) -> None:
    """Raise if `.obs` identifies replicates of the `groups` (a code for each cell), for a call without `sample_key`."""
    names = []
    for name, codes in read_replicate_codes(adata).items():
        is_replicated = _count_levels_by_group(codes, groups) > 1
        if is_replicated[0] or is_replicated[1:].all():
            names.append(name)
    donor_names = [name for name in names if name in _find_columns(adata, DONOR_WORDS)]
    if names := donor_names or names or _find_nested_columns(adata, groups, design_keys):
        raise ValueError(
            "`.obs` appears to identify replicates, and treating cells as independent inflates the FDR "
            f"(pseudoreplication). Pass {' or '.join(f'`sample_key={name!r}`' for name in names)} (a level in both "
            "conditions is a pair), or `sample_key=False` only if these levels are not biological replicates."
        )


def check_sample_independence(
    adata: AnnData, sample_key: str, samples: np.ndarray, groups: np.ndarray, covariate_keys: Collection[str]
) -> None:
    """Raise if a donor column groups the levels of `sample_key`. `samples` and `groups` have a code for each cell."""
    donor_columns = _find_columns(adata, DONOR_WORDS)
    if sample_key in donor_columns:
        return
    samples = np.where(groups >= 0, samples, -1)
    for name in donor_columns:
        donors = read_codes(adata, name)
        if not is_nested(samples, donors) or is_nested(donors, samples):
            continue
        donor_counts = _count_levels_by_group(donors, groups)
        if donor_counts.max() == 1:
            _log.warning(f"{name!r} has one level per condition, so the results do not generalise to other donors.")
            continue
        is_one_sample_per_donor = np.array_equal(
            donor_counts, _count_levels_by_group(np.where(donors >= 0, samples, -1), groups)
        )
        if not (is_one_sample_per_donor and name in covariate_keys):
            raise ValueError(
                f"Several levels of `sample_key={sample_key!r}` come from one level of {name!r}, so they are not "
                f"independent. Pass `sample_key={name!r}`: a donor's cells are pooled within a condition and paired "
                f"across conditions. If {name!r} reuses labels for different individuals, make them unique."
            )
