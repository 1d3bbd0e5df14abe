"""Plots of stored results."""

from ._calibration import calibration
from ._diagnostics import diagnostics
from ._distributions import distributions
from ._effects import decomposition, volcano
from ._groups import groups
from ._heatmap import heatmap
from ._network import network
from ._patterns import patterns
from ._proportions import proportions
from ._samples import samples
from ._schirm import schirm
from ._subtype_effects import subtype_effects
from ._subtypes import subtypes

__all__ = [
    "calibration",
    "decomposition",
    "diagnostics",
    "distributions",
    "groups",
    "heatmap",
    "network",
    "patterns",
    "proportions",
    "samples",
    "schirm",
    "subtype_effects",
    "subtypes",
    "volcano",
]
