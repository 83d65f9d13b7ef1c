"""Runs queries that capture sites, after checking that the result will fit."""

from collections.abc import Sequence
import math
from typing import NamedTuple

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import captures
from vlatrace_jax.runtime import querying
from vlatrace_jax.system import host

# Whole sites stay on the device until they are reduced, so few batches queue.
_BATCHES_AT_ONCE = 4
_BYTES_OF_A_NUMBER = 4


class Captured(NamedTuple):
  """What some queries gave.

  Attributes:
    outputs: Each one's actions and inputs, without its activations.
    activations: The captures by site, with a first axis of queries.
  """

  outputs: list[querying.Output]
  activations: dict[str, np.ndarray]


def run(
  actor: acting.Actor,
  queries: Sequence[querying.Query],
  reducer: captures.Reducer,
) -> Captured:
  """Answers queries, and captures the same of each."""
  at_once = _BATCHES_AT_ONCE * actor.batch_size
  if reducer.by_site:
    capture = tuple(sorted(reducer.by_site))
    queries = [
      query.replace(capture=capture, reduce=reducer) for query in queries
    ]
    at_once = devices.fitting(at_once, _check_size(actor, queries, reducer))
  at_once *= len(actor.devices)
  outputs: list[querying.Output] = []
  for first in range(0, len(queries), at_once):
    outputs += actor.run(queries[first : first + at_once])
  activations = {
    site: reduction.stack(
      [output.activations.pop(site) for output in outputs],
      [actor.layout(output.inputs) for output in outputs],
    )
    for site, reduction in reducer.by_site.items()
  }
  return Captured(outputs, activations)


def _check_size(
  actor: acting.Actor,
  queries: Sequence[querying.Query],
  reducer: captures.Reducer,
) -> int:
  """Refuses what cannot fit, and returns the bytes of a frame's whole sites."""
  longest = max(queries, key=lambda query: len(query.frame.instruction or ""))
  if not longest.frame.images:
    return 0  # The actor refuses it, and says why.
  row = actor.row(longest)
  _, batch = next(
    batching.batches({0: row}, actor.batch_size, len(actor.devices))
  )
  # Tracing allocates nothing, and the program that runs next reuses the trace.
  _, record = actor.program.eval_shape(actor.weights, *batch)
  shapes = {site: record[site].shape[1:] for site in reducer.by_site}
  layout = actor.layout(row.inputs)
  kept = {
    site: _BYTES_OF_A_NUMBER * reduction.size(shapes[site], layout)
    for site, reduction in reducer.by_site.items()
  }
  whole = _BYTES_OF_A_NUMBER * sum(map(math.prod, shapes.values()))

  on_cpu = jax.default_backend() == "cpu"
  free = host.free_memory() if on_cpu else devices.free_bytes()
  if free is not None and whole > free:
    raise errors.UserError(
      f"Before they are reduced, one frame's {' and '.join(shapes)} take "
      f"{_describe(whole)}, and the device has {_describe(free)} free. Capture "
      "fewer sites in one run."
    )
  total, free = len(queries) * sum(kept.values()), host.free_memory()
  if on_cpu:
    total += min(len(queries), _BATCHES_AT_ONCE * actor.batch_size) * whole
  if total > free:
    each = [f"{site} {_describe(size)}" for site, size in kept.items()]
    raise errors.UserError(
      f"These captures need {_describe(total)} for {len(queries)} frames (for "
      f"each, {', '.join(each)}), and {_describe(free)} of memory is free. Use "
      "fewer frames, or keep less with `vt.Capture(site, layers=..., "
      'roles=..., mean="tokens")`.'
    )
  return whole


def _describe(size: int) -> str:
  """Returns a number of bytes as `80.2 MB`."""
  for unit, scale in [("TB", 1e12), ("GB", 1e9), ("MB", 1e6)]:
    if size >= scale:
      return f"{size / scale:.1f} {unit}"
  return f"{size / 1e3:.1f} kB"
