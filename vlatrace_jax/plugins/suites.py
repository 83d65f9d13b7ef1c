"""Completes a user's suite and environments, and refuses malformed answers."""

from collections.abc import Iterator, Mapping, Sequence
import functools
import re
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import problems
from vlatrace_jax.plugins import proxy
from vlatrace_jax.system import names

Problem = problems.Problem

# What is stored as the engine of a suite that has no choice of one.
OWN_PHYSICS = "own"

_OF_A_SUITE = {
  "tasks": "a sequence of `env.Task`",
  "max_steps": "the number of steps after which an episode fails",
  "open": "`open(tasks, *, physics, slots)`, returning an environment",
}
_OF_AN_ENVIRONMENT = {
  "slots": "the number of episodes that run at once",
  "reset": "`reset(slot, task, trial)`",
  "step": "`step(actions, counts)`, returning `env.Progress`",
  "observe": "`observe(slots, cameras, *, masks)`, returning `env.Observation`",
}
_DEFAULT_TRIALS = 10_000
_DEFAULT_SLOTS = 8


def complete(
  suite: Any, factory: str = "", arguments: Mapping[str, Any] | None = None
) -> Any:
  """Returns a suite with every member that sweeps use.

  Args:
    suite: Any suite. Ours come back as they are.
    factory: The `module:factory` that made it, if one did.
    arguments: What that was given.
  """
  ours = type(suite).__module__.startswith("vlatrace_jax.")
  return suite if ours else UserSuite(suite, factory, arguments or {})


def has_engines(suite: Any) -> bool:
  """Returns whether `--physics` means anything to a suite."""
  inner = suite.inner if isinstance(suite, UserSuite) else suite
  return proxy.has(inner, "choose_physics")


class UserSuite(proxy.Proxy):
  """A user's suite. Its methods are those of `env.Suite`."""

  def __init__(self, inner: Any, factory: str, arguments: Mapping[str, Any]):
    self._made_by = (factory, arguments)
    with problems.blamed_on("suite", "Let its members be read."):
      problems.refuse(_faults(inner))
      super().__init__(inner, [env.ProbedSuite])
    if not proxy.has(inner, "name"):
      self.name = names.slug(factory or type(inner).__name__)
    if not proxy.has(inner, "env_seed"):
      self.env_seed = arguments.get("env_seed", 7)
    for name in ("with_seed", "with_absolute_actions"):
      if proxy.has(inner, name):
        setattr(self, name, functools.partial(self._variant, name))
    # `isinstance` must find these too.
    for name in ("name", "env_seed", "tasks", "max_steps"):
      setattr(self, name, getattr(self, name))

  def __repr__(self) -> str:
    return env.summarize(self)

  def choose_physics(self, physics: str) -> str:
    """Refuses an engine, unless the suite knows of engines."""
    if not has_engines(self) and physics not in ("auto", OWN_PHYSICS):
      raise errors.UserError(
        f"--physics={physics} does not apply to {self.name}, which has no "
        "`choose_physics`. Leave it out, and use an --output_dir without "
        "episodes of that engine."
      )
    return self._call_if_defined("choose_physics", OWN_PHYSICS, physics)

  def check_ready(self, tasks: Sequence[int], cameras: Sequence[str]) -> None:
    """By default nothing can be missing."""
    self._call_if_defined("check_ready", None, tasks, cameras)

  def trials(self, task: int) -> int:
    """By default every trial's number gives a start."""
    return self._call_if_defined("trials", _DEFAULT_TRIALS, task)

  def fingerprint(self, task: int, trial: int) -> str:
    """By default a start changes whenever the suite's code does."""
    if proxy.has(self.inner, "fingerprint"):
      return self.inner.fingerprint(task, trial)
    return f"{self._code[:16]}-{task}-{trial}"

  def caveats(self, task: int) -> Sequence[str]:
    """By default there are none."""
    return self._call_if_defined("caveats", (), task)

  def group_by_scene(self, tasks: Sequence[int]) -> list[list[int]]:
    """By default one environment runs all tasks."""
    with problems.blamed_on("suite.group_by_scene", "Return lists of tasks."):
      groups = self._call_if_defined("group_by_scene", [list(tasks)], tasks)
      if sorted(task for group in groups for task in group) == sorted(tasks):
        return groups
    fault = f"It split {list(tasks)} into {groups}."
    raise problems.RefusalError(
      Problem("suite.group_by_scene", fault, "Put each task in one group.")
    )

  def open(
    self,
    tasks: Sequence[int],
    *,
    physics: str,
    slots: int | None = None,
    **edited: Any,
  ) -> "UserEnvironment":
    """Builds an environment. A suite without engines always gets `slots`."""
    if not has_engines(self):
      physics, slots = OWN_PHYSICS, slots or _DEFAULT_SLOTS
    with problems.blamed_on("suite.open", f"Write {_OF_A_SUITE['open']}."):
      environment = self.inner.open(
        tasks, physics=physics, slots=slots, **edited
      )
    return UserEnvironment(environment)

  @functools.cached_property
  def _code(self) -> str:
    return factories.code_digest(self.inner, self._made_by[0])

  def _variant(self, method: str, *arguments: Any) -> "UserSuite":
    varied = getattr(self.inner, method)(*arguments)
    if type(varied) is not type(self.inner) and complete(varied) is varied:
      fault = "It returns one of our suites, which would be run instead."
      raise problems.RefusalError(
        Problem(f"suite.{method}", fault, "Define it, and wrap that suite.")
      )
    return UserSuite(varied, *self._made_by)


class UserEnvironment(proxy.Proxy):
  """A user's environment. Its methods are those of `env.Env`."""

  def __init__(self, inner: Any):
    problems.refuse(problems.missing("world", inner, _OF_AN_ENVIRONMENT))
    super().__init__(inner, [env.DeviceEnv, env.ProbedEnv])
    usual = {"slots": 0, "instances": ("background",), "steps_per_second": 20}
    for name, default in usual.items():
      given = proxy.has(inner, name)
      setattr(self, name, getattr(inner, name) if given else default)
    if not problems.is_count(self.slots):
      fault = f"It is {self.slots!r}."
      raise problems.RefusalError(
        Problem("world.slots", fault, "Use `slots or 8`, for example.")
      )

  def step(self, actions: Any, counts: np.ndarray) -> env.Progress:
    """Refuses an answer that would be miscounted."""
    with problems.blamed_on("world.step", _takes(actions)):
      progress = self.inner.step(actions, counts)
    problems.refuse(_progress_faults(progress, counts))
    return progress

  def observe(
    self, slots: Sequence[int], cameras: Sequence[str], *, masks: bool = False
  ) -> env.Observation:
    """Refuses an answer that would be misread."""
    fix = f"Let it draw the cameras {tuple(cameras)}, with masks={masks}."
    with problems.blamed_on("world.observe", fix):
      wanted = {"masks": True} if masks else {}
      seen = self.inner.observe(slots, cameras, **wanted)
    problems.refuse(self._seen_faults(seen, (len(slots), len(cameras)), masks))
    return seen

  def describe(self) -> Mapping[str, Any]:
    """By default the environment is its own renderer."""
    return self._call_if_defined(
      "describe", {"renderer": type(self.inner).__name__}
    )

  def close(self) -> None:
    """By default there is nothing to free."""
    self._call_if_defined("close", None)

  def _seen_faults(
    self, seen: Any, size: tuple[int, int], with_masks: bool
  ) -> Iterator[Problem]:
    def wrong(name: str, wanted: str) -> Problem:
      fault = (
        f"For {size[0]} slots and {size[1]} cameras, `{name}` is "
        f"{problems.describe(getattr(seen, name))}."
      )
      return Problem("world.observe", fault, f"Return {wanted}.")

    if not isinstance(seen, env.Observation):
      fault = f"It returns a {type(seen).__name__}."
      yield Problem("world.observe", fault, "Return an `env.Observation`.")
      return
    if not _fits(seen.state, "f", size[0], None) or seen.state.shape[1] < 3:
      yield wrong("state", "floats, [slots, 3 or more], the hand's place first")
    if not size[1]:
      return
    drawn = _fits(seen.images, "u", *size, None, None, 3)
    if not drawn or seen.images.dtype != np.uint8:
      yield wrong("images", "uint8[slots, cameras, height, width, 3]")
    if not with_masks:
      return
    sides = seen.images.shape[2:4] if drawn else (None, None)
    masks: Any = seen.masks
    if not _fits(masks, "iu", *size, *sides):
      yield wrong("masks", "integers, [slots, cameras, height, width]")
    elif not 0 <= masks.min() <= masks.max() < len(self.instances):
      fault = (
        f"Its masks run from {masks.min()} to {masks.max()}, and "
        f"there are {len(self.instances)} instances."
      )
      fix = "Give each pixel an index into `world.instances`."
      yield Problem("world.observe", fault, fix)


def _takes(actions: Any) -> str:
  return (
    f"It was given {problems.describe(actions)}, [slots, steps, values]. Make "
    "the policy's actions and the environment's agree; to check an "
    "environment alone, give --action_width."
  )


def _fits(array: Any, kinds: str, *shape: int | None) -> bool:
  return (
    hasattr(array, "dtype")
    and array.dtype.kind in kinds
    and array.ndim == len(shape)
    and all(
      wanted in (None, size)
      for wanted, size in zip(shape, array.shape, strict=True)
    )
  )


def _progress_faults(progress: Any, counts: np.ndarray) -> Iterator[Problem]:
  if not isinstance(progress, env.Progress):
    fault = f"It returns a {type(progress).__name__}."
    yield Problem("world.step", fault, "Return an `env.Progress`.")
    return
  sound = True
  for name, value in progress._asdict().items():
    kinds, wanted = ("iu", "integers") if name == "steps" else ("b", "booleans")
    if not _fits(value, kinds, len(counts)):
      sound, fault = False, f"`{name}` is {problems.describe(value)}."
      yield Problem("world.step", fault, f"Return {wanted}, [slots].")
  if not sound:
    return
  steps, success, diverged, asked = map(np.asarray, (*progress, counts))
  # A slot that took no step would be asked again for ever.
  short = (steps < asked) & (~(success | diverged) | (steps < 1))
  if ((steps > asked) | short).any():
    yield Problem(
      "world.step",
      f"Given counts of {asked.tolist()}, it reports {steps.tolist()} steps.",
      "Execute `counts[slot]` actions in each slot, and stop sooner only after "
      "a step that succeeds or diverges.",
    )


def _faults(suite: Any) -> Iterator[Problem]:
  yield from problems.missing("suite", suite, _OF_A_SUITE)
  rules = {
    "name": (
      lambda value: (
        isinstance(value, str) and re.fullmatch(r"\w[\w .+-]*", value)
      ),
      "letters, digits and underscores: it becomes part of files' names",
    ),
    "tasks": (
      lambda value: (
        isinstance(value, Sequence)
        and len(value)
        and all(
          isinstance(getattr(task, field, None), str)
          for task in value
          for field in ("name", "instruction")
        )
      ),
      "a sequence of one or more `env.Task(name, instruction)`",
    ),
    "max_steps": (problems.is_count, "a whole number of 1 or more"),
    "env_seed": (lambda value: isinstance(value, int), "an int"),
  }
  for name, (is_sound, wanted) in rules.items():
    if proxy.has(suite, name) and not is_sound(getattr(suite, name)):
      fault = f"It is {repr(getattr(suite, name))[:120]}."
      yield Problem(f"suite.{name}", fault, f"Use {wanted}.")
