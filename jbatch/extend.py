"""The protocols that customise a loader, and the base class of all loaders."""

from jbatch._src.loader.example_source import Source
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.protocols import Sampler

__all__ = ["Loader", "Sampler", "Source"]
