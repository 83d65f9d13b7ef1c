"""Rolls out one task, here or in the original LIBERO, and keeps the paths."""

import contextlib
import dataclasses
import pathlib
from typing import NamedTuple

import numpy as np

from vlatrace_jax import policy as policy_lib
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import rollout
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server as server_lib


class Trajectories(NamedTuple):
  """A task's episodes, along a leading axis of trials.

  Attributes:
    outcomes: `success`, `failure` or `error`.
    steps: How many actions each executed.
    first_chunks: The policy's first answer, `[trials, horizon, 7]`.
    hands: The hand's position at each replan, `[trials, replans, 3]`. It is NaN
      after an episode's end.
  """

  outcomes: np.ndarray
  steps: np.ndarray
  first_chunks: np.ndarray
  hands: np.ndarray


@dataclasses.dataclass(frozen=True)
class Episodes:
  """The episodes to roll out. Their noise is that of a sweep with this seed."""

  suite: suite_lib.Suite
  task: int
  trials: int
  condition: conditions.Condition
  seed: int
  max_steps: int


def roll_out_here(
  episodes: Episodes, actor: acting.Actor, *, physics: str, renderer: str
) -> Trajectories:
  """Rolls out as a sweep does."""
  suite = episodes.suite.with_renderer(renderer)
  if actor.description.absolute_actions:
    suite = suite.with_absolute_actions()
  hands: list[list[np.ndarray]] = [[] for _ in range(episodes.trials)]
  first_queries: dict[int, querying.Query] = {}

  def episode(trial: int) -> rollout.Episode:
    def observe(_: int, query: querying.Query) -> None:
      first_queries.setdefault(trial, query)
      hands[trial].append(np.array(query.frame.state[:3]))

    return rollout.Episode(
      episodes.condition, task=episodes.task, trial=trial, observers=(observe,)
    )

  trials = range(episodes.trials)
  slots = min(episodes.trials, engines.default_slots(physics))
  environment = suite.open([episodes.task], physics=physics, slots=slots)
  with contextlib.closing(environment):
    rounds = rollout.run(
      actor,
      suite,
      environment,
      map(episode, trials),
      seed=episodes.seed,
      max_steps=episodes.max_steps,
    )
    results = {
      result.episode.trial: result
      for finished, _ in rounds
      for result in finished
    }
  return Trajectories(
    outcomes=np.array([results[trial].outcome for trial in trials]),
    steps=np.array([results[trial].steps for trial in trials]),
    first_chunks=np.stack(
      actor.act([first_queries[trial] for trial in trials])
    ),
    hands=_padded(hands),
  )


def roll_out_in_original(
  episodes: Episodes, policy: policy_lib.Policy, python: pathlib.Path
) -> Trajectories:
  """Serves the policy to the original LIBERO, through openpi's own client."""
  adapter = adapters.adapt(policy, episodes.suite.name)
  options = server_lib.Options(host="127.0.0.1", port=0, seed=episodes.seed)
  with server_lib.openpi(adapter, episodes.condition.label, options) as server:
    played = launcher.roll_out(
      python,
      episodes.suite,
      episodes.task,
      trials=episodes.trials,
      max_steps=episodes.max_steps,
      port=server.port,
    )
  return Trajectories(
    outcomes=np.array(
      ["success" if episode["success"] else "failure" for episode in played]
    ),
    steps=np.array([episode["steps"] for episode in played]),
    first_chunks=np.array([episode["first_chunk"] for episode in played]),
    hands=_padded([episode["hands"] for episode in played]),
  )


def _padded(paths: list[list[np.ndarray]]) -> np.ndarray:
  padded = np.full((len(paths), max(map(len, paths)), 3), np.nan)
  for trial, path in enumerate(paths):
    padded[trial, : len(path)] = path
  return padded
