"""Restores states, including those whose epoch an earlier release planned differently.

A state names its plan by a digest. If the loader's own plan has another digest, the plans of
earlier releases are tried in turn, and the one that matches finishes the saved epoch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jbatch._src.loader import state as states
from jbatch._src.loader.epochs import Pipeline
from jbatch._src.loader.protocols import Json
from jbatch._src.loader.state import Position, StateMismatchError
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.packed_epochs import PackedEpochs
from jbatch._src.sampling.schedule import split_by_shape


@dataclass(frozen=True)
class _V1Sampler:
    """The plans that states of format 1 name. Their epochs differ in length."""

    sampler: Any

    def epoch(self, epoch: int) -> Plan:
        return self.sampler.get_v1_plan(epoch)

    def get_inference_plan(self) -> Plan:
        return self.epoch(0)


def restore_position(pipeline: Pipeline[Any], state: Json) -> Position:
    """Returns the position that `state` names.

    Raises:
        ValueError: If the state is corrupt, or no release plans its epoch as it was saved.
    """
    position = states.read_position(state)
    first_error = None
    for candidate in _iterate_pipelines(pipeline):
        try:
            position = _match_position(candidate, state, position)
        except StateMismatchError as error:
            first_error = first_error or error
        else:
            return position if candidate is pipeline else position._replace(pipeline=candidate)
    raise ValueError(str(first_error))


def _iterate_pipelines[B](pipeline: Pipeline[B]) -> Iterator[Pipeline[B]]:
    """Yields `pipeline`, then the pipelines that earlier releases made of the same arguments."""
    yield from _add_legacy_samplers(pipeline)
    for make_parts in pipeline.legacy_parts:
        source, sampler, layout, *_ = make_parts()
        yield from _add_legacy_samplers(pipeline.with_parts(source, sampler, layout))


def _add_legacy_samplers[B](pipeline: Pipeline[B]) -> Iterator[Pipeline[B]]:
    yield pipeline
    sampler = pipeline.sampler
    if hasattr(sampler.sampler, "get_v1_plan"):
        v1_sampler = replace(sampler, sampler=_V1Sampler(sampler.sampler))
        yield pipeline.with_parts(pipeline.source, v1_sampler, pipeline.layout)
    if isinstance(sampler.sampler, PackedEpochs):
        for epochs in sampler.sampler.iterate_legacy_samplers():
            legacy_sampler = replace(sampler, sampler=epochs)
            yield pipeline.with_parts(pipeline.source, legacy_sampler, pipeline.layout)


def _match_position(pipeline: Pipeline[Any], state: Json, position: Position) -> Position:
    """Returns `position` as a count of examples, if `pipeline` has the plan that `state` names."""
    states.check_entries(state, pipeline.description)
    states.check_checksum(state, position)
    is_v1 = state["version"] == 1
    if is_v1 and not pipeline.sampler.divides_bins:
        # Format 1 had a bin for each BPTT lane. The plan follows from the data and the budget.
        lane_count: Any = pipeline.sampler.budget["lanes"]
        window_counts = tuple(count // lane_count for count in position.consumed)
        position = position._replace(consumed=window_counts, start=window_counts)
    else:
        states.check_entries(state, {"plan": pipeline.get_plan_digest(position.epoch)})
    plans = split_by_shape(pipeline.get_plan(position.epoch), len(pipeline.step_shapes))
    totals = [len(plan) if is_v1 else len(plan.ids) for plan in plans]
    for counts in (position.consumed, position.start):
        if len(counts) != len(totals) or any(map(int.__gt__, counts, totals)):
            raise ValueError(f"The state is corrupt: it counts {list(counts)} of {totals}.")
    if not is_v1:
        return position
    example_counts = tuple(
        plan.offsets.item(bin_count)
        for plan, bin_count in zip(plans, position.consumed, strict=True)
    )
    return position._replace(consumed=example_counts, start=example_counts)
