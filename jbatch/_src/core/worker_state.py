"""Serializes a function for worker processes, with the module variables that it reads.

cloudpickle serializes a function of an importable module by name. A worker would then read that
module's variables as they are after import, and not as the parent process has since set them.
"""

import importlib
import io
import pickle
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterator
from enum import EnumType
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)


def serialize_function(function: Callable[..., Any]) -> bytes:
    """Returns the input of `deserialize_function`.

    Raises:
        TypeError: If `function` refers to an object that cannot be pickled.
    """
    buffer = io.BytesIO()
    pickler = _VariablePickler(buffer)
    try:
        pickler.dump(function)
        pickler.dump(list(pickler.variables.values()))
    except Exception as error:  # `__reduce__` may raise any exception.
        raise TypeError(
            f"workers= requires a source and a function that can be pickled, but: {error}. Open a "
            "database or file in the worker: omit its handle in __getstate__, and reopen it on "
            "first use. Or copy the examples to a store with GraphStore.write(path, source), or "
            "use workers=0."
        ) from error
    return buffer.getvalue()


def deserialize_function(data: bytes) -> Callable[..., Any]:
    """Returns the function in `data`, after assigning the module variables that it reads."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    function = unpickler.load()
    for owner, name, value in unpickler.load():
        setattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name, value)
    return function


class _VariablePickler(cloudpickle.Pickler):
    """A pickler that also collects the data variables that the pickled user code refers to.

    Attributes:
        variables: `(owner, name, value)` by owner and name. An owner is a class or a module name.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: dict[tuple[Any, str], tuple[Any, str, Any]] = {}
        self._visited: set[type | FunctionType] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self._visit_code(value)
        return super().reducer_override(value)

    def _visit_code(self, code: type | FunctionType) -> None:
        if code in self._visited or not _is_user_module(code.__module__):
            return
        self._visited.add(code)
        if isinstance(code, FunctionType):
            names = sorted(set(_iterate_names(code.__code__)))
            self._visit_module(code.__globals__.get("__name__"), names, set())
            return
        for base in code.__bases__:
            self._visit_code(base)
        for name, value in list(vars(code).items()):
            self._visit_variable(code, name, getattr(value, "__func__", value))

    def _visit_module(self, module_name: Any, names: list[str], visited: set[str]) -> None:
        """Visits the variables called `names` in a module and in the user modules among them."""
        if module_name in visited or not _is_user_module(module_name):
            return
        visited.add(module_name)
        namespace = vars(sys.modules[module_name])
        for name in names:
            if isinstance(namespace.get(name), ModuleType):
                self._visit_module(namespace[name].__name__, names, visited)
            elif name in namespace:
                self._visit_variable(module_name, name, namespace[name])

    def _visit_variable(self, owner: type | str, name: str, value: Any) -> None:
        self._visit_code(value if isinstance(value, type | FunctionType) else type(value))
        module_name = owner if isinstance(owner, str) else owner.__module__
        # cloudpickle serializes the main module's code by value, with its variables.
        if module_name == "__main__" or name.startswith("__") or isinstance(owner, EnumType):
            return
        if _is_data(value, set()):
            self.variables[owner, name] = (owner, name, value)


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yields the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


@cache
def _get_library_directories() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _is_user_module(module_name: Any) -> bool:
    """Returns whether a module is the main one, or is not part of Python, jbatch or a library."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if path is None:
        return module_name == "__main__"
    is_jbatch = module_name.partition(".")[0] == "jbatch"
    return not is_jbatch and not path.startswith(_get_library_directories())


def _is_data(value: Any, visited_ids: set[int]) -> bool:
    """Returns whether `value` has only scalars and arrays, and so no process-specific resource."""
    if isinstance(value, _SCALAR_TYPES) or id(value) in visited_ids:
        return True
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and not isinstance(value.base, np.memmap)
    visited_ids.add(id(value))
    if type(value) in (list, tuple, set, frozenset):
        items = value
    elif type(value) is dict:
        items = [*value, *value.values()]
    elif isinstance(value, SimpleNamespace | Namespace) or _is_user_module(type(value).__module__):
        if not hasattr(value, "__dict__"):
            return False
        items = vars(value).values()
    else:
        return False
    return all(_is_data(item, visited_ids) for item in items)
