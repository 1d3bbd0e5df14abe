import shutil
import subprocess
import sys
from pathlib import Path

from sc_ddboost._core import kernel_cache, numerics


def test_a_cached_kernel_is_recompiled_when_an_indirect_import_changes(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    shutil.copy(kernel_cache.__file__, package)
    (package / "__init__.py").write_text(
        "from pathlib import Path\nfrom .kernel_cache import register_cache_locator\n"
        "register_cache_locator(Path(__file__).parent)"
    )
    (package / "inner.py").write_text(
        "from numba import njit\nfrom . import constants\n@njit\ndef get_value():\n    return constants.VALUE"
    )
    (package / "outer.py").write_text(
        "from numba import njit\nfrom .inner import get_value\n@njit(cache=True)\ndef kernel():\n    return get_value()"
    )
    script = "from package.outer import kernel; print(kernel(), len(kernel.stats.cache_hits))"
    outputs = []
    for value in (1, 1, 2):
        (package / "constants.py").write_text(f"VALUE = {value}")
        outputs.append(subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path, text=True).strip())
    assert outputs == ["1 0", "1 1", "2 0"]


def test_the_package_kernels_use_the_import_aware_stamp():
    stamp = numerics.dot._cache._impl.locator.get_source_stamp()
    assert stamp == kernel_cache._hash_with_imports(Path(numerics.__file__))
