"""Knockouts taken apart, and which of them cannot leave the actions alike."""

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


Probe = frozenset[Part]
NOTHING: Probe = frozenset()


class Demand(NamedTuple):
  """Two knockouts that a policy must tell apart, if they differ in effect.

  Attributes:
    first: One.
    second: The other.
    kind: `whole`, `half`, `edges`, `layers` or `heads`: what is at stake.
    fault: What it means if they give the same result.
    provided: If given, it is waived when this probe changes nothing.
  """

  first: Probe
  second: Probe
  kind: str
  fault: str
  provided: Probe | None = None


def take_apart(
  knockout: knockout_lib.Knockout, stack: knockout_lib.Stack
) -> Probe:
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
  probe: Probe, stack: knockout_lib.Stack
) -> knockout_lib.Knockout:
  """Undoes `take_apart`."""
  knockout = knockout_lib.none(stack)
  for part in probe:
    blocked = knockout.encoder if part.in_encoder else knockout.blocked
    where = np.ix_(list(part.layers), list(part.heads))
    for edge in part.edges:
      blocked[(*where, *edge)] = True
  return knockout


def everything(stack: knockout_lib.Stack) -> Probe:
  """Returns the knockout of every edge between two different roles."""
  knockout = knockout_lib.none(stack)
  homes = [(stack, knockout.blocked), (stack.encoder, knockout.encoder)]
  for home, blocked in homes:
    for query, key in home.edges if home else ():
      blocked[..., query, key] = query != key
  return take_apart(knockout, stack)


def effect(
  probe: Probe, stack: knockout_lib.Stack, counts: np.ndarray
) -> bytes:
  """Digests the edges that are left, and on which the actions depend.

  A policy may give the same actions under two knockouts with one digest. That
  is so if they differ in the prefill's last layer, in a role without tokens, or
  in tokens that nothing reads any more.

  Args:
    probe: The knockout.
    stack: The model's transformer.
    counts: How many tokens have each role.
  """
  knockout, found = put_together(probe, stack), hashlib.sha256()
  matters = np.isin(np.arange(len(Role)), list(stack.action_queries))
  homes = [(stack, knockout.blocked), (stack.encoder, knockout.encoder)]
  for home, blocked in homes:
    if home is None:
      continue
    edges = np.zeros((len(Role), len(Role)), bool)
    for query, key in home.edges:
      edges[query, key] = min(counts[query], counts[key]) > (query == key)
    for layer in blocked[::-1]:
      left = edges & ~layer & matters[:, None]
      matters = matters | left.any(axis=(0, 1))
      found.update(np.packbits(left).tobytes())
  return found.digest()


def demands(
  probe: Probe, stack: knockout_lib.Stack, *, sealed: bool
) -> Iterator[Demand]:
  """Yields what a policy must do to be reported under a knockout.

  Args:
    probe: The knockout.
    stack: The model's transformer.
    sealed: Whether a knockout of all layers and heads is known to act in each.
  """
  yield Demand(probe, NOTHING, "whole", "it changes nothing")
  parts = sorted(probe, key=lambda it: (sorted(it.edges), min(it.layers)))
  for part in parts:
    fault = f"its {_half(part, stack)} part changes nothing"
    yield Demand(probe, probe - {part}, "half", fault)
  for part in parts:
    home = stack.encoder if part.in_encoder and stack.encoder else stack
    whole = part._replace(
      layers=frozenset(range(home.depth)), heads=frozenset(range(home.heads))
    )
    for axis in ("layers", "heads"):
      if getattr(part, axis) != getattr(whole, axis) or not sealed:
        yield from _along(axis, part, whole, _half(part, stack))
    yield from _by_edge(whole, home)
    if part.layers != whole.layers and not part.in_encoder:
      yield from _in_order(whole, stack)


def _in_order(whole: Part, stack: knockout_lib.Stack) -> Iterator[Demand]:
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
  for layer, probe in enumerate(earlier):
    fault = (
      f"the prefill matters in its last layer and not in layer {layer}, so "
      "its layers are numbered otherwise than the knockout's"
    )
    yield Demand(probe, NOTHING, "layers", fault, provided=last)


def _half(part: Part, stack: knockout_lib.Stack) -> str:
  acts = {query for query, _ in part.edges} <= stack.action_queries
  return "generation" if acts and not part.in_encoder else "prefill"


def _along(axis: str, part: Part, whole: Part, half: str) -> Iterator[Demand]:
  chosen, every = getattr(part, axis), getattr(whole, axis)

  def at(base: Part, *indices: int) -> Probe:
    return frozenset({base._replace(**{axis: frozenset(indices)})})  # type: ignore[arg-type]

  def demand(first: Probe, second: Probe, fault: str) -> Demand:
    return Demand(first, second, axis, f"in {half}, {fault}")

  for index in sorted(chosen):
    fault = f"blocking {axis[:-1]} {index} changes nothing"
    yield demand(at(whole, index), NOTHING, fault)
  if chosen == every:
    return
  named = f"{axis} {sorted(chosen)}"
  fault = f"blocking {named} is the same as blocking all {axis}"
  yield demand(at(part, *chosen), at(part, *every), fault)
  for index in sorted(chosen):
    fault = f"blocking {named} is the same as blocking {index} alone"
    yield demand(at(part, *chosen), at(part, index), fault)
    for other in sorted(every - {index}):
      fault = f"blocking {axis[:-1]} {index} is the same as blocking {other}"
      yield demand(at(whole, index), at(whole, other), fault)


def _by_edge(whole: Part, home: knockout_lib.Stack) -> Iterator[Demand]:
  def of(*edges: Edge) -> Probe:
    return frozenset({whole._replace(edges=frozenset(edges))})

  queries = {query for query, _ in whole.edges}
  for edge in sorted(home.edges):
    name = ":".join(role.name.lower() for role in edge)
    if edge in whole.edges:
      fault = f"blocking {name} changes nothing"
      yield Demand(of(edge), NOTHING, "edges", fault)
    elif edge[0] in queries and edge[0] != edge[1]:
      more, fault = of(*whole.edges, edge), f"it blocks {name} too"
      yield Demand(of(*whole.edges), more, "edges", fault, provided=of(edge))
