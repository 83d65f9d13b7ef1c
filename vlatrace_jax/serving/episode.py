"""One client's episode: its queue of actions, its noise and what is kept."""

import collections
from typing import Any

import numpy as np
from PIL import Image
from PIL import ImageOps

from vlatrace_jax import errors
from vlatrace_jax import observations as observations_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.serving import edits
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
    self._description = adapter.policy.description
    self._image_keys = [
      adapter.cameras[camera] for camera in self._description.cameras
    ]
    self._queue: collections.deque[np.ndarray] = collections.deque()
    self._last_action: np.ndarray | None = None
    self._hand: np.ndarray | None = None
    self._recorder: recording.Recorder | None = None
    self._error = ""
    self.steps = self._replans = self._subtask_start = 0

  def act(self, message: wire.Fields) -> dict[str, Any]:
    """Returns the reply to an observation."""
    if "episode_restart" in message and message.switch("episode_restart"):
      self._queue.clear()  # CALVIN has moved on to its next subtask.
      self._subtask_start = self.steps
    self._hand = self._adapter.hand(message)
    if not self._queue:
      self._queue.extend(
        self._next_chunk(message)[: self._description.replan_steps]
      )
    self._last_action = command = self._queue.popleft()
    try:
      if not np.isfinite(command).all():
        raise FloatingPointError
      command = self._adapter.command(command, self._claim.key.task)
    except FloatingPointError:
      self._error = "non-finite action"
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
      self.abort("client did not execute the actions that it was sent")
      return
    limit = adapter.step_limit(self._claim.key.task)
    lasted = self.steps - self._subtask_start
    early = lasted < limit and not (success and adapter.stops_at_success)
    if early or lasted > limit:
      self._ledger.note(
        self._claim, "the client has a step limit or an ending of its own"
      )
    self._ledger.finish(
      self._claim,
      outcome="success" if success else "failure",
      steps=self.steps,
      hand=self._hand,
      reached=reached,
      recorder=self._recorder,
    )

  def abort(self, cause: str | None) -> None:
    """Stores an error, or without a cause leaves the episode to be run."""
    if cause := self._error or cause:
      self._ledger.finish(self._claim, "error", self.steps, self._hand, cause)
    else:
      self._ledger.release(self._claim)

  def _next_chunk(self, message: wire.Fields) -> np.ndarray:
    claim, ledger = self._claim, self._ledger
    images = observations.images(message.inner("images"), self._image_keys)
    segmentation = None
    if claim.needs_masks or (claim.may_need_masks and not self.steps):
      segmentation = observations.segmentation(
        message, self._image_keys, images
      )
    state = self._adapter.state(message, self._last_action)
    if self._batcher.actor.capabilities.reads_last_action:
      state = policy_lib.fed_state(
        self._adapter.policy, state, self._last_action
      )
    said = claim.start.instruction or message.text("task_description")
    told, donor_told = (
      edits.instruction(condition, self._adapter, claim.key.task, said)
      for condition in (claim.condition, claim.condition.donor)
    )
    frame = observations_lib.Frame(
      instruction=told,
      images=dict(zip(self._description.cameras, images, strict=True)),
      state=state,
      step=self.steps,
    )
    recorded: list[tuple[policy_lib.Inputs, np.ndarray]] = []

    def listen(inputs: policy_lib.Inputs, attention: np.ndarray) -> None:
      recorded.append((inputs, attention))

    query = querying.Query(
      frame=frame,
      condition=claim.condition,
      noise_seed=querying.noise_seed(
        seed=ledger.seed,
        suite=claim.key.suite,
        task=claim.key.task,
        trial=claim.start.draw,
        replan=self._replans,
      ),
      scene=segmentation.scene if segmentation else base.Scene(),
      listener=listen if ledger.attention else None,
      donor_instruction=donor_told,
    )
    chunk = self._batcher.act(query)
    if ledger.attention:
      assert segmentation is not None
      self._record(segmentation, query, *recorded[-1])
    if segmentation and not self.steps:
      ledger.name_targets(claim, segmentation.targets)
    for observe in claim.observers:
      observe(self.steps, query.with_shown(_squared(query.shown)))
    self._replans += 1
    return chunk

  def _record(
    self,
    scene: observations.Segmentation,
    query: querying.Query,
    inputs: policy_lib.Inputs,
    weights: np.ndarray,
  ) -> None:
    if self._recorder is None:
      layers = self._ledger.attention["layers"]
      self._recorder = recording.Recorder(
        self._batcher.actor, layers, scene.instances, scene.subgoals
      )
    self._recorder.set_objects(scene.instances, scene.subgoals)
    self._recorder.listen(self.steps, scene.masks, inputs, weights)
    # A view has one prompt, so of a chain it shows the first subtask.
    if self._claim.viewed and not self._subtask_start:
      self._recorder.observe(self.steps, query)


def _squared(frame: observations_lib.Frame) -> observations_lib.Frame:
  """Fits images into the squares that a report's strips are made of."""
  squares = {}
  for camera, image in frame.images.items():
    side = min(_STILL_SIDE, max(image.shape[:2]))
    padded = ImageOps.pad(Image.fromarray(image), (side, side))
    squares[camera] = np.asarray(padded)
  return frame.replace(images=squares)
