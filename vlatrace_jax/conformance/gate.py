"""Keeps a user's policy from being reported under a label that it ignores."""

from collections.abc import Callable, Iterator, Sequence
import copy
import functools
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import knockout_parts
from vlatrace_jax.conformance import knockouts
from vlatrace_jax.conformance import test_inputs
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.plugins import policies
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy

Problem = problems.Problem

TO_ENV = "Return the simulator's actions as floats, [steps, values]."

_log = logging.getLogger(__name__)


class Use(NamedTuple):
  """What the checks must know of a condition."""

  label: str
  knockout: knockout_lib.Knockout
  needs: frozenset[base.Need]


def require(
  policy: Any,
  conditions: Sequence[conditions_lib.Condition],
  frames: Callable[[], Sequence[observations.Frame]] | None = None,
  *,
  attention: bool = False,
  screen: Sequence[str] = (),
  instructions: Sequence[str] = (),
) -> None:
  """Raises `errors.UserError` unless a policy carries out every knockout.

  Our own families pass at once. What a policy from `models.load` has passed
  is not tried again.

  Args:
    policy: One suite's, as `policy.for_suite` returns it.
    conditions: All that it will be run under.
    frames: Returns a few observations of the kind that it will get. By default
      they are random, with images of 224 pixels and LIBERO's state of 8.
    attention: Whether its attention will be recorded.
    screen: The methods by which the conditions will be screened, if any.
    instructions: Other texts that it will get.
  """
  if policies.is_built_in(policy):
    return
  if not isinstance(policy, policies.UserPolicy):
    policy = policies.UserPolicy(policy, "", {})
  options = (attention, tuple(screen), tuple(instructions))
  keys = {
    (condition.knockout.digest(), condition.needs, options): Use(
      condition.label + (f" (phase {number + 1})" if number else ""),
      condition.knockout,
      condition.needs,
    )
    for whole in conditions
    for number, condition in enumerate(whole.phases)
  }
  new = [use for key, use in keys.items() if key not in policy.verified]
  if not new:
    return
  description = policy.description
  _log.info("Checking %s.", description.origins["checkpoint"])
  seen = list(frames() if frames else calling.random_frames(description))
  seen += [seen[0].replace(instruction=text) for text in instructions]
  examples = test_inputs.TestInputs(policy, seen)
  problems.refuse(knockouts.unusable(examples))
  for check in checks(examples, new, attention=attention, screen=screen):
    problems.refuse(itertools.islice(check(), 1))
  policy.verified.update(keys)


def checks(
  examples: test_inputs.TestInputs,
  conditions: Sequence[Use],
  *,
  attention: bool,
  screen: Sequence[str],
) -> Iterator[Callable[[], Iterator[Problem]]]:
  """Yields the checks on which results under some conditions depend."""
  policy, description = examples.policy, examples.policy.description
  every = {
    use.label: knockout_parts.take_apart(use.knockout, description.stack)
    for use in conditions
  }

  def compare(chosen: knockouts.ByLabel, route: str) -> Callable:
    return functools.partial(knockouts.disagreements, examples, chosen, route)

  if labelled := {label: parts for label, parts in every.items() if parts}:
    yield functools.partial(knockouts.ignored, examples, labelled)
  without_language = any(
    base.Need.EMPTY_INSTRUCTION in use.needs for use in conditions
  )
  yield functools.partial(_on_the_host, examples, without_language)
  if attention:
    yield functools.partial(_in_recording, examples)
    yield compare(every, "with_attention")
  if policy_lib.capabilities(policy).is_autoregressive:
    mixed = {
      use.label: every[use.label]
      for use in conditions
      if base.Need.SECOND_PASS in use.needs
    }
    yield compare(mixed, "mixed")
  if screen and description.actions_after_prefix:
    in_decode = {
      label: parts
      for label, parts in labelled.items()
      if _is_only_in_decode(parts, description)
    }
    yield compare(in_decode, "shared")
  if "gradient" in screen:
    yield functools.partial(knockouts.without_slopes, examples, labelled)


def _is_only_in_decode(
  parts: knockout_parts.Parts, description: policy_lib.Description
) -> bool:
  """Returns whether a screen would keep a knockout from `encode`."""
  if description.stack.encoder is not None:
    return not any(part.in_encoder for part in parts)
  return all(
    edge[0] == tokens.Role.ACTION for part in parts for edge in part.edges
  )


def _on_the_host(
  examples: test_inputs.TestInputs, without_language: bool
) -> Iterator[Problem]:
  """Tries what a sweep does before and after the compiled call."""
  policy, example = examples.policy, examples.with_own_weights[0]
  frame, inputs = example.frame, example.inputs
  chunk = example.run(examples.programs.plain, knockout_parts.NOTHING)[0]
  with problems.blamed_on("policy.to_env", TO_ENV):
    actions = policy.to_env(chunk.copy(), copy.copy(frame.state))
  if actions.ndim != 2 or len(actions) < policy.description.replan_steps:
    yield Problem(
      "policy.to_env", f"It returns {problems.describe(actions)}.", TO_ENV
    )
    return
  if without_language:
    calling.prepare(policy, frame.replace(instruction=""))
  images = policy_lib.images_of(frame, policy.description)
  side = policy.description.direct_image_size
  if any(image.shape[:2] != (side, side) for image in images):
    return
  subject = "policy.description.direct_image_size"
  fix = "Set it to None, or implement `policy.DirectPolicy` to match."
  with problems.blamed_on(subject, fix):
    direct = policy_lib.Inputs(
      images, *policy.tokenize(frame.instruction or "")
    )
    same = inputs.state is None and all(
      np.array_equal(*pair) for pair in zip(inputs[:3], direct[:3], strict=True)
    )
    on_device = policy.to_env_on_device(chunk[None])[0]
  if not (same and calling.are_close(actions, on_device, ())):
    fault = (
      "It lets an environment in JAX skip `prepare` and `to_env`, which do "
      "more than `tokenize` and `to_env_on_device`."
    )
    yield Problem(subject, fault, fix)


def _in_recording(examples: test_inputs.TestInputs) -> Iterator[Problem]:
  """Checks a `policy.RecordsAttention`."""
  policy, example = examples.policy, examples.with_own_weights[0]
  description = policy.description
  members = {
    name: f"`{name}`, as in `policy.RecordsAttention`"
    for name in ("roles", "encoder_roles", "token_strings")
  }
  if proxy.has(policy.inner, "spell"):  # Its name in earlier releases.
    del members["token_strings"]
  if absent := list(problems.missing("policy", policy.inner, members)):
    yield from absent
    return
  with problems.blamed_on("policy.roles", "Return the role of each key."):
    roles = np.asarray(policy.roles(example.inputs))
  program = examples.programs.with_attention
  _, record = example.run(program, knockout_parts.NOTHING)
  weights = record.get("attention")
  steps = [description.denoising_steps] if description.denoising_steps else []
  shape = list(np.shape(weights))
  if shape[:-2] + shape[-1:] != [*steps, description.stack.depth, len(roles)]:
    wanted = [*steps, description.stack.depth, "queries", len(roles)]
    yield Problem(
      "policy.decode",
      f"Its `attention` tap is {problems.describe(weights)}.",
      f"Record [{', '.join(map(str, wanted))}], with a key for each of "
      "`roles`.",
    )
  elif not np.allclose(np.asarray(weights, np.float32).sum(-1), 1, atol=0.02):
    yield Problem(
      "policy.decode",
      "The rows of its `attention` tap do not sum to 1.",
      "Record the weights after the softmax, averaged over heads.",
    )
  if description.patches is None:
    return
  each = description.patches.leading + description.patches.grid**2
  count = np.isin(roles, list(tokens.CAMERAS)).sum()
  if count != each * len(description.cameras):
    yield Problem(
      "policy.description.patches",
      f"It has {each} tokens for each camera, and `roles` has {count} in all.",
      "Set `grid` to the patches along a side.",
    )
