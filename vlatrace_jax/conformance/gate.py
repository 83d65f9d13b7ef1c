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
  samples: Callable[[], Sequence[observations.Frame]] | None = None,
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
    samples: Returns a few observations of the kind that it will get. By default
      they are random, with pictures of 224 pixels and LIBERO's state of 8.
    attention: Whether its attention will be recorded.
    screen: The methods by which the conditions will be screened, if any.
    instructions: Other texts that it will get.
  """
  if policies.is_built_in(policy):
    return
  if not isinstance(policy, policies.UserPolicy):
    policy = policies.UserPolicy(policy, "", {})
  use = (attention, tuple(screen), tuple(instructions))
  keys = {
    (condition.knockout.digest(), condition.needs, use): Use(
      condition.label, condition.knockout, condition.needs
    )
    for condition in conditions
  }
  new = [it for key, it in keys.items() if key not in policy.verified]
  if not new:
    return
  described = policy.description
  _log.info("Checking %s.", described.origins["checkpoint"])
  seen = list(samples() if samples else calling.made_up(described))
  seen += [seen[0].replace(instruction=it) for it in instructions]
  panel = test_inputs.TestInputs(policy, seen)
  problems.refuse(knockouts.unsound(panel))
  for check in checks(panel, new, attention=attention, screen=screen):
    problems.refuse(itertools.islice(check(), 1))
  policy.verified.update(keys)


def checks(
  panel: test_inputs.TestInputs,
  conditions: Sequence[Use],
  *,
  attention: bool,
  screen: Sequence[str],
) -> Iterator[Callable[[], Iterator[Problem]]]:
  """Yields the checks on which results under some conditions depend."""
  policy, described = panel.policy, panel.policy.description
  every = {
    it.label: knockout_parts.take_apart(it.knockout, described.stack)
    for it in conditions
  }

  def compare(chosen: knockouts.Labelled, route: str) -> Callable:
    return functools.partial(knockouts.disagreements, panel, chosen, route)

  if labelled := {label: it for label, it in every.items() if it}:
    yield functools.partial(knockouts.ignored, panel, labelled)
  wordless = any(base.Need.EMPTY_INSTRUCTION in it.needs for it in conditions)
  yield functools.partial(_on_the_host, panel, wordless)
  if attention:
    yield functools.partial(_in_recording, panel)
    yield compare(every, "watched")
  if policy_lib.capabilities(policy).is_autoregressive:
    guided = {
      it.label: every[it.label]
      for it in conditions
      if base.Need.SECOND_PASS in it.needs
    }
    yield compare(guided, "guided")
  if screen and described.actions_after_prefix:
    late = {k: it for k, it in labelled.items() if _is_late(it, described)}
    yield compare(late, "shared")
  if "gradient" in screen:
    yield functools.partial(knockouts.without_slopes, panel, labelled)


def _is_late(
  probe: knockout_parts.Probe, described: policy_lib.Description
) -> bool:
  """Returns whether a screen would keep a knockout from `encode`."""
  if described.stack.encoder is not None:
    return not any(part.in_encoder for part in probe)
  return all(it[0] == tokens.Role.ACTION for part in probe for it in part.edges)


def _on_the_host(
  panel: test_inputs.TestInputs, wordless: bool
) -> Iterator[Problem]:
  """Tries what a sweep does before and after the compiled call."""
  policy, witness = panel.policy, panel.real[0]
  sample, inputs = witness.sample, witness.inputs
  chunk = witness.run(panel.programs.plain, knockout_parts.NOTHING)[0]
  with problems.blamed_on("policy.to_env", TO_ENV):
    actions = policy.to_env(chunk.copy(), copy.copy(sample.state))
  if actions.ndim != 2 or len(actions) < policy.description.replan_steps:
    yield Problem(
      "policy.to_env", f"It returns {problems.spelled(actions)}.", TO_ENV
    )
    return
  if wordless:
    calling.prepare(policy, sample.replace(instruction=""))
  images = sample.stacked(policy.description.cameras)
  if images.shape[1:3] != (policy.description.direct_image_size,) * 2:
    return
  subject = "policy.description.direct_image_size"
  fix = "Set it to None, or implement `policy.DirectPolicy` to match."
  with problems.blamed_on(subject, fix):
    direct = policy_lib.Inputs(
      images, *policy.tokenize(sample.instruction or "")
    )
    same = inputs.state is None and all(
      np.array_equal(*it) for it in zip(inputs[:3], direct[:3], strict=True)
    )
    on_device = policy.to_env_on_device(chunk[None])[0]
  if not (same and calling.are_close(actions, on_device, ())):
    fault = (
      "It lets a world in JAX skip `prepare` and `to_env`, which do more than "
      "`tokenize` and `to_env_on_device`."
    )
    yield Problem(subject, fault, fix)


def _in_recording(panel: test_inputs.TestInputs) -> Iterator[Problem]:
  """Checks a `policy.RecordsAttention`."""
  policy, witness = panel.policy, panel.real[0]
  described = policy.description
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
    roles = np.asarray(policy.roles(witness.inputs))
  weights = witness.run(panel.programs.watched, knockout_parts.NOTHING)[1].get(
    "attention"
  )
  steps = [described.denoising_steps] if described.denoising_steps else []
  shape = list(np.shape(weights))
  if shape[:-2] + shape[-1:] != [*steps, described.stack.depth, len(roles)]:
    wanted = [*steps, described.stack.depth, "queries", len(roles)]
    yield Problem(
      "policy.decode",
      f"Its `attention` tap is {problems.spelled(weights)}.",
      f"Record [{', '.join(map(str, wanted))}], with a key for each of "
      "`roles`.",
    )
  elif not np.allclose(np.asarray(weights, np.float32).sum(-1), 1, atol=0.02):
    yield Problem(
      "policy.decode",
      "The rows of its `attention` tap do not sum to 1.",
      "Record the weights after the softmax, averaged over heads.",
    )
  if described.patches is None:
    return
  each = described.patches.leading + described.patches.grid**2
  count = np.isin(roles, list(tokens.OF_CAMERA.values())).sum()
  if count != each * len(described.cameras):
    yield Problem(
      "policy.description.patches",
      f"It has {each} tokens for each camera, and `roles` has {count} in all.",
      "Set `grid` to the patches along a side.",
    )
