"""Differential distribution and gene dependencies from single-cell counts."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core, _log  # noqa: F401 (`_core` configures the Numba cache before any kernel is defined)

if TYPE_CHECKING:
    from . import datasets, get, pl, tl

__all__ = ["__version__", "datasets", "get", "pl", "tl"]
__version__ = version("sc-ddboost")


def __getattr__(name: str) -> ModuleType:
    """Import a public module on first use, so that a fit does not wait for the plotting libraries."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return __all__
