"""Compiles functions with numba on their first call, using its disk cache where possible."""

import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from numba import config, njit

_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_IMPORT_PATTERN = re.compile(rb"^from (jbatch[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


@cache
def _compute_source_digest(module_name: str) -> str:
    """Returns a hash of the source of a module, and of all jbatch modules that it depends on."""
    module = sys.modules[module_name]
    source = module.__loader__.get_data(module.__file__)  # type: ignore[union-attr]  # File and zip loaders have it.
    digest = hashlib.sha256(source)
    for parent, names in _IMPORT_PATTERN.findall(source):
        submodules = [parent + b"." + name for name in re.findall(rb"\w+", names)]
        for dependency in map(bytes.decode, [parent, *submodules]):
            if dependency in sys.modules:
                digest.update(_compute_source_digest(dependency).encode())
    return digest.hexdigest()[:16]


def compile_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Makes `function` callable from compiled code only. It is cached as part of its caller."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)(function)


class CompiledFunction[**P, R]:
    """A lazily compiled function. A read-only, full or corrupt cache only costs a recompilation.

    Attributes:
        call: Calls the function. After the first call, this is the numba dispatcher itself.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        # numba compiles imported constants and functions into the caller, but invalidates its cache
        # only when the caller's file changes. It names the cache files after `__qualname__`.
        function.__qualname__ += f"_{_compute_source_digest(function.__module__)}"
        self._function = function
        self.call: Callable[P, R] = self._compile_and_call

    def _compile_and_call(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if config.DISABLE_JIT:
            raise RuntimeError(
                "NUMBA_DISABLE_JIT is set, but jbatch's loops use raw memory and cannot run "
                "uncompiled. Unset it, or set NUMBA_DISABLE_JIT=0."
            )
        dispatcher = None
        try:
            dispatcher = njit(cache=True, **_JIT_OPTIONS)(self._function)
            result = dispatcher(*args, **kwargs)
        except Exception:  # The kernels never raise, and a corrupt pickle can raise anything.
            if dispatcher is not None and not dispatcher.signatures:
                with suppress(OSError):
                    dispatcher.recompile()  # Clears the cache, so that the next process refills it.
            dispatcher = njit(**_JIT_OPTIONS)(self._function)
            result = dispatcher(*args, **kwargs)
        self.call = dispatcher
        return result
