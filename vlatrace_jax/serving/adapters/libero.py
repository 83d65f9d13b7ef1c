"""LIBERO, whose clients send the observations that our own LIBERO gives."""

import functools
import hashlib
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.serving import adapter
from vlatrace_jax.serving import wire


class Adapter(adapter.Adapter):
  """See `adapter.Adapter`."""

  client = "libero:Libero"
  cameras = {"main": "agentview", "wrist": "wrist"}  # noqa: RUF012
  trials, most_trials = 20, 50
  converts_for_xvla = False

  @functools.cached_property
  def tasks(self) -> tuple[env.Task, ...]:  # type: ignore[override]
    """The suite's, or for openpi's protocol without a suite, some."""
    known = self.name in catalog.MAX_STEPS
    return catalog.tasks(self.name if known else "libero_spatial")

  def usual_steps(self, task: int) -> int:
    """See `adapter.Adapter`."""
    if self.name not in catalog.MAX_STEPS:
      raise errors.unknown("suite", self.name, catalog.MAX_STEPS)
    return catalog.MAX_STEPS[self.name]

  def client_parameters(self) -> dict[str, Any]:
    """See `adapter.Adapter`."""
    return {
      "suite": self.name,
      "env_seed": self.env_seed,
      "max_steps": self.step_limit(0),
      "send_wrist_image": "wrist" in self._described.cameras,
      "send_state": True,
      "quat_no_antipodal": True,  # As robosuite has it, and policies learn it.
      "absolute_action": self._described.absolute_actions,
    }

  def identify(self, task: wire.Fields) -> adapter.Start:
    """See `adapter.Adapter`."""
    if "suite" in task and (suite := task.text("suite")) != self.name:
      raise errors.UserError(
        f"The client runs {suite[:80]!r}, and this server {self.name}. Start "
        "one for each --suite."
      )
    number, trial = task.count("task_id"), task.count("episode_idx")
    said = task.text("name")
    ours = [known.instruction for known in self.tasks[number : number + 1]]
    seed = task.count("fixture_seed") if "fixture_seed" in task else None
    return adapter.Start(
      task=number,
      trial=trial,
      fingerprint=hashlib.sha256(f"{said} {seed}".encode()).hexdigest()[:16],
      draw=trial,
      caveat="" if [said] == ours else "the client's task is not LIBERO's",
    )

  def state(self, seen: wire.Fields, last: np.ndarray | None) -> np.ndarray:
    """See `adapter.Adapter`."""
    return seen.vector("states", 8)
