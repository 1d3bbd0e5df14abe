"""Tools: each reads counts from an AnnData and writes its results there."""

from ._calibrate import calibrate
from ._ddboost import ddboost
from ._export import export_rank_genes_groups
from ._network import schirm_network
from ._schirm import schirm
from ._subtypes import subtypes

__all__ = ["calibrate", "ddboost", "export_rank_genes_groups", "schirm", "schirm_network", "subtypes"]
