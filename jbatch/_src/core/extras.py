"""Import errors that give the install command of an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(name: str, feature: str) -> Iterator[None]:
    """Re-raises an `ImportError` from the `with` block with an install command.

    Args:
        name: The package extra that provides the imported modules.
        feature: The function or class that needs them, for the error message.
    """
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {error.name or name}. Install the extra jbatch-jax[{name}]: in a "
            f'clone, pip install ".[{name}]".'
        ) from error
