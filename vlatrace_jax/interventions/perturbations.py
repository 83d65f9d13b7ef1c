"""Perturbations such as `camera=0.5`, and those of them that change a scene.

Each has a severity from 0 to 1. What it does in one episode is drawn from the
seed, the suite, the task and the trial, alike under every condition.
"""

import dataclasses
import re
from typing import Any, Self
import zlib

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import knockouts

# Raise it with any change to what a perturbation does, here or in `envs`, so
# that a run folder never mixes two meanings of a label.
REVISION = 1


def read_severity(text: Any) -> float:
  """Reads a number from 0 to 1."""
  is_number = re.fullmatch(r"\d+\.?\d*|\.\d+", str(text).strip(), re.ASCII)
  if not is_number or float(text) > 1:
    raise errors.UserError(
      f"{text!r} is not a severity. Write a number from 0 to 1, such as 0.5."
    )
  return float(text)


@dataclasses.dataclass(frozen=True)
class Perturbation(base.Intervention):
  """What all kinds of perturbation share.

  Attributes:
    severity: From 0, which is the baseline, to 1.
  """

  once_per_condition = True

  severity: float

  def __init_subclass__(cls) -> None:
    super().__init_subclass__()
    cls.syntax = (f"{cls.kind}=SEVERITY",)

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    word, is_set, severity = term.partition("=")
    if word.strip() != cls.kind:
      return None
    if not is_set:
      raise errors.UserError(
        f"{cls.kind} needs a severity from 0 to 1, as in {cls.kind}=0.5."
      )
    return cls(read_severity(severity))

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Any:
    """Returns the baseline at a severity of 0, so that they share episodes."""
    if self.severity:
      return self.prepared(resources)
    baseline = knockouts.AttentionKnockout(knockouts.BASELINE)
    return baseline.bind(stack, resources)

  def prepared(self, resources: base.Resources) -> Self:
    """Does what `bind` does for other interventions."""
    return self

  def identity(self) -> tuple[float, int]:
    """See `Intervention`. The seed is one of a folder's settings."""
    return self.severity, REVISION

  def rng(self, seed: Any) -> np.random.Generator:
    """Returns a generator for some of `Scene.seed`, apart from other kinds'."""
    return np.random.default_rng([zlib.crc32(self.kind.encode()), *seed])


@dataclasses.dataclass(frozen=True)
class ScenePerturbation(Perturbation):
  """One that a simulator carries out, as a `task.Perturbation`.

  Attributes:
    seed: The run's, once it is bound.
  """

  seed: int = dataclasses.field(default=0, compare=False, repr=False)

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.EDITABLE_TASK})

  def prepared(self, resources: base.Resources) -> Self:
    """Refuses a suite that would ignore it."""
    if resources.seed is None:
      raise errors.UserError(f"{self.kind} can only be run in a sweep.")
    bound = dataclasses.replace(self, seed=resources.seed)
    for suite, tasks in resources.tasks:
      if not can_perturb(suite, self.kind):
        raise errors.UserError(
          f"{suite.name} cannot carry out {self.kind}={self.severity:g}. Use "
          "noise, blur or paraphrase, which work in any suite."
        )
      probed = env.probed(suite)
      for task in tasks:
        start = base.Start(suite.name, task, trial=0)
        probed.check(task, bound.on_task(probed.brief(task), start))
    return bound

  def on_task(
    self, task: task_lib.TaskSpec, start: base.Start
  ) -> task_lib.TaskSpec:
    """See `Intervention`."""
    suite = zlib.crc32(start.suite.encode())
    added = task_lib.Perturbation(
      self.kind, self.severity, (self.seed, suite, start.task, start.trial)
    )
    return dataclasses.replace(task, perturbations=(*task.perturbations, added))


def can_perturb(suite: env.Suite, kind: str) -> bool:
  """Returns whether a suite says that it carries out a kind of perturbation."""
  return kind in getattr(suite, "perturbations", ())


class Camera(ScenePerturbation):
  """Moves the main camera around the table."""

  kind = task_lib.CAMERA


class Light(ScenePerturbation):
  """Dims, tints and moves the lights."""

  kind = task_lib.LIGHT


class Colour(ScenePerturbation):
  """Colours the table and the floor."""

  kind = task_lib.COLOUR


class StartPose(ScenePerturbation):
  """Moves and turns the hand, before the first step."""

  kind = task_lib.START_POSE


class Objects(ScenePerturbation):
  """Shifts all that is on the table, as one."""

  kind = task_lib.OBJECTS


class Distractors(ScenePerturbation):
  """Adds objects to the images."""

  kind = task_lib.DISTRACTORS
