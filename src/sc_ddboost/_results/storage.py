"""Atomic writing of results to an AnnData, and reading with a format version check."""

from collections.abc import Iterable, Mapping
from typing import Any

from anndata import AnnData

from .._core.matrix import is_dask_array
from .._inputs.annotations import load_dataframe

FORMAT_VERSION = 2


def check_writable(adata: AnnData, key: str, *, copy: bool) -> None:
    """Raise, before any computation, if the results could not be stored."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}.")
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(
            f"`key_added` must be a name without '/', which .h5ad and .zarr keys cannot contain; got {key!r}."
        )
    if adata.isbacked and copy:
        raise ValueError("A backed AnnData cannot be copied. Use `copy=False`, or call `.to_memory()` first.")
    if adata.isbacked and adata.is_view:
        raise ValueError(
            "A subset of a backed AnnData cannot hold results. Call `.to_memory()` on it, or pass the whole "
            "object with missing labels for the cells to exclude."
        )


def write_results(
    adata: AnnData,
    *,
    copy: bool,
    uns: Mapping[str, Any],
    obs: Mapping[str, Any] | None = None,
    var: Mapping[str, Any] | None = None,
    obsm: Mapping[str, Any] | None = None,
    stale: Iterable[str] = (),
) -> AnnData | None:
    """Store results in one last step, and return what a tool returns.

    Each entry of `uns` replaces a whole top-level entry, so that the parent of a view is untouched.
    Columns and entries that are named in `stale` are dropped.
    """
    stale = set(stale)
    tables = {}
    for name, columns in (("obs", obs), ("var", var)):
        if columns is not None:
            table = load_dataframe(getattr(adata, name))
            tables[name] = table.drop(columns=list(stale - set(columns)), errors="ignore").assign(**columns)
    entries = {**{key: value for key, value in adata.uns.items() if key not in stale}, **uns}
    target = adata.copy() if copy else adata
    for name, table in tables.items():
        setattr(target, name, table)
    for key in stale & set(target.obsm):
        del target.obsm[key]
    target.obsm.update(obsm or {})
    target.uns = {key: value if key in uns else target.uns[key] for key, value in entries.items()}
    return target if copy else None


def read_result(adata: AnnData, key: str, tool: str) -> Mapping[str, Any]:
    """Return what `tl.<tool>` stored under `key`: a mapping with `tool` and `format_version`."""
    result = adata.uns.get(key)
    if not isinstance(result, Mapping) or result.get("tool") != tool:
        others = [name for name, entry in adata.uns.items() if isinstance(entry, Mapping) and entry.get("tool") == tool]
        remedy = f"Pass `key={others[0]!r}`." if others else f"Run `sc_ddboost.tl.{tool}` first."
        raise ValueError(f"`.uns[{key!r}]` holds no result of `tl.{tool}`. {remedy}")
    if result["format_version"] > FORMAT_VERSION:
        raise ValueError(f"`.uns[{key!r}]` was written by a newer sc_ddboost. Upgrade the package to read it.")
    return _load_lazy_values(result)


def _load_lazy_values(value: Any) -> Any:
    """Load the arrays and tables that `read_lazy` left on disk, without modifying the nested mapping."""
    if hasattr(type(value), "to_memory"):
        return value.to_memory()
    if isinstance(value, Mapping):
        return {name: _load_lazy_values(item) for name, item in value.items()}
    return value.compute(scheduler="synchronous") if is_dask_array(value) else value
