"""Splits knockouts into parts, and says which parts must change the actions."""

import collections
from collections.abc import Iterator
import hashlib
from typing import NamedTuple

import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import tokens

Role = tokens.Role
Edge = tuple[Role, Role]


class Part(NamedTuple):
  """Some edges, all of the prefill or all of generation, and where they go."""

  in_encoder: bool
  edges: frozenset[Edge]
  layers: frozenset[int]
  heads: frozenset[int]


# A knockout, as the parts whose union it is.
Parts = frozenset[Part]
NOTHING: Parts = frozenset()


class Requirement(NamedTuple):
  """Two knockouts that a policy must tell apart, if they differ in effect.

  Attributes:
    first: One knockout.
    second: The other.
    kind: `whole`, `half`, `edges`, `layers` or `heads`: what is at stake.
    fault: What it means if they give the same result.
    provided: If given, it is waived when this knockout changes nothing.
  """

  first: Parts
  second: Parts
  kind: str
  fault: str
  provided: Parts | None = None


def take_apart(
  knockout: knockout_lib.Knockout, stack: knockout_lib.Stack
) -> Parts:
  """Returns the parts of which a knockout is the union."""
  grouped = collections.defaultdict(set)
  for in_encoder, blocked in enumerate([knockout.blocked, knockout.encoder]):
    if blocked is None:
      continue
    for query, key in np.argwhere(blocked.any(axis=(0, 1))):
      layers_of = collections.defaultdict(set)
      where = blocked[:, :, query, key]
      for layer in np.flatnonzero(where.any(axis=1)).tolist():
        layers_of[frozenset(np.flatnonzero(where[layer]).tolist())].add(layer)
      for heads, layers in layers_of.items():
        place = (bool(in_encoder), frozenset(layers), heads)
        edge = (Role(query), Role(key))
        grouped[place, query in stack.action_queries].add(edge)
  return frozenset(
    Part(in_encoder, frozenset(edges), layers, heads)
    for ((in_encoder, layers, heads), _), edges in grouped.items()
  )


def put_together(
  parts: Parts, stack: knockout_lib.Stack
) -> knockout_lib.Knockout:
  """Undoes `take_apart`."""
  knockout = knockout_lib.none(stack)
  for part in parts:
    blocked = knockout.encoder if part.in_encoder else knockout.blocked
    where = np.ix_(list(part.layers), list(part.heads))
    for edge in part.edges:
      blocked[(*where, *edge)] = True
  return knockout


def everything(stack: knockout_lib.Stack) -> Parts:
  """Returns the knockout of every edge between two different roles."""
  knockout = knockout_lib.none(stack)
  transformers = [(stack, knockout.blocked), (stack.encoder, knockout.encoder)]
  for transformer, blocked in transformers:
    for query, key in transformer.edges if transformer else ():
      blocked[..., query, key] = query != key
  return take_apart(knockout, stack)


def effect(
  parts: Parts, stack: knockout_lib.Stack, counts: np.ndarray
) -> bytes:
  """Digests the edges that are left, and on which the actions depend.

  A policy may give the same actions under two knockouts with one digest. That
  is so if they differ in the prefill's last layer, in a role without tokens, or
  in tokens that nothing reads any more.

  Args:
    parts: The knockout.
    stack: The model's transformer.
    counts: How many tokens have each role.
  """
  knockout, found = put_together(parts, stack), hashlib.sha256()
  matters = np.isin(np.arange(len(Role)), list(stack.action_queries))
  transformers = [(stack, knockout.blocked), (stack.encoder, knockout.encoder)]
  for transformer, blocked in transformers:
    if transformer is None:
      continue
    edges = np.zeros((len(Role), len(Role)), bool)
    for query, key in transformer.edges:
      edges[query, key] = min(counts[query], counts[key]) > (query == key)
    for layer in blocked[::-1]:
      left = edges & ~layer & matters[:, None]
      matters = matters | left.any(axis=(0, 1))
      found.update(np.packbits(left).tobytes())
  return found.digest()


def requirements(
  parts: Parts, stack: knockout_lib.Stack, *, acts_in_every_layer: bool
) -> Iterator[Requirement]:
  """Yields what a policy must do to be reported under a knockout.

  Args:
    parts: The knockout.
    stack: The model's transformer.
    acts_in_every_layer: Whether a knockout of all layers and heads is already
      known to act in each of them.
  """
  yield Requirement(parts, NOTHING, "whole", "it changes nothing")
  in_order = sorted(
    parts, key=lambda part: (sorted(part.edges), min(part.layers))
  )
  for part in in_order:
    fault = f"its {_half(part, stack)} part changes nothing"
    yield Requirement(parts, parts - {part}, "half", fault)
  for part in in_order:
    transformer = stack.encoder if part.in_encoder and stack.encoder else stack
    whole = part._replace(
      layers=frozenset(range(transformer.depth)),
      heads=frozenset(range(transformer.heads)),
    )
    for axis in ("layers", "heads"):
      if getattr(part, axis) != getattr(whole, axis) or not acts_in_every_layer:
        yield from _along(axis, part, whole, _half(part, stack))
    yield from _by_edge(whole, transformer)
    if part.layers != whole.layers and not part.in_encoder:
      yield from _in_order(whole, stack)


def _in_order(whole: Part, stack: knockout_lib.Stack) -> Iterator[Requirement]:
  """The one layer in which the prefill is idle must be numbered last."""
  edges = frozenset(
    (query, key)
    for query, key in stack.edges
    if query != key and query not in stack.action_queries
  )
  *earlier, last = (
    frozenset({whole._replace(edges=edges, layers=frozenset({layer}))})
    for layer in range(stack.depth)
  )
  for layer, parts in enumerate(earlier):
    fault = (
      f"the prefill matters in its last layer and not in layer {layer}, so "
      "its layers are numbered otherwise than the knockout's"
    )
    yield Requirement(parts, NOTHING, "layers", fault, provided=last)


def _half(part: Part, stack: knockout_lib.Stack) -> str:
  acts = {query for query, _ in part.edges} <= stack.action_queries
  return "generation" if acts and not part.in_encoder else "prefill"


def _along(
  axis: str, part: Part, whole: Part, half: str
) -> Iterator[Requirement]:
  chosen, every = getattr(part, axis), getattr(whole, axis)

  def at(base: Part, *indices: int) -> Parts:
    return frozenset({base._replace(**{axis: frozenset(indices)})})  # type: ignore[arg-type]

  def requirement(first: Parts, second: Parts, fault: str) -> Requirement:
    return Requirement(first, second, axis, f"in {half}, {fault}")

  for index in sorted(chosen):
    fault = f"blocking {axis[:-1]} {index} changes nothing"
    yield requirement(at(whole, index), NOTHING, fault)
  if chosen == every:
    return
  named = f"{axis} {sorted(chosen)}"
  fault = f"blocking {named} is the same as blocking all {axis}"
  yield requirement(at(part, *chosen), at(part, *every), fault)
  for index in sorted(chosen):
    fault = f"blocking {named} is the same as blocking {index} alone"
    yield requirement(at(part, *chosen), at(part, index), fault)
    for other in sorted(every - {index}):
      fault = f"blocking {axis[:-1]} {index} is the same as blocking {other}"
      yield requirement(at(whole, index), at(whole, other), fault)


def _by_edge(
  whole: Part, transformer: knockout_lib.Stack
) -> Iterator[Requirement]:
  def of(*edges: Edge) -> Parts:
    return frozenset({whole._replace(edges=frozenset(edges))})

  queries = {query for query, _ in whole.edges}
  for edge in sorted(transformer.edges):
    name = ":".join(role.name.lower() for role in edge)
    if edge in whole.edges:
      fault = f"blocking {name} changes nothing"
      yield Requirement(of(edge), NOTHING, "edges", fault)
    elif edge[0] in queries and edge[0] != edge[1]:
      more, fault = of(*whole.edges, edge), f"it blocks {name} too"
      yield Requirement(
        of(*whole.edges), more, "edges", fault, provided=of(edge)
      )
