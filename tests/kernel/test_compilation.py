"""The disk cache of compiled loops, and numba's settings."""

import shutil
from pathlib import Path

import numba
import pytest
from helpers import run_python

import jbatch
from jbatch._src.kernel.compilation import CompiledFunction


def test_cache_is_reused_until_indirectly_imported_source_changes(tmp_path):
    package = shutil.copytree(
        Path(jbatch.__file__).parent,
        tmp_path / "jbatch",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "constant.py").write_text("VALUE = 1\n")
    (package / "indirect.py").write_text("from jbatch.constant import VALUE\n")
    (package / "loop.py").write_text(
        "from jbatch._src.kernel.compilation import CompiledFunction\n"
        "from jbatch.indirect import VALUE\n"
        "@CompiledFunction\ndef get_value():\n    return VALUE\n"
    )
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from jbatch.loop import get_value; "
        "print(get_value.call(), len(get_value.call.stats.cache_hits))"
    )
    assert run_python(code) == "1 0\n"
    assert run_python(code) == "1 1\n"
    (package / "constant.py").write_text("VALUE = 22\n")
    assert run_python(code) == "22 0\n"


def test_disabled_jit_raises_until_enabled(monkeypatch):
    @CompiledFunction
    def double_value(value):
        return 2 * value

    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT=0"):
        double_value.call(4)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 0)
    assert double_value.call(4) == 8
