"""Stored results as tables."""

from ._calibration import calibration
from ._ddboost import composition, dd_genes, subtype_effects
from ._diagnostics import diagnostics
from ._groups import groups
from ._network import network, regulators, regulons
from ._schirm import posterior, schirm, schirm_model

__all__ = [
    "calibration",
    "composition",
    "dd_genes",
    "diagnostics",
    "groups",
    "network",
    "posterior",
    "regulators",
    "regulons",
    "schirm",
    "schirm_model",
    "subtype_effects",
]
