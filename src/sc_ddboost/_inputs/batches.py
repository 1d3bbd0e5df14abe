"""Recognition of `.obs` columns that identify technical batches and are associated with the condition."""

import numpy as np
import scipy

from .annotations import MAX_COVARIATE_LEVELS, is_continuous
from .condition_design import ConditionSpecification
from .formula_design import FormulaSpecification
from .replicates import BATCH_WORDS, CELL_PROPERTY_WORDS, is_nested, list_columns, read_codes, split_words

TECHNICAL_WORDS = BATCH_WORDS | {"lane", "run", "plate", "chip", "flowcell", "pool", "channel", "gem", "gemgroup"}
#: Words that can accompany those above in the name of a batch.
QUALIFIER_WORDS = frozenset({"seq", "sequencing", "library", "prep", "processing", "technical", "x"})
#: The level of the chi-squared test of association.
SIGNIFICANCE_LEVEL = 0.05


def _is_batch_name(name: str) -> bool:
    words = split_words(name)
    if "batch" in words:
        return not words & CELL_PROPERTY_WORDS
    return words == {"gem", "group"} or set() < words - QUALIFIER_WORDS <= TECHNICAL_WORDS


def find_associated_batches(specification: ConditionSpecification | FormulaSpecification) -> dict[str, bool]:
    """Map each batch column that is associated with the groups of the design to whether it determines the group.

    A batch that a categorical covariate or the donors' random effects account for is omitted.
    """
    adata, design = specification.adata, specification.annotated_design.design
    covariates = specification.variables.drop(columns=specification.tested_keys)
    factors = [values.cat.codes.to_numpy() for _, values in covariates.items() if not is_continuous(values)]
    batches = {}
    for name in list_columns(adata):
        if name in specification.keys or not _is_batch_name(name):
            continue
        codes = np.where(design.sample >= 0, read_codes(adata, name), -1)
        if not 0 < codes.max() < MAX_COVARIATE_LEVELS or any(is_nested(factor, codes) for factor in factors):
            continue
        if design.replicated and is_nested(codes, np.append(design.donor, -1)[design.sample]):
            continue
        units = np.flatnonzero(codes >= 0)
        if design.replicated and is_nested(design.sample, codes):
            units = units[np.unique(design.sample[units], return_index=True)[1]]
        table = scipy.stats.contingency.crosstab(design.cell_group[units], codes[units]).count
        if scipy.stats.contingency.chi2_contingency(table, correction=False).pvalue < SIGNIFICANCE_LEVEL:
            batches[name] = is_nested(codes, design.cell_group)
    return batches
