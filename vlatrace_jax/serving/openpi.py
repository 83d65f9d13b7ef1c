"""openpi's protocol: a chunk for each observation, under one condition."""

import time
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations as observations_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.serving import edits
from vlatrace_jax.serving import observations
from vlatrace_jax.serving import wire


class Session:
  """Implements `sockets.Session`."""

  def __init__(
    self,
    batcher: batcher_lib.Batcher,
    adapter: adapter_lib.Adapter,
    condition: conditions.Condition,
    seed: int,
    attention: bool,
  ):
    self._batcher, self._adapter, self._seed = batcher, adapter, seed
    self._condition, self._attention = condition, attention
    self._description = batcher.actor.description
    self._image_keys = [
      "observation/image" if camera == "main" else f"observation/{camera}_image"
      for camera in self._description.cameras
    ]
    self._episode, self._replans = (0, 0), 0

  def greeting(self) -> bytes:
    """Returns the server's metadata."""
    return wire.pack(
      {
        "family": self._description.family,
        "suite": self._adapter.name,
        "condition": self._condition.label,
        "seed": self._seed,
        "replan_steps": self._description.replan_steps,
        "absolute_actions": self._description.absolute_actions,
      }
    )

  def answer(self, packed: bytes | str) -> bytes:
    """Returns the whole chunk."""
    message = wire.unpack(packed)
    images = observations.images(message, self._image_keys)
    task, episode = None, (0, 0)
    if "task" in message and "trial" in message:
      task = message.count("task")
      episode = (task, message.count("trial"))
    told, donor_told = (
      edits.instruction(condition, self._adapter, task, message.text("prompt"))
      for condition in (self._condition, self._condition.donor)
    )
    replans = self._replans if episode == self._episode else 0
    scene = base.Scene()
    if self._condition.needs_instance_masks:
      scene = observations.segmentation(message, self._image_keys, images).scene
    recorded: list[tuple[policy_lib.Inputs, np.ndarray]] = []

    def listen(inputs: policy_lib.Inputs, attention: np.ndarray) -> None:
      recorded.append((inputs, attention))

    query = querying.Query(
      frame=observations_lib.Frame.from_stacked(
        instruction=told,
        cameras=self._description.cameras,
        images=images,
        state=message.vector("observation/state"),
      ),
      condition=self._condition,
      noise_seed=querying.noise_seed(
        self._seed, self._adapter.name, *episode, replans
      ),
      scene=scene,
      listener=listen if self._attention else None,
      donor_instruction=donor_told,
    )
    started = time.monotonic()
    reply: dict[str, Any] = {"actions": self._batcher.act(query)}
    reply["server_timing"] = {"infer_ms": 1000 * (time.monotonic() - started)}
    if not np.isfinite(reply["actions"]).all():
      raise errors.UserError("The policy's actions are not finite.")
    if recorded:
      reply["attention"] = self._attention_reply(*recorded[-1])
    self._episode, self._replans = episode, replans + 1
    return wire.pack(reply, byte_keys=True)

  def refusal(self, reason: str) -> str:
    """Returns a text, which openpi's client raises."""
    return reason

  def close(self, *, left: bool) -> None:
    """Does nothing: there are no episodes to end."""

  def _attention_reply(
    self, inputs: policy_lib.Inputs, weights: np.ndarray
  ) -> dict[str, Any]:
    assert self._description.patches is not None
    roles = recording.roles_of(self._batcher.actor, inputs)
    maps = recording.heatmaps(self._description, weights, roles)
    grid = self._description.patches.grid
    return {
      "weights": weights,
      "roles": [tokens.Role(role).name.lower() for role in roles],
      "heatmaps": maps.reshape(*maps.shape[:2], grid, grid),
    }
