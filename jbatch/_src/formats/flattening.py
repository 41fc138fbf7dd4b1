"""Extracts the leaves of single examples quickly, using a fully validated example as a template."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.axes import ENDPOINTS, GRAPHS, SEQUENCES
from jbatch._src.core.paths import convert_key_path, format_path
from jbatch._src.core.schema import Schema
from jbatch._src.formats.pyg.attribute_names import NODE_KEYS
from jbatch._src.formats.pyg.edge_index import EdgeIndexLayout, infer_edge_index_layout
from jbatch._src.formats.pyg.internals import get_attribute_mapping, has_expected_internals
from jbatch._src.formats.pyg.offsets import is_index_name, overrides_collation
from jbatch._src.formats.sequences import SequenceExample
from jbatch._src.ingest.values import to_numpy

_Converter = Callable[[Any], np.ndarray]


class Flattener(NamedTuple):
    """Extracts the leaves of examples that have the structure of one template.

    Attributes:
        flatten: Returns a new list of an example's leaves, or raises if its structure differs.
        names: The dotted path of each leaf. For a size, this is the name of its axis.
        converters: For each leaf that needs conversion, its index and a function that returns it
            as a numpy array with a leading row axis.
    """

    flatten: Callable[[Any], list[Any]]
    names: list[str]
    converters: list[tuple[int, _Converter]]


def make_flattener(template: Any, schema: Schema) -> Flattener | None:
    """Returns a flattener for examples like `template`, or `None` if they need the slow path.

    Args:
        template: An example that has been read and validated.
        schema: The schema that resulted from reading it.
    """
    if type(template) in (GraphsTuple, SequenceExample):
        return _make_pytree_flattener(template)
    if schema.axes[-1] == SEQUENCES:
        return _make_token_flattener(template, schema)
    is_pyg_data = hasattr(template, "edge_stores") and not hasattr(type(template), "to_data_list")
    has_attributes = type(template) is dict or (
        is_pyg_data and not overrides_collation(template.__class__)
    )
    if has_attributes and schema.axes[-1] == GRAPHS and schema.axes[0].type is None:
        return _make_attribute_flattener(template, schema)
    return None


def _make_pytree_flattener(template: Any) -> Flattener:
    """Returns the flattener for a `GraphsTuple` or a `SequenceExample`."""
    treedef: Any
    keyed_leaves, treedef = jax.tree_util.tree_flatten_with_path(template)
    names = []
    converters = []
    for index, (key_path, value) in enumerate(keyed_leaves):
        names.append(format_path(convert_key_path(key_path)))
        converter = _select_converter(value, needs_row_axis=False)
        if converter:
            converters.append((index, converter))
    return Flattener(treedef.flatten_up_to, names, converters)


def _make_token_flattener(template: Any, schema: Schema) -> Flattener | None:
    """Returns the flattener for a numpy array of tokens, or a dict of such arrays."""
    treedef: Any
    keyed_leaves, treedef = jax.tree_util.tree_flatten_with_path(
        template, is_leaf=lambda node: type(node) is not dict
    )
    names = [format_path(("tokens", *convert_key_path(path))) for path, _ in keyed_leaves]
    are_arrays = all(type(value) is np.ndarray and value.ndim for _, value in keyed_leaves)
    if not are_arrays or not schema.field_by_name.keys() >= set(names):
        return None
    return Flattener(treedef.flatten_up_to, names, [])


def _make_attribute_flattener(template: Any, schema: Schema) -> Flattener | None:
    """Returns the flattener for a homogeneous PyG `Data`, or a dict with PyG's attribute names."""
    graph_class = type(template)
    attributes = template if isinstance(template, Mapping) else template.to_dict()
    name_by_key = {field.path[1]: field.name for field in schema.fields if len(field.path) == 2}
    feature_keys = attributes.keys() - {"edge_index"}
    if "edge_index" not in attributes or any(is_index_name(str(key)) for key in feature_keys):
        return None
    node_key = next((key for key in NODE_KEYS if key in attributes), "")
    if "num_nodes" not in attributes and name_by_key.get(node_key) != f"nodes.{node_key}":
        return None
    # If the template fits both layouts, the layout of a later (2, 2) `edge_index` is unknown.
    layout = infer_edge_index_layout(np.shape(attributes["edge_index"]))
    if layout is None:
        return None
    to_endpoints: _Converter = _transpose_pairs
    if layout == EdgeIndexLayout.ROWS:
        to_endpoints = _select_array_converter(attributes["edge_index"])
    attribute_count = len(attributes)
    # The first and the last leaf are replaced with the senders and the receivers.
    get_leaves = itemgetter("edge_index", *feature_keys, "edge_index")
    # `to_dict` makes a copy, which can be skipped unless it hides or adds attributes.
    reads_storage = (
        graph_class is not dict
        and graph_class.to_dict.__module__.startswith("torch_geometric")
        and has_expected_internals()
        and get_attribute_mapping(template).keys() == attributes.keys()
    )

    def flatten_graph(graph: Any) -> list[Any]:
        if reads_storage:
            mapping = get_attribute_mapping(graph)
        else:
            mapping = graph if graph_class is dict else graph.to_dict()
        if type(graph) is not graph_class or len(mapping) != attribute_count:
            raise ValueError
        leaves = list(get_leaves(mapping))
        endpoints = to_endpoints(leaves[0])
        if len(endpoints) != 2:
            raise ValueError
        # Indexing an array is several times faster than unpacking it.
        leaves[0] = endpoints[0]
        leaves[-1] = endpoints[1]
        return leaves

    names = []
    converters = []
    for index, key in enumerate(feature_keys, 1):
        name = name_by_key.get(key, "n_node" if key == "num_nodes" else f"globals.{key}")
        names.append(name)
        field = schema.field_by_name.get(name)
        if field is None and key != "num_nodes":
            continue
        needs_row_axis = field is not None and np.ndim(attributes[key]) == len(field.shape)
        converter = _select_converter(attributes[key], needs_row_axis)
        if converter:
            converters.append((index, converter))
    return Flattener(flatten_graph, [ENDPOINTS[0], *names, ENDPOINTS[1]], converters)


def _transpose_pairs(pairs: Any) -> np.ndarray:
    """Returns an `edge_index` of shape `[E, 2]` as a contiguous `[2, E]` array."""
    return np.ascontiguousarray(to_numpy(pairs).T)


def _select_converter(template_value: Any, needs_row_axis: bool) -> _Converter | None:
    """Returns the converter for values like `template_value`, or `None` if they need none."""
    if isinstance(template_value, str):
        return None
    if needs_row_axis or getattr(template_value, "ndim", 0) == 0:
        return _add_row_axis
    if isinstance(template_value, np.ndarray):
        return None
    return _select_array_converter(template_value)


def _select_array_converter(template_value: Any) -> _Converter:
    """Returns the unbound `numpy` method of a tensor if it works, or else a generic converter."""
    # The method raises for any other value, which sends that example to the slow path.
    with suppress(TypeError, RuntimeError, AttributeError):
        converter = type(template_value).numpy
        converter(template_value)
        return converter
    return _convert_unless_numpy


def _add_row_axis(value: Any) -> np.ndarray:
    return _make_integer_row(value) if type(value) is int else to_numpy(value)[None]


@lru_cache(maxsize=4096)
def _make_integer_row(value: int) -> np.ndarray:
    """Returns `[value]`, cached because sizes and labels recur and the kernel only reads them."""
    return to_numpy(value)[None]


def _convert_unless_numpy(value: Any) -> np.ndarray:
    # A numpy array keeps its class, so that an `AnnotatedArray` does not match the template.
    return value if isinstance(value, np.ndarray) else to_numpy(value)
