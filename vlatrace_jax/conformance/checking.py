"""Runs every check of a policy and a suite that the earlier ones allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
import contextlib
from typing import Any

import jax
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import encoders
from vlatrace_jax.conformance import environments
from vlatrace_jax.conformance import gate
from vlatrace_jax.conformance import knockout_parts
from vlatrace_jax.conformance import knockouts
from vlatrace_jax.conformance import test_inputs
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.plugins import policies
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy
from vlatrace_jax.plugins import suites

Problem = problems.Problem

_MOST_SCENES = 2
_DEFAULT_ACTION_WIDTH = 7


class Checker:
  """One call of `conformance.check`.

  Attributes:
    found: The problems so far, each once.
  """

  def __init__(self, action_width: int | None):
    self.found: dict[tuple[str, str], Problem] = {}
    self._width = action_width

  def run(self, policy: Any, suite: Any) -> None:
    """Checks either or both."""
    with_policy = policy is not None
    if suite is not None:
      suite = self._attempt("suite", suites.complete, suite)
    if policy is not None:
      name = suite.name if suite is not None else "libero_spatial"
      policy = self._attempt("policy", _of_suite, policy, name)
    cameras = policy.description.cameras if policy is not None else ("main",)
    frames = None
    if suite is not None:
      self._collect("suite", environments.suite_faults, suite)
      if policy is not None and policy.description.absolute_actions:
        suite = self._attempt("suite", _absolute, suite)
    if suite is not None:
      frames = self._attempt("suite", _first_frames, suite, cameras)
    if policy is not None:
      # If the suite gave no frames, the policy is tried on random ones, which
      # it is not to blame for refusing.
      self._check_policy(policy, frames, guessing=suite is not None)
    if suite is not None:
      self._attempt("suite", self._check_suite, suite, cameras)
    if with_policy and self._width is None:  # The width was only a guess.
      self.found = {
        key: problem
        for key, problem in self.found.items()
        if not (
          problem.subject == "world.step" and "--action_width" in problem.fix
        )
      }

  def _check_policy(
    self,
    policy: Any,
    frames: Sequence[observations.Frame] | None,
    guessing: bool,
  ) -> None:
    description = policy.description
    if proxy.has(policy.inner, "prepare_probe") or not description.acts:
      self._collect("policy", encoders.faults, policy)
    if not description.acts:
      return
    known = dict(self.found)
    examples = self._attempt(
      "policy",
      _test_inputs,
      policy,
      frames or calling.random_frames(description),
    )
    if examples is None:
      if guessing and frames is None:
        self.found = known
      return
    self._collect("policy", _nondeterminism, examples)
    if self._collect("policy", knockouts.unusable, examples):
      return
    asked = _conditions(description.stack)
    checks = gate.checks(
      examples,
      asked,
      attention=description.patches is not None,
      screen=["exact"],
    )
    for check in checks:
      self._collect("policy", check)
    self._collect("policy", _under_knockouts, examples, asked)
    self._width = self._width or self._attempt(
      "policy.to_env", _width, examples
    )

  def _check_suite(self, suite: env.Suite, cameras: Sequence[str]) -> None:
    shape = (
      environments.SLOTS,
      environments.STEPS,
      self._width or _DEFAULT_ACTION_WIDTH,
    )
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, shape)
    groups = suite.group_by_scene(env.choose_tasks(suite, None))
    for tasks in groups[:_MOST_SCENES]:
      trial = environments.SceneChecks(suite, tasks, cameras, actions)
      with contextlib.closing(trial):
        for check in trial.checks():
          self._collect("world", check)

  def _attempt(self, subject: str, function: Callable, *arguments: Any) -> Any:
    """Returns a function's result, or notes why there is none."""
    try:
      with problems.blamed_on(subject, "Compare it with docs/extending.md."):
        return function(*arguments)
    except problems.RefusalError as error:
      self._note(error.problems)
      return None

  def _collect(self, subject: str, check: Callable, *arguments: Any) -> bool:
    """Notes what a check yields, and returns whether that was anything."""
    count = len(self.found)
    self._attempt(subject, lambda: self._note(check(*arguments)))
    return len(self.found) > count

  def _note(self, found: Iterable[Problem]) -> None:
    for problem in found:  # One fix is one problem, however often it shows.
      self.found.setdefault((problem.subject, problem.fix), problem)


def _of_suite(policy: Any, suite: str) -> policies.UserPolicy:
  chosen = policy_lib.for_suite(policies.complete(policy), suite)
  if isinstance(chosen, policies.UserPolicy):
    return chosen
  return policies.UserPolicy(chosen, "", {})  # Ours are tried like any other.


def _absolute(suite: env.Suite) -> env.Suite:
  if not isinstance(suite, env.AbsoluteSuite):
    raise problems.RefusalError(
      Problem(
        "suite.with_absolute_actions",
        "It has none, and the policy's actions are absolute poses.",
        "Add it, or set `absolute_actions=False` in the description.",
      )
    )
  return suite.with_absolute_actions()


def _first_frames(
  suite: env.Suite, cameras: Sequence[str]
) -> list[observations.Frame]:
  tasks = env.choose_tasks(suite, None)
  suite.check_ready(tasks, cameras)
  seen = calling.first_frames(
    suite, tasks, cameras, suite.choose_physics("auto")
  )
  texts = dict.fromkeys(suite.tasks[task].instruction for task in tasks)
  return seen + [seen[0].replace(instruction=text) for text in texts]


def _test_inputs(
  policy: Any, frames: Sequence[observations.Frame]
) -> test_inputs.TestInputs:
  examples = test_inputs.TestInputs(policy, frames)
  examples.with_own_weights[0].run(
    examples.programs.plain, knockout_parts.NOTHING
  )
  return examples


def _conditions(stack: knockout.Stack) -> list[gate.Use]:
  """Returns conditions that between them use every edge, layer and head."""
  labels = ["baseline"]
  for name in knockout.NAMES[1:]:
    with contextlib.suppress(errors.UserError):  # It has no such attention.
      knockout.named(name, stack)
      labels.append(name)
      if name in ("prefill", "gen_no_image", "gen_no_text"):
        transformer = stack.of(name)
        labels += [f"{name}@{layer}w1" for layer in range(transformer.depth)]
        labels += [f"{name}@{transformer.depth // 2}w3"]
        labels += [f"{name}@allh{head}" for head in range(transformer.heads)]
  edges = {*stack.edges, *(stack.encoder.edges if stack.encoder else ())}
  for edge in sorted(edges):
    with contextlib.suppress(errors.UserError):
      label = ":".join(role.name.lower() for role in edge)
      knockout.named(label, stack)
      labels.append(label)
  # The named knockouts are also tried without language, and in a second pass.
  demanding = frozenset({base.Need.EMPTY_INSTRUCTION, base.Need.SECOND_PASS})
  return [
    gate.Use(
      label=label,
      knockout=building.parse(label, stack).knockout,
      needs=demanding if label in knockout.NAMES else frozenset(),
    )
    for label in labels
  ]


def _nondeterminism(examples: test_inputs.TestInputs) -> Iterator[Problem]:
  policy, example = examples.policy, examples.with_own_weights[0]
  again = calling.prepare(policy, example.frame)
  pairs = zip(*map(jax.tree.leaves, (example.inputs, again)), strict=True)
  fix = "Take all randomness from `noise`, and keep no state between calls."
  if not all(
    np.array_equal(first, second, equal_nan=True) for first, second in pairs
  ):
    fault = "The same observation gave other inputs the second time."
    yield Problem("policy.prepare", fault, fix)
    return
  chunk = example.run(examples.programs.plain, knockout_parts.NOTHING)[0]
  # What is drawn while a function is traced stays fixed in its program.
  anew = example.run(calling.Programs(policy).plain, knockout_parts.NOTHING)[0]
  if not calling.are_close(chunk, anew, example.weights):
    fault = "The same inputs and noise gave other actions when compiled anew."
    yield Problem("policy.decode", fault, fix)
  with problems.blamed_on("policy.to_env", gate.TO_ENV):
    state = example.frame.state
    twice = [policy.to_env(chunk.copy(), state.copy()) for _ in range(2)]
  if not np.array_equal(twice[0], twice[1], equal_nan=True):
    fault = "The same chunk gave other actions the second time."
    yield Problem("policy.to_env", fault, fix)
  with problems.blamed_on("policy.digest", "Return a text, or leave it out."):
    policy.digest.encode()


def _under_knockouts(
  examples: test_inputs.TestInputs, asked: Sequence[gate.Use]
) -> Iterator[Problem]:
  stack, example = (
    examples.policy.description.stack,
    examples.with_own_weights[0],
  )
  labelled = {
    use.label: knockout_parts.take_apart(use.knockout, stack) for use in asked
  }
  for label, parts in labelled.items():
    if example.digest(examples.programs.plain, parts) is None:
      yield Problem(
        "policy.decode",
        f"Its actions are NaN or infinite under {label}.",
        "Let a token always see itself, as `attention.mask` does.",
      )
      break
  if examples.has_taps:
    yield from knockouts.disagreements(examples, labelled, "tapped")


def _width(examples: test_inputs.TestInputs) -> int:
  example = examples.with_own_weights[0]
  chunk = example.run(examples.programs.plain, knockout_parts.NOTHING)[0]
  with problems.blamed_on("policy.to_env", gate.TO_ENV):
    return examples.policy.to_env(chunk.copy(), example.frame.state).shape[-1]
