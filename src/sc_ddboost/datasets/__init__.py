"""Simulated and public data."""

from ._public import kang_pbmc, replogle_crispri, zhao_glioblastoma
from ._simulate_dd import simulate_dd
from ._simulate_network import simulate_network
from ._simulate_schirm import simulate_schirm

__all__ = ["kang_pbmc", "replogle_crispri", "simulate_dd", "simulate_network", "simulate_schirm", "zhao_glioblastoma"]
