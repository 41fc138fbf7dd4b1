"""Derived arrays of batches whose token axis is sharded over explicit mesh axes."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jbatch import PackedBatch, SequenceLoader, nn

MESH = jax.make_mesh((2, 2), ("fsdp", "tp"), devices=jax.devices("cpu"))
EXAMPLES = [
    {"input_ids": list(range(1, size + 1)), "labels": [-100, *range(2, size + 1)]}
    | ({"weights": [0.5] * size} if size % 2 else {})
    for size in [3, 7, 2, 5, 6, 4, 3, 8]
]


def make_batch(layout, spec, stack=None):
    loader = SequenceLoader(
        EXAMPLES,
        8,
        batch_size=2,
        layout=layout,
        optional=["weights"],
        sharding=NamedSharding(MESH, spec),
        merge_device_axis=True,
        stack=stack,
    )
    return loader.epoch(0)[0]


def compute_outputs(batch):
    per_token = [batch.targets, batch.target_mask, batch.loss_mask, batch.positions]
    per_token.append(batch.present("weights"))
    per_row = [nn.pool(batch.tokens["input_ids"], batch, "max", mask=batch.loss_mask)]
    per_pair = []
    if isinstance(batch, PackedBatch):
        per_row += batch.get_segment_offsets()
        per_pair.append(batch.attention_mask())
    return per_token, per_row, per_pair


@pytest.mark.parametrize(
    ("layout", "spec", "stack", "is_jitted", "sets_mesh"),
    [
        ("packed", P("fsdp", "tp"), None, False, False),
        ("packed", P("fsdp", "tp"), 2, True, True),
        ("padded", P("fsdp", "tp"), None, True, False),
        ("padded", P(None, "tp"), None, False, True),
        ("concatenated", P(None, "tp"), None, True, False),
    ],
)
def test_outputs_match_host_and_keep_sharding(layout, spec, stack, is_jitted, sets_mesh):
    batch = make_batch(layout, spec, stack)
    expected = compute_outputs(jax.device_get(batch))
    with jax.set_mesh(MESH) if sets_mesh else nullcontext():
        outputs = (jax.jit(compute_outputs) if is_jitted else compute_outputs)(batch)
    jax.tree.map(np.testing.assert_array_equal, outputs, expected)
    row_spec = (None, spec[0]) if stack else (spec[0],)
    output_specs = [P(*row_spec, "tp"), P(*row_spec), P(*row_spec, None, "tp")]
    for arrays, output_spec in zip(outputs, output_specs, strict=True):
        for array in jax.tree.leaves(arrays):
            assert array.sharding.is_equivalent_to(NamedSharding(MESH, output_spec), array.ndim)


def test_pool_gradient_is_token_mask():
    batch = make_batch("packed", P("fsdp", "tp"))
    with jax.set_mesh(MESH):
        compute_gradient = jax.jit(jax.grad(lambda values, batch: nn.pool(values, batch).sum()))
        gradient = compute_gradient(batch.tokens["weights"], batch)
    np.testing.assert_array_equal(gradient, batch.mask)


def test_outputs_trace_under_symbolic_shapes():
    batch = make_batch("packed", P("fsdp", "tp"))
    (row_count,) = export.symbolic_shape("2 * b")
    specs = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(
            (row_count, *array.shape[1:]), array.dtype, sharding=array.sharding
        ),
        batch,
    )
    exported = export.export(jax.jit(compute_outputs))(specs)
    assert all(output.shape[0] == row_count for output in exported.out_avals)
