"""All access to private state of torch's `DataLoader`.

Private attributes of tensors, which the readers need too, are in `formats.pyg.internals`.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader


@cache
def _require_internals() -> None:
    """Raises `RuntimeError` unless `DataLoader` stores its state where this module expects."""
    empty_dataset: Any = []
    expected = {"_iterator", "dataset", "collate_fn", "sampler", "batch_sampler"}
    missing = sorted(expected - vars(DataLoader(empty_dataset)).keys())
    if missing:
        raise RuntimeError(
            f"jbatch.torch.DataLoader requires the DataLoader attributes {missing}, which are "
            f"missing in torch {torch.__version__}. Upgrade jbatch, or install torch 2.15."
        )


def get_persistent_iterator(loader: DataLoader[Any]) -> Any:
    """Returns the iterator that owns the persistent workers of `loader`, or `None`."""
    _require_internals()
    return loader._iterator


def set_persistent_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    """Makes `loader` reuse the persistent workers of `iterator` in later epochs."""
    loader._iterator = iterator


def copy_loader[Loader: DataLoader[Any]](loader: Loader, **attributes: Any) -> Loader:
    """Returns a shallow copy with new `attributes`, which `DataLoader.__setattr__` forbids."""
    _require_internals()
    result = copy.copy(loader)
    vars(result).update(attributes)
    return result
