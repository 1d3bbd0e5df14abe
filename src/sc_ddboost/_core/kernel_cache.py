"""Invalidation of Numba's on-disk cache when a module that a kernel imports changes.

Numba compares only the file that defines a kernel, although the machine code also contains the functions and constants
of other modules. This module is the only one that uses Numba's cache internals.
"""

import ast
import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching

#: Matches a top-level relative import. Parsing whole files would slow down the import of the package.
RELATIVE_IMPORT = re.compile(rb"^from \.[\w.]* import (?:\([^)]*\)|.*)", re.MULTILINE)


@cache
def _find_relative_imports(source: Path) -> set[Path]:
    """Return the source files that the top-level relative imports of `source` name."""
    candidates = []
    for node in ast.parse(b"\n".join(RELATIVE_IMPORT.findall(source.read_bytes()))).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            module = source.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            submodules = [module / f"{alias.name}.py" for alias in node.names]
            candidates += submodules
            if not all(path.is_file() for path in submodules):
                candidates += [module.with_suffix(".py"), module / "__init__.py"]
    return {path for path in candidates if path.is_file()}


@cache
def _hash_with_imports(source: Path) -> bytes:
    """Hash `source` and every file that it imports, directly or indirectly, from its own package."""
    sources: set[Path] = set()
    pending = {source}
    while pending:
        sources |= pending
        pending = set().union(*map(_find_relative_imports, pending)) - sources
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).digest()


def register_cache_locator(package_directory: Path) -> None:
    """Make cached kernels under `package_directory` depend on their imports. Call it before any is defined."""
    locators: list[Any] = caching.CacheImpl._locator_classes
    default_locators = list(locators)

    class ImportAwareLocator:
        @staticmethod
        def from_function(function: Callable[..., Any], source: str) -> Any:
            if not Path(source).is_relative_to(package_directory) or not Path(source).is_file():
                return None
            for locator_class in default_locators:
                if (locator := locator_class.from_function(function, source)) is not None:
                    locator.get_source_stamp = lambda: _hash_with_imports(Path(source))
                    return locator
            return None

    locators.insert(0, ImportAwareLocator)
