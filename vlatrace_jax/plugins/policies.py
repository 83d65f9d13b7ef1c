"""Completes a user's policy, and refuses one that is wrongly described."""

from collections.abc import Iterator, Mapping
import dataclasses
import functools
import hashlib
import inspect
import json
import os
from typing import Any

import jax
import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy

Problem = problems.Problem

_TO_ENCODE = {
  "description": "a `policy.Description`",
  "weights": "a pytree of arrays, which `encode` and `decode` are given",
  "encode": "`encode(weights, inputs, knockout)`, returning (context, {})",
}
_TO_ACT = {
  "prepare": "`prepare(instruction, images, state)`, returning `policy.Inputs`",
  "decode": (
    "`decode(weights, context, noise, knockout)`, returning (actions, {})"
  ),
}
_OPTIONAL = (
  policy_lib.PromptDropper,
  policy_lib.TokenPolicy,
  policy_lib.ReadsLastAction,
)
# A run folder keeps its own settings under these names.
_RESERVED = ("family", "checkpoint", "seed", "physics", "max_steps", "env_seed")
_RESERVED_IN_A_SUITE = (
  *_RESERVED,
  "task_count",
  "task_names",
  "tasks",
  "published_rate",
  "caveats",
)
_FAMILIES = "vlatrace_jax.models."


def is_built_in(policy: Any) -> bool:
  """Returns whether a policy is of our families, with nothing overridden."""
  module = type(policy).__module__
  if not module.startswith(_FAMILIES) or module == f"{_FAMILIES}base":
    return False
  methods = [
    getattr(policy, name, None)
    for name in ("encode", "decode", "decode_guided")
  ]
  return all(
    getattr(method, "__self__", policy) is policy
    and getattr(getattr(method, "__func__", method), "__globals__", {})
    .get("__name__", "")
    .startswith(_FAMILIES)
    for method in methods
    if method is not None
  )


def complete(
  policy: Any, factory: str = "", arguments: Mapping[str, Any] | None = None
) -> Any:
  """Returns a policy with every member that sweeps use.

  Args:
    policy: Any policy or `policy.PerSuite`. Ours come back as they are.
    factory: The `module:factory` that made it, if one did.
    arguments: What that was given.
  """
  if isinstance(policy, UserPolicy | _UserPerSuite) or is_built_in(policy):
    return policy
  if proxy.has(policy, "for_suite"):
    return _UserPerSuite(policy, factory, arguments or {})
  return UserPolicy(policy, factory, arguments or {})


class UserPolicy(proxy.Proxy):
  """A user's policy.

  Attributes:
    description: Its own, with its origin and its factory's arguments.
    verified: What `conformance.gate` has already established of it.
  """

  def __init__(self, inner: Any, factory: str, arguments: Mapping[str, Any]):
    with problems.blamed_on("policy", "Let its members be read."):
      problems.refuse(_faults(inner))
      super().__init__(inner, _OPTIONAL)
    self._factory, description = factory, inner.description
    name = factory or f"{type(inner).__module__}.{type(inner).__qualname__}"
    origins = {"checkpoint": name, **description.origins}
    if factory and origins["checkpoint"] != factory:
      origins |= {"checkpoint": factory, "made from": origins["checkpoint"]}
    self.description = dataclasses.replace(
      description,
      cameras=tuple(description.cameras),
      noise_shape=tuple(description.noise_shape),
      settings=_as_stored({**arguments, **description.settings}),
      suite_settings=_as_stored(description.suite_settings),
      origins=origins,
      # A wrapper inherits the sites of one of ours, but might drop the edits.
      sites=(),
    )
    self.verified: set[Any] = set()
    if proxy.has(inner, "spell"):  # Its name in earlier releases.
      self.token_strings = inner.spell
    if type(inner).__module__.startswith(_FAMILIES):
      # For one of ours with a method replaced: `jit` lets the checks and the
      # sweep share one trace of the slow `encode`.
      self.encode = jax.jit(
        lambda *given, **taps: inner.encode(*given, **taps),
        static_argnames="taps",
      )

  def __repr__(self) -> str:
    return policy_lib.summarize(self.description)

  def __getattr__(self, name: str) -> Any:
    if name == "for_suite":  # `_UserPerSuite` has resolved it already.
      raise AttributeError(name)
    return super().__getattr__(name)

  @functools.cached_property
  def _code_digest(self) -> str:
    return factories.code_digest(self.inner, self._factory)

  # Never cached, since a program may change the weights between two sweeps.
  @property
  def digest(self) -> str:
    """Its own if it defines one, else that of its weights and its code."""
    stated = inspect.getattr_static(self.inner, "digest", None)
    module = getattr(getattr(stated, "fget", None), "__module__", "")
    # A digest inherited from one of our policies would pass this policy's
    # episodes off as that one's, so it does not count.
    if stated is not None and not module.startswith("vlatrace_jax."):
      return str(self.inner.digest)
    code = self._code_digest
    found = hashlib.sha256(f"{code} {self.description.replan_steps}".encode())
    for leaf in jax.tree.leaves(self.weights):
      if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
      found.update(
        problems.describe(leaf).encode() + np.asarray(leaf).tobytes()
      )
    return found.hexdigest()

  def release(self) -> None:
    """Frees the weights, if it can."""
    self._call_if_defined("release", None)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns the simulator's actions, which by default are the policy's."""
    return np.asarray(self._call_if_defined("to_env", actions, actions, state))


class _UserPerSuite(proxy.Proxy):
  """Completes each policy that a user's `policy.PerSuite` gives."""

  def __init__(self, inner: Any, factory: str, arguments: Mapping[str, Any]):
    super().__init__(inner, [policy_lib.PerSuiteCheckpoint])
    self._made_by = (factory, arguments)
    self._by_suite: dict[str, Any] = {}
    self._by_identity: dict[int, UserPolicy] = {}
    if inspect.getattr_static(inner, "for_suite", None) is None:
      raise problems.RefusalError(
        Problem(
          "policy.for_suite",
          f"{type(inner).__name__} forwards it, so the policy inside would be "
          "run in its place.",
          "Define `for_suite`, and wrap what the inner policy's returns.",
        )
      )

  def for_suite(self, suite: str) -> Any:
    """See `policy.PerSuite`."""
    if suite not in self._by_suite:
      with problems.blamed_on("policy.for_suite", f"Let it serve {suite}."):
        chosen = self.inner.for_suite(suite)
      if not isinstance(chosen, UserPolicy) and not is_built_in(chosen):
        if id(chosen) not in self._by_identity:
          self._by_identity[id(chosen)] = UserPolicy(chosen, *self._made_by)
        chosen = self._by_identity[id(chosen)]
      self._by_suite[suite] = chosen
    return self._by_suite[suite]

  def release(self) -> None:
    """Frees the weights, if it can."""
    self._call_if_defined("release", None)


def _as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
  """Returns settings as a manifest gives them back, so that a run resumes."""

  def plain(value: Any) -> Any:
    is_number = isinstance(value, np.generic)
    return value.item() if is_number else os.fspath(value)

  return json.loads(json.dumps(dict(settings), default=plain, allow_nan=False))


def _faults(policy: Any) -> Iterator[Problem]:
  yield from problems.missing("policy", policy, _TO_ENCODE)
  description = getattr(policy, "description", None)
  if getattr(description, "acts", True):
    yield from problems.missing("policy", policy, _TO_ACT)
  if description is None:
    return
  if not isinstance(description, policy_lib.Description):
    fault = f"It is a {type(description).__name__}."
    yield Problem("policy.description", fault, "Use a `policy.Description`.")
    return
  cameras, shape = description.cameras, description.noise_shape
  rules = {
    "family": (isinstance(description.family, str), "a text"),
    "cameras": (
      isinstance(cameras, tuple | list)
      and all(isinstance(camera, str) for camera in cameras)
      and 0 < len(cameras) == len(set(cameras)),
      'a tuple of distinct names, such as ("main",)',
    ),
    "noise_shape": (
      isinstance(shape, tuple | list)
      and all(problems.is_count(size, 0) for size in shape),
      "a tuple of sizes, or (0,) for no noise",
    ),
    "replan_steps": (
      problems.is_count(description.replan_steps),
      "a whole number of 1 or more",
    ),
    "stack": (
      _is_stack(description.stack),
      "a `knockout.Stack` with a depth and heads of 1 or more, and a frozenset "
      "of (query, key) pairs of `tokens.Role` as its edges",
    ),
  }
  reserved = {"settings": _RESERVED, "suite_settings": _RESERVED_IN_A_SUITE}
  for name, keys in reserved.items():
    rules[name] = (
      _can_be_stored(getattr(description, name), keys),
      f"a dict that JSON can hold, without the keys {', '.join(keys)}",
    )
  for name, (sound, wanted) in rules.items():
    if not sound:
      fault = f"It is {repr(getattr(description, name))[:120]}."
      yield Problem(f"policy.description.{name}", fault, f"Use {wanted}.")


def _can_be_stored(settings: Any, reserved: tuple[str, ...]) -> bool:
  try:
    return not _as_stored(settings).keys() & set(reserved)
  except (TypeError, ValueError):
    return False


def _is_stack(stack: Any) -> bool:
  return (
    isinstance(stack, knockout_lib.Stack)
    and problems.is_count(stack.depth)
    and problems.is_count(stack.heads)
    and isinstance(stack.edges, frozenset | set)
    and all(
      isinstance(edge, tuple)
      and len(edge) == 2
      and all(isinstance(role, tokens.Role) for role in edge)
      for edge in stack.edges
    )
    and (stack.encoder is None or _is_stack(stack.encoder))
  )
