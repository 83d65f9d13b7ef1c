"""What goes into a rollout, and what comes out."""

from collections.abc import Callable, Iterable
import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import failures
from vlatrace_jax import policy
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import querying

Viewer = Callable[[np.ndarray], None]
Observer = Callable[[int, querying.Query], None]
Listener = Callable[[int, np.ndarray, policy.Inputs, np.ndarray], None]


@dataclasses.dataclass(frozen=True)
class Episode:
  """An episode to run.

  Attributes:
    condition: What is done to its task, its frames and the policy.
    task: The task's number in its suite.
    trial: Which of its starts.
    viewer: If given, receives the policy's cameras at the start and after
      every step, `[cameras, height, width, 3]`.
    observers: At each replan they receive the step, and the policy's query,
      whose `shown` frame is on the host.
    listener: At each replan it receives the step, the instance masks, and what
      a `querying.Listener` does.
  """

  condition: conditions.Condition
  task: int
  trial: int
  viewer: Viewer | None = None
  observers: tuple[Observer, ...] = ()
  listener: Listener | None = None

  def edited_task(self, suite: env.Suite) -> task_lib.TaskSpec | None:
    """Returns its task as the condition leaves it, or None if unchanged."""
    return self.condition.task_spec(suite, self.task, self.trial)


class SceneEpisodes(NamedTuple):
  """Episodes that share a scene, and so an environment.

  Attributes:
    suite: Their tasks.
    open: Gives the environment, when its turn comes.
    episodes: Takes that environment. Each is drawn when a slot is free.
    max_steps: After how many actions an episode fails.
  """

  suite: env.Suite
  open: Callable[[], contextlib.AbstractContextManager[env.Env]]
  episodes: Callable[[env.Env], Iterable[Episode]]
  max_steps: int


class EpisodeResult(NamedTuple):
  """How an episode ended.

  Attributes:
    episode: Which one.
    suite: Its suite.
    device: What its policy ran on.
    outcome: `success`, `failure` or `error`.
    steps: How many actions were executed.
    hand: The hand's last sound position, `[3]`.
    error: What went wrong, if anything did.
    verdict: What it touched and reached, if its environment says.
    failure: One of `failures.KINDS`, if it failed.
    actions: Those that were executed, `[steps, values]`, if any were.
    path: Where they took the hand and the objects, if its environment says.
  """

  episode: Episode
  suite: env.Suite
  device: str
  outcome: str
  steps: int
  hand: np.ndarray
  error: str
  verdict: task_lib.Verdict | None = None
  failure: str | None = None
  actions: np.ndarray | None = None
  path: failures.Path | None = None


class Round(NamedTuple):
  """What one replan of some of the episodes brought.

  Attributes:
    finished: The episodes that ended.
    under_way: The other episodes' steps, in units of the step limit.
  """

  finished: list[EpisodeResult]
  under_way: float
