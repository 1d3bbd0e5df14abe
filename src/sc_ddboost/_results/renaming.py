"""Mapping of the names in a stored `tl.ddboost` result to categories that were renamed after the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs.annotations import convert_to_labels, is_continuous, read_column
from .._stats.design import build_membership
from .contrast import FormulaContrast
from .ddboost import AnnotatedSubtypes, DDBoostResult
from .storage import read_result


def read_ddboost_result(adata: AnnData, key: str) -> DDBoostResult:
    """Open the result under `key`, with the names that its conditions and subtypes now have in `.obs`.

    Its `subtype_labels` are the labels in ``.obs[f"{key}_subtype"]``. They differ from `subtypes` if the user renamed
    the column that was passed as `subtype_key`.
    """
    result = DDBoostResult.from_uns(read_result(adata, key, "ddboost"))
    conditions = [str(result.reference), *result.group_names]
    labels = result.subtype_names
    condition_key, subtype_key = result.params["condition_key"], result.params["subtype_key"]
    if f"{key}_subtype" not in adata.obs.columns:
        return replace(result, subtype_labels=labels)
    subtype = convert_to_labels(read_column(adata.obs, f"{key}_subtype"))
    is_fitted = subtype.codes >= 0
    subtype = subtype[is_fitted]
    stored_counts = result.samples.cells.sum(0, keepdims=True)
    current_counts = np.bincount(subtype.codes, minlength=len(subtype.categories))[None]
    if condition_key in adata.obs.columns:
        condition = _read_fitted_labels(adata, condition_key, is_fitted)
        levels, current_counts = list(condition.categories), _cross_tabulate(condition, subtype)
        if result.samples.term is None:
            stored_counts = build_membership(result.samples.group).astype(int) @ result.samples.cells
            conditions = _match_levels(conditions, stored_counts, levels, current_counts)
        else:  # `reference="rest"` names no level, and includes the levels that are not compared
            group_counts = (result.samples.side == 1) @ result.samples.cells
            if len(levels) == len(result.groups):
                conditions[1:] = _match_levels(conditions[1:], group_counts, levels, current_counts)
            current_counts = current_counts.sum(0, keepdims=True)
    level_names = _match_factor_levels(adata, result, subtype, is_fitted)
    conditions = _rename_formula_conditions(replace(result, level_names=level_names), conditions)
    current_labels = _match_levels(labels, stored_counts.T, list(subtype.categories), current_counts.T)

    names, given = current_labels, result.given_subtypes
    if subtype_key == f"{key}_subtype" and len(given.name) == len(labels):
        given = replace(given, name=np.array(names, object)[given.subtype])
    elif subtype_key in adata.obs.columns:
        annotation = _read_fitted_labels(adata, subtype_key, is_fitted)
        subtype = subtype.set_categories(current_labels)
        annotated_names, given_names = _follow_annotation(labels, given, subtype, annotation)
        given = replace(given, name=given_names)
        names = annotated_names if current_labels == labels else names
    return replace(
        result,
        reference=conditions[0],
        groups=np.array(conditions[1:], object),
        subtypes=np.array(names, object),
        subtype_labels=current_labels,
        level_names=level_names,
        given_subtypes=given,
    )


def _match_factor_levels(
    adata: AnnData, result: DDBoostResult, subtype: pd.Categorical, is_fitted: np.ndarray
) -> dict[str, dict[str, str]]:
    """Map the stored levels to their current names, for each factor of a formula that has a renamed level."""
    variables, level_names = result.samples.variables, {}
    for key in () if variables is None else variables.columns.intersection(adata.obs.columns):
        assert variables is not None
        if is_continuous(variables[key]):
            continue
        stored, current = variables[key].array, _read_fitted_labels(adata, key, is_fitted)
        levels = list(stored.categories)
        stored_counts = build_membership(stored.codes).astype(int) @ result.samples.cells
        names = _match_levels(levels, stored_counts, list(current.categories), _cross_tabulate(current, subtype))
        if names != levels:
            level_names[key] = dict(zip(levels, names, strict=True))
    return level_names


def _rename_formula_conditions(result: DDBoostResult, conditions: list[str]) -> list[str]:
    """Rename those of the reference and the groups that are named after a level of the tested factor."""
    if not result.level_names or (contrast := FormulaContrast.from_result(result, 0)) is None:
        return conditions
    names = result.level_names.get(contrast.tested_keys[0], {})
    n_levels = 1 if isinstance(result.params["contrast"], Mapping) else len(conditions)  # the user named the groups
    return [names.get(name, name) for name in conditions[:n_levels]] + conditions[n_levels:]


def _read_fitted_labels(adata: AnnData, key: str, is_fitted: np.ndarray) -> pd.Categorical:
    return convert_to_labels(read_column(adata.obs, key))[is_fitted].remove_unused_categories()


def _cross_tabulate(rows: pd.Categorical, columns: pd.Categorical) -> np.ndarray:
    shape = (len(rows.categories), len(columns.categories))
    is_known = (rows.codes >= 0) & (columns.codes >= 0)
    cells = rows.codes[is_known].astype(int) * shape[1] + columns.codes[is_known]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def _match_levels(
    stored: list[str], stored_counts: np.ndarray, current: list[str], current_counts: np.ndarray
) -> list[str]:
    """Return the current name of each stored level, or its stored name if no match is certain.

    Levels are recognised by their cell counts in the levels of the other column, which renaming and reordering keep.
    """
    stored_signatures, current_signatures = (
        [tuple(np.sort(row[row > 0])) for row in counts] for counts in (stored_counts, current_counts)
    )
    matches = {}
    if sorted(stored_signatures) == sorted(current_signatures):
        names_by_signature: dict[tuple, list[str]] = {}
        for name, signature in zip(current, current_signatures, strict=True):
            names_by_signature.setdefault(signature, []).append(name)
        for name, signature in zip(stored, stored_signatures, strict=True):
            if len(candidates := names_by_signature[signature]) == 1:
                matches[name] = candidates[0]
    unmatched = [name for name in current if name not in matches.values()]
    matches |= {name: name.strip() for name in stored if name not in matches and name.strip() in unmatched}
    old_names = [name for name in stored if name not in matches]
    new_names = [name for name in current if name not in matches.values()]
    if len(old_names) == len(new_names) == 1:
        matches[old_names[0]] = new_names[0]
    names = [matches.get(name, name) for name in stored]
    return names if len(set(names)) == len(names) else stored


def _follow_annotation(
    labels: Sequence[str], given: AnnotatedSubtypes, subtype: pd.Categorical, annotation: pd.Categorical
) -> tuple[list[str], np.ndarray]:
    """Name each subtype after its cells' current `annotation`. Return those names, and those of the given labels."""
    names, given_names = list(labels), np.array(list(given.name), object)
    for index, cell_counts in enumerate(_cross_tabulate(subtype, annotation)):
        parts = list(annotation.categories[cell_counts > 0])
        is_part = given.subtype == index
        if len(parts) == is_part.sum() and set(parts) != set(given_names[is_part]):
            names[index] = " + ".join(parts)
            given_names[is_part] = parts
    names = [name if names.count(name) == 1 else f"{name} ({label})" for name, label in zip(names, labels, strict=True)]
    return names, given_names
