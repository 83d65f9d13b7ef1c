"""One client's episode: its queue of actions, its noise and what is kept."""

import collections
from typing import Any

import numpy as np
from PIL import Image
from PIL import ImageOps

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import recording
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.serving import ledger as ledger_lib
from vlatrace_jax.serving import observations
from vlatrace_jax.serving import wire

_STILL_SIDE = 256


class Episode:
  """An episode under way.

  Attributes:
    steps: How many actions it has been sent.
  """

  def __init__(
    self,
    batcher: batcher_lib.Batcher,
    ledger: ledger_lib.Ledger,
    claim: ledger_lib.Claim,
  ):
    self._batcher, self._ledger, self._claim = batcher, ledger, claim
    self._adapter = adapter = ledger.adapter
    self._described = adapter.policy.description
    self._keys = [adapter.cameras[it] for it in self._described.cameras]
    self._queue: collections.deque[np.ndarray] = collections.deque()
    self._last: np.ndarray | None = None
    self._hand: np.ndarray | None = None
    self._recorder: recording.Recorder | None = None
    self._fault = ""
    self.steps = self._replans = self._subtask_began = 0

  def act(self, seen: wire.Fields) -> dict[str, Any]:
    """Returns the reply to an observation."""
    if "episode_restart" in seen and seen.switch("episode_restart"):
      self._queue.clear()  # CALVIN has moved on to its next subtask.
      self._subtask_began = self.steps
    self._hand = self._adapter.hand(seen)
    if not self._queue:
      self._queue.extend(self._plan(seen)[: self._described.replan_steps])
    self._last = command = self._queue.popleft()
    try:
      if not np.isfinite(command).all():
        raise FloatingPointError
      command = self._adapter.command(command, self._claim.key.task)
    except FloatingPointError:
      self._fault = "non-finite action"
      raise errors.UserError("The policy's action is not finite.") from None
    self.steps += 1
    return {"actions": command, "queued": len(self._queue)}

  def end(self, result: wire.Fields) -> None:
    """Stores the outcome that the client reports."""
    metrics, adapter = result.inner("metrics"), self._adapter
    success = metrics.switch("success")
    reached = adapter.reached(self._claim.start, metrics)
    executed = result.count("steps") if "steps" in result else self.steps
    if executed != self.steps or not executed:
      self.break_off("client did not execute the actions that it was sent")
      return
    limit = adapter.step_limit(self._claim.key.task)
    lasted = self.steps - self._subtask_began
    early = lasted < limit and not (success and adapter.stops_at_success)
    if early or lasted > limit:
      self._ledger.note(
        self._claim, "the client has a step limit or an ending of its own"
      )
    self._ledger.finish(
      self._claim,
      "success" if success else "failure",
      *(self.steps, self._hand),
      reached=reached,
      recorder=self._recorder,
    )

  def break_off(self, cause: str | None) -> None:
    """Stores an error, or without a cause leaves the episode to be played."""
    if cause := self._fault or cause:
      self._ledger.finish(self._claim, "error", self.steps, self._hand, cause)
    else:
      self._ledger.release(self._claim)

  def _plan(self, seen: wire.Fields) -> np.ndarray:
    claim, ledger = self._claim, self._ledger
    images = observations.pictures(seen.inner("images"), self._keys)
    scene = None
    if claim.needs_masks or (claim.may_need_masks and not self.steps):
      scene = observations.scene(seen, self._keys, images)
    instruction = claim.start.instruction or seen.text("task_description")
    moment = acting.noise_seed(
      *(ledger.seed, claim.key.suite, claim.key.task),
      *(claim.start.draw, self._replans),
    )
    measured = self._adapter.state(seen, self._last)
    state = policy_lib.fed_state(self._adapter.policy, measured, self._last)
    query = observations.query(
      claim.condition, instruction, images, state, moment, scene
    )
    heard: list[tuple[policy_lib.Inputs, np.ndarray]] = []
    if ledger.attention:
      chunk = self._batcher.act(
        query._replace(listener=lambda *it: heard.append(it))
      )
      assert scene is not None
      self._record(scene, query, *heard[-1])
    else:
      chunk = self._batcher.act(query)
    if scene and not self.steps:
      ledger.name_targets(claim, scene.targets)
    for observe in claim.observers:
      observe(self.steps, query._replace(images=_squared(query.images)))
    self._replans += 1
    return chunk

  def _record(
    self,
    scene: observations.Scene,
    query: acting.Query,
    inputs: policy_lib.Inputs,
    weights: np.ndarray,
  ) -> None:
    if self._recorder is None:
      layers = self._ledger.attention["layers"]
      self._recorder = recording.Recorder(
        self._batcher.actor, layers, scene.instances, scene.subgoals
      )
    self._recorder.aim(scene.instances, scene.subgoals)
    self._recorder.listen(self.steps, scene.masks, inputs, weights)
    # A view has one prompt, so of a chain it shows the first subtask.
    if self._claim.viewed and not self._subtask_began:
      self._recorder.observe(self.steps, query)


def _squared(images: np.ndarray) -> np.ndarray:
  """Fits pictures into the squares that a report's strips are made of."""
  side = min(_STILL_SIDE, max(images.shape[1:3]))
  padded = [ImageOps.pad(Image.fromarray(it), (side, side)) for it in images]
  return np.stack([np.asarray(it) for it in padded])
