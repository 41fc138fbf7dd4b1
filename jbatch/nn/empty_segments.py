"""A variant of a loss that shows whether its NaN comes from the extremum of an empty segment."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

_EXTREMUM_SCATTERS = (core.primitives.scatter_max_p, core.primitives.scatter_min_p)


def replace_infinite_identities(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the scalar function `loss`, with each `segment_max` and `segment_min` starting at 1.

    They otherwise start at an infinity, which an empty segment keeps. The values of the result
    differ from those of `loss`, so only their finiteness is meaningful.
    """

    def compute_loss(*args: Any) -> Any:
        with jax.disable_jit():  # Inlines nested functions.
            closed_jaxpr = jax.make_jaxpr(loss)(*args)
        jaxpr = closed_jaxpr.jaxpr
        initial_values = {
            id(equation.invars[0])
            for equation in jaxpr.eqns
            if equation.primitive in _EXTREMUM_SCATTERS
        }
        equations = []
        for equation in jaxpr.eqns:
            is_broadcast = equation.primitive is core.primitives.broadcast_in_dim_p
            if is_broadcast and id(equation.outvars[0]) in initial_values:
                aval: Any = equation.invars[0].aval
                literal = core.Literal(np.ones(aval.shape, aval.dtype), aval)
                equation = equation.replace(invars=[literal])
            equations.append(equation)
        rewritten = core.ClosedJaxpr(jaxpr.replace(eqns=equations), closed_jaxpr.consts)
        (value,) = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(args))
        return value

    return compute_loss
