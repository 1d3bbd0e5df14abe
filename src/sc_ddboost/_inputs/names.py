"""Lookup of names that users pass, and formatting of names for messages."""

from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np
import pandas as pd

#: A message lists all valid choices if there are at most this many.
MAX_LISTED_CHOICES = 12


def format_names(names: Iterable[object], limit: int = 6) -> str:
    """Quote the first `limit` names, separated by commas."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit] + ["..."] * (len(quoted) > limit))


def build_unknown_name_error(kind: str, name: object, choices: Iterable[object], remedy: str = "") -> ValueError:
    """Build the error for a name that is not among `choices`, suggesting the closest matches."""
    by_folded_name = {str(choice).casefold(): str(choice) for choice in choices}
    if matches := get_close_matches(str(name).casefold(), by_folded_name, n=3):
        hint = f"Did you mean {' or '.join(repr(by_folded_name[match]) for match in matches)}?"
    elif len(by_folded_name) <= MAX_LISTED_CHOICES:
        hint = f"The choices are: {format_names(by_folded_name.values(), MAX_LISTED_CHOICES) or 'none'}."
    else:
        hint = "No name is close to it."
    return ValueError(f"There is no {kind} {name!r}. {hint} {remedy}".strip())


def find_names(requested: str | Iterable[str], genes: pd.Index) -> np.ndarray:
    """Return the index in `genes` of each `requested` name. Raise for a name that is unknown or ambiguous."""
    names = [requested] if isinstance(requested, str) else [str(name) for name in requested]
    duplicates = set(genes[genes.duplicated()])
    indices = dict(zip(genes, range(len(genes)), strict=True))
    for name in names:
        if name not in indices:
            remedy = "If the symbols are in a column of `.var`, pass it as `gene_symbols`."
            raise build_unknown_name_error("gene", name, genes, remedy)
        if name in duplicates:
            raise ValueError(
                f"Several genes are named {name!r}. Make the names unique, as with `adata.var_names_make_unique()`."
            )
    return np.array([indices[name] for name in names], dtype=np.intp)
