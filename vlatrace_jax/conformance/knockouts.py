"""Finds the knockouts that a policy ignores, wholly or in part."""

from collections.abc import Iterator, Mapping
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import tokens
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import knockout_parts
from vlatrace_jax.conformance import test_inputs
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy

Problem = problems.Problem
Role = tokens.Role
Labelled = Mapping[str, knockout_parts.Probe]

_MASK = "`attention.mask(base, roles, knockout.blocked[layer])`"
_BINS = (
  " If its actions are in bins that hide the change, let `decode` take `taps` "
  "and record `logits` or `hidden`."
)
_FIXES = {
  "whole": f"Mask every layer of `encode` and `decode` with {_MASK}.",
  "half": f"Mask the layers of both `encode` and `decode` with {_MASK}.",
  "layers": (
    "Give each layer its own `knockout.blocked[layer]`, and count in "
    "`Stack.depth` only layers that have this attention."
  ),
  "heads": "Give each head its own `knockout.blocked[layer, head]`.",
  "edges": (
    "Index `knockout.blocked[layer, head]` by the query's role, then the "
    "key's, and list in `Stack.edges` only attention that the model has."
  ),
}
_NOTICEABLE = 1e-3  # A share of attention that no rounding takes to zero.


def unsound(panel: test_inputs.TestInputs) -> Iterator[Problem]:
  """Yields what would make any comparison of its actions meaningless."""
  plain, first = panel.programs.plain, panel.real[0]
  once, again = (first.run(plain, knockout_parts.NOTHING)[0] for _ in range(2))
  if not np.array_equal(once, again, equal_nan=True):
    yield Problem(
      "policy.decode",
      "The same inputs and noise gave other actions the second time.",
      "Take all randomness from `noise`, and keep no state between calls.",
    )
  elif all(
    it.digest(plain, knockout_parts.NOTHING) is None for it in panel.real
  ):
    yield Problem(
      "policy.decode",
      "Its actions are NaN or infinite without any knockout.",
      "Check the weights, and that every row of attention keeps a key.",
    )


def ignored(
  panel: test_inputs.TestInputs, labelled: Labelled
) -> Iterator[Problem]:
  """Yields a problem for each way in which knockouts are not carried out."""
  stack = panel.policy.description.stack
  matter, leak = _pictures_get_through(panel)
  found = False
  for problem in _unmet(panel, labelled, sealed=matter and not leak):
    found = True
    yield problem
  if found:
    return
  yield from _in_attention(panel, labelled)
  blind = knockout_lib.blind(stack)
  for label, probe in labelled.items() if leak else ():
    knockout = knockout_parts.put_together(probe, stack)
    if probe and (knockout | blind).digest() == knockout.digest():
      yield _leak(label, "Leave out this condition, or close that way.")
      return
  on_pictures = [
    label
    for label, probe in labelled.items()
    if any(key in tokens.IMAGE for part in probe for _, key in part.edges)
  ]
  declared = panel.policy.description.pictures_bypass_attention
  if leak and on_pictures and not declared:
    # What it ignores of other knockouts than these would explain the leak.
    others = {"": knockout_parts.take_apart(blind, stack)}
    if not any(_unmet(panel, others, sealed=False)):
      yield _leak(
        on_pictures[0],
        "Give a blocked edge a weight of exactly zero, at every denoising "
        "step. If pictures have another way in by design, set "
        "`pictures_bypass_attention=True` in the description.",
      )


def disagreements(
  panel: test_inputs.TestInputs, labelled: Labelled, route: str
) -> Iterator[Problem]:
  """Yields a problem if another of its `calling.Programs` acts otherwise."""
  with_taps = (
    *("policy.decode", "with taps"),
    "Compute the actions in one way, whatever is recorded.",
  )
  subject, how, fix = {
    "tapped": with_taps,
    "watched": with_taps,
    "shared": (
      "policy.description.actions_after_prefix",
      "if `encode` is given no knockout",
      "Set it to False, or apply generation knockouts in `decode` alone.",
    ),
    "guided": (
      *("policy.decode_guided", "under guidance of weight 1"),
      "Make it do what `decode` does, with the same knockout.",
    ),
  }[route]
  programs = (panel.programs.plain, getattr(panel.programs, route))

  def agree(
    witness: test_inputs.TestInput, probe: knockout_parts.Probe
  ) -> bool:
    first, second = (witness.run(it, probe)[0] for it in programs)
    return calling.are_close(first, second, witness.weights)

  for label, probe in labelled.items():
    # Rounding may tip an action into the next bin once, but hardly twice.
    if not agree(panel.real[0], probe) and not all(
      agree(it, probe) for it in panel.real[1:]
    ):
      yield Problem(subject, f"Under {label}, actions change {how}.", fix)
      return


def without_slopes(
  panel: test_inputs.TestInputs, labelled: Labelled
) -> Iterator[Problem]:
  """Yields a problem if a screen's gradients would miss a knockout."""
  stack = panel.policy.description.stack
  fix = (
    f"Screen with --methods=exact, or use {_MASK} and `attention.attend`, "
    "which take a knockout of floats as a soft mask."
  )

  @jax.jit
  @jax.grad
  def slopes(soft: Any, *given: Any) -> jax.Array:
    actions = panel.programs.plain(*given, soft)[0].astype(jnp.float32)
    return jnp.vdot(actions, jnp.cos(jnp.arange(actions.size)))

  @functools.cache
  def moving(witness: test_inputs.TestInput) -> Any:
    soft = jax.tree.map(np.float32, knockout_lib.none(stack))
    with problems.blamed_on("policy", fix):
      found = slopes(soft, witness.weights, witness.inputs, witness.noise)
    return [np.abs(it) > 0 for it in jax.tree.leaves(jax.device_get(found))]

  def has_slope(part: knockout_parts.Part) -> bool:
    blocked = jax.tree.leaves(
      knockout_parts.put_together(frozenset({part}), stack)
    )
    return any(
      any(map(np.vdot, moving(it), blocked)) for it in panel.everyone()
    )

  try:
    for label, probe in labelled.items():
      for part in probe:
        alone = frozenset({part})
        if panel.must_differ(alone, knockout_parts.NOTHING) and not has_slope(
          part
        ):
          yield Problem("policy", f"{label} has no gradient in it.", fix)
          return
  except problems.RefusalError as error:
    fault = f"Given a knockout of floats: {error.problems[0].fault}"
    yield Problem(error.problems[0].subject, fault, fix)


def _unmet(
  panel: test_inputs.TestInputs, labelled: Labelled, *, sealed: bool
) -> Iterator[Problem]:
  stack = panel.policy.description.stack
  told: set[tuple[str, str]] = set()
  for label, probe in labelled.items():
    for demand in knockout_parts.demands(probe, stack, sealed=sealed):
      pair = (demand.first, demand.second)
      if not panel.must_differ(*pair) or panel.differ(*pair):
        continue
      if demand.provided and not panel.differ(
        demand.provided, knockout_parts.NOTHING
      ):
        continue
      family = label.partition("@")[0]
      if not told & {(demand.kind, family), ("whole", family)}:
        told.add((demand.kind, family))
        yield Problem(
          "policy",
          f"It does not carry out {label}: {demand.fault}.",
          _FIXES[demand.kind] + ("" if panel.has_taps else _BINS),
        )
      break


def _pictures_get_through(panel: test_inputs.TestInputs) -> tuple[bool, bool]:
  """Returns whether pictures move the actions: as it is, and when blinded."""
  stack, plain = panel.policy.description.stack, panel.programs.plain
  blind = knockout_parts.take_apart(knockout_lib.blind(stack), stack)
  pairs = []
  for it in panel.real[:2]:
    other = calling.with_other_pictures(it.sample, 1)
    pairs.append(
      (it, test_inputs.TestInput(panel.policy, it.weights, other, it.seed))
    )

  def moved(probe: knockout_parts.Probe) -> bool:
    return any(
      a.digest(plain, probe) != b.digest(plain, probe) for a, b in pairs
    )

  finite = all(a.digest(plain, blind) for a, _ in pairs)
  return finite and moved(knockout_parts.NOTHING), finite and moved(blind)


def _leak(label: str, fix: str) -> Problem:
  fault = (
    f"It does not carry out {label}: with all attention to the pictures "
    "blocked, they still move its actions."
  )
  return Problem("policy", fault, fix)


def _in_attention(
  panel: test_inputs.TestInputs, labelled: Labelled
) -> Iterator[Problem]:
  """Looks where the zeros are, in a policy that shows its attention."""
  policy, witness = panel.policy, panel.real[0]
  stack = policy.description.stack
  shows = proxy.has(policy.inner, "roles")
  if not (shows and Role.ACTION in stack.action_queries and panel.has_taps):
    return
  with problems.blamed_on("policy.roles", "Return the role of each key."):
    roles = np.asarray(policy.roles(witness.inputs))
  # A token is never blocked from itself.
  keys = [it for it in Role if it != Role.ACTION]
  members = roles[:, None] == np.array(keys)

  def shares(probe: knockout_parts.Probe) -> Any:
    """Returns the last action query's, `[steps, layers, keys' roles]`."""
    weights = witness.run(panel.programs.tapped, probe)[1].get("attention")
    if np.shape(weights)[-3::2] != (stack.depth, len(roles)):
      return None
    last = np.asarray(weights[..., -1, :], np.float32)
    return last.reshape(-1, stack.depth, len(roles)) @ members

  if (usual := shares(knockout_parts.NOTHING)) is None:
    return
  for label, probe in labelled.items():
    blocked = knockout_parts.put_together(probe, stack).blocked[
      :, :, Role.ACTION
    ]
    blocked, now = blocked.all(axis=1)[:, keys], shares(probe)
    faults = {
      "still attend to": blocked & (now > 0),
      "have lost": ~blocked & (now == 0) & (usual > _NOTICEABLE),
    }
    for verb, wrong in faults.items():
      for _, layer, key in np.argwhere(wrong)[:1]:
        yield Problem(
          "policy",
          f"It does not carry out {label}: in layer {layer}, its action "
          f"queries {verb} {keys[key].name.lower()}.",
          f"Mask each layer with {_MASK}, at every denoising step.",
        )
        return
