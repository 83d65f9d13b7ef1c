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
ByLabel = Mapping[str, knockout_parts.Parts]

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


def unusable(examples: test_inputs.TestInputs) -> Iterator[Problem]:
  """Yields what would make any comparison of its actions meaningless."""
  plain, first = examples.programs.plain, examples.with_own_weights[0]
  once, again = (first.run(plain, knockout_parts.NOTHING)[0] for _ in range(2))
  if not np.array_equal(once, again, equal_nan=True):
    yield Problem(
      "policy.decode",
      "The same inputs and noise gave other actions the second time.",
      "Take all randomness from `noise`, and keep no state between calls.",
    )
  elif all(
    example.digest(plain, knockout_parts.NOTHING) is None
    for example in examples.with_own_weights
  ):
    yield Problem(
      "policy.decode",
      "Its actions are NaN or infinite without any knockout.",
      "Check the weights, and that every row of attention keeps a key.",
    )


def ignored(
  examples: test_inputs.TestInputs, labelled: ByLabel
) -> Iterator[Problem]:
  """Yields a problem for each way in which knockouts are not carried out."""
  stack = examples.policy.description.stack
  images_matter, leak = _images_get_through(examples)
  found = False
  for problem in _unmet_requirements(
    examples, labelled, acts_in_every_layer=images_matter and not leak
  ):
    found = True
    yield problem
  if found:
    return
  yield from _in_attention(examples, labelled)
  blind = knockout_lib.blind(stack)
  for label, parts in labelled.items() if leak else ():
    knockout = knockout_parts.put_together(parts, stack)
    if parts and (knockout | blind).digest() == knockout.digest():
      yield _leak(label, "Leave out this condition, or close that way.")
      return
  on_images = [
    label
    for label, parts in labelled.items()
    if any(key in tokens.IMAGE for part in parts for _, key in part.edges)
  ]
  declared = examples.policy.description.pictures_bypass_attention
  if leak and on_images and not declared:
    # If it also ignores knockouts that were not asked for, that explains the
    # leak, and says nothing against those that were.
    others = {"": knockout_parts.take_apart(blind, stack)}
    if not any(
      _unmet_requirements(examples, others, acts_in_every_layer=False)
    ):
      yield _leak(
        on_images[0],
        "Give a blocked edge a weight of exactly zero, at every denoising "
        "step. If images have another way in by design, set "
        "`pictures_bypass_attention=True` in the description.",
      )


def disagreements(
  examples: test_inputs.TestInputs, labelled: ByLabel, route: str
) -> Iterator[Problem]:
  """Yields a problem if another of its `calling.Programs` acts otherwise."""
  with_taps = (
    "policy.decode",
    "with taps",
    "Compute the actions in one way, whatever is recorded.",
  )
  subject, how, fix = {
    "tapped": with_taps,
    "with_attention": with_taps,
    "shared": (
      "policy.description.actions_after_prefix",
      "if `encode` is given no knockout",
      "Set it to False, or apply generation knockouts in `decode` alone.",
    ),
    "mixed": (
      "policy.decode_guided",
      "at a strength of 1",
      "Make it do what `decode` does, with the same knockout.",
    ),
  }[route]
  programs = (examples.programs.plain, getattr(examples.programs, route))

  def agree(
    example: test_inputs.TestInput, parts: knockout_parts.Parts
  ) -> bool:
    first, second = (example.run(program, parts)[0] for program in programs)
    return calling.are_close(first, second, example.weights)

  for label, parts in labelled.items():
    # Rounding may tip an action into the next bin on one frame, so a fault
    # must show on a second frame too.
    if not agree(examples.with_own_weights[0], parts) and not all(
      agree(other, parts) for other in examples.with_own_weights[1:]
    ):
      yield Problem(subject, f"Under {label}, actions change {how}.", fix)
      return


def without_slopes(
  examples: test_inputs.TestInputs, labelled: ByLabel
) -> Iterator[Problem]:
  """Yields a problem if a screen's gradients would miss a knockout."""
  stack = examples.policy.description.stack
  fix = (
    f"Screen with --methods=exact, or use {_MASK} and `attention.attend`, "
    "which take a knockout of floats as a soft mask."
  )

  @jax.jit
  @jax.grad
  def slopes(soft: Any, *given: Any) -> jax.Array:
    actions = examples.programs.plain(*given, soft)[0].astype(jnp.float32)
    return jnp.vdot(actions, jnp.cos(jnp.arange(actions.size)))

  @functools.cache
  def moving(example: test_inputs.TestInput) -> Any:
    soft = jax.tree.map(np.float32, knockout_lib.none(stack))
    with problems.blamed_on("policy", fix):
      found = slopes(soft, example.weights, example.inputs, example.noise)
    return [
      np.abs(slope) > 0 for slope in jax.tree.leaves(jax.device_get(found))
    ]

  def has_slope(part: knockout_parts.Part) -> bool:
    blocked = jax.tree.leaves(
      knockout_parts.put_together(frozenset({part}), stack)
    )
    return any(
      any(map(np.vdot, moving(example), blocked))
      for example in examples.with_any_weights()
    )

  try:
    for label, parts in labelled.items():
      for part in parts:
        alone = frozenset({part})
        if examples.must_differ(
          alone, knockout_parts.NOTHING
        ) and not has_slope(part):
          yield Problem("policy", f"{label} has no gradient in it.", fix)
          return
  except problems.RefusalError as error:
    fault = f"Given a knockout of floats: {error.problems[0].fault}"
    yield Problem(error.problems[0].subject, fault, fix)


def _unmet_requirements(
  examples: test_inputs.TestInputs,
  labelled: ByLabel,
  *,
  acts_in_every_layer: bool,
) -> Iterator[Problem]:
  stack = examples.policy.description.stack
  told: set[tuple[str, str]] = set()
  for label, parts in labelled.items():
    for requirement in knockout_parts.requirements(
      parts, stack, acts_in_every_layer=acts_in_every_layer
    ):
      pair = (requirement.first, requirement.second)
      if not examples.must_differ(*pair) or examples.differ(*pair):
        continue
      if requirement.provided and not examples.differ(
        requirement.provided, knockout_parts.NOTHING
      ):
        continue
      family = label.partition("@")[0]
      if not told & {(requirement.kind, family), ("whole", family)}:
        told.add((requirement.kind, family))
        yield Problem(
          "policy",
          f"It does not carry out {label}: {requirement.fault}.",
          _FIXES[requirement.kind] + ("" if examples.has_taps else _BINS),
        )
      break


def _images_get_through(examples: test_inputs.TestInputs) -> tuple[bool, bool]:
  """Returns whether images move the actions: as it is, and if unattended."""
  stack, plain = examples.policy.description.stack, examples.programs.plain
  blind = knockout_parts.take_apart(knockout_lib.blind(stack), stack)
  pairs = []
  for example in examples.with_own_weights[:2]:
    other = calling.with_random_images(example.frame, 1)
    pairs.append(
      (
        example,
        test_inputs.TestInput(
          examples.policy, example.weights, other, example.seed
        ),
      )
    )

  def moved(parts: knockout_parts.Parts) -> bool:
    return any(
      first.digest(plain, parts) != second.digest(plain, parts)
      for first, second in pairs
    )

  finite = all(first.digest(plain, blind) for first, _ in pairs)
  return finite and moved(knockout_parts.NOTHING), finite and moved(blind)


def _leak(label: str, fix: str) -> Problem:
  fault = (
    f"It does not carry out {label}: with all attention to the images "
    "blocked, they still move its actions."
  )
  return Problem("policy", fault, fix)


def _in_attention(
  examples: test_inputs.TestInputs, labelled: ByLabel
) -> Iterator[Problem]:
  """Looks where the zeros are, in a policy that shows its attention."""
  policy, example = examples.policy, examples.with_own_weights[0]
  stack = policy.description.stack
  shows = proxy.has(policy.inner, "roles")
  if not (shows and Role.ACTION in stack.action_queries and examples.has_taps):
    return
  with problems.blamed_on("policy.roles", "Return the role of each key."):
    roles = np.asarray(policy.roles(example.inputs))
  # A token is never blocked from itself.
  keys = [role for role in Role if role != Role.ACTION]
  members = roles[:, None] == np.array(keys)

  def shares(parts: knockout_parts.Parts) -> Any:
    """Returns the last action query's, `[steps, layers, keys' roles]`."""
    weights = example.run(examples.programs.tapped, parts)[1].get("attention")
    if np.shape(weights)[-3::2] != (stack.depth, len(roles)):
      return None
    last = np.asarray(weights[..., -1, :], np.float32)
    return last.reshape(-1, stack.depth, len(roles)) @ members

  if (usual := shares(knockout_parts.NOTHING)) is None:
    return
  for label, parts in labelled.items():
    blocked = knockout_parts.put_together(parts, stack).blocked[
      :, :, Role.ACTION
    ]
    blocked, now = blocked.all(axis=1)[:, keys], shares(parts)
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
