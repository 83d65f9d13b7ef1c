"""Runs a policy on a sample of a dataset, and stores what the folder lacks."""

from collections.abc import Sequence
import functools
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.conformance import gate
from vlatrace_jax.datasets import dataset as dataset_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import labels
from vlatrace_jax.plugins import policies
from vlatrace_jax.probes.recordings import changes
from vlatrace_jax.probes.recordings import folder as folder_lib
from vlatrace_jax.probes.recordings import sample as sample_lib
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import measuring
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.system import host

_VIEWS = 3  # Frames that get overlays and saliency maps.
_QUERIES_AT_ONCE = 64
_KNOCKOUTS_AT_ONCE = 31  # With the baseline, a whole number of batches.

_log = logging.getLogger(__name__)


class Comparison(NamedTuple):
  """A condition to set against the baseline.

  Attributes:
    label: Its name in tables.
    group: The report's section for it.
    title: What it does, in words.
    condition: The condition.
    rows: The frames that it applies to.
  """

  label: str
  group: str
  title: str
  condition: conditions.Condition
  rows: Sequence[int]


class DataStudy:
  """A study whose frames come from a dataset.

  Attributes:
    study: Its checkpoint, conditions, seed and folder.
    source: Its dataset, as the user named it.
    policy: The model.
    actor: What calls it.
    sample: The frames.
    folder: Where results are stored. Write to it only after `begin`.
  """

  def __init__(self, study: study_lib.Study, source: sample_lib.Source):
    """Opens the dataset and the checkpoint, and writes nothing."""
    self.study, self.source = study, source
    self.folder = folder_lib.Folder(study.folder)
    dataset = dataset_lib.Dataset(source.data, option="data")
    stored = self.folder.manifest.get("settings", {})
    policy = opening.open_checkpoint(
      study.checkpoint, study.checkpoint_options, {"dtype": stored.get("dtype")}
    )
    if isinstance(policy, policy_lib.PerSuiteCheckpoint):
      raise errors.UserError(
        f"{policy.pattern} stands for one checkpoint for each suite. Name the "
        "one that was trained on this dataset."
      )
    self.policy = policy_lib.resuming(policies.complete(policy), stored)
    self.actor = acting.Actor(self.policy, study.policy_batch_size)
    self.sample = sample_lib.draw(dataset, source, self.description, study.seed)

  @property
  def description(self) -> policy_lib.Description:
    """The policy's."""
    return self.policy.description

  @property
  def resources(self) -> base.Resources:
    """What conditions are bound to."""
    return base.Resources(
      policies={"data": self.policy}, frames=self.sample.frames
    )

  def comparison(
    self,
    spec: labels.Spec,
    *,
    label: str,
    group: str,
    title: str,
    rows: Sequence[int] | None = None,
  ) -> Comparison:
    """Binds a condition, by default for every frame."""
    rows = range(len(self.sample.frames)) if rows is None else rows
    return Comparison(label, group, title, self._parse(spec), rows)

  def swap(
    self,
    *,
    cameras: tuple[str, ...] = (),
    state: bool = False,
    instruction: bool = False,
  ) -> changes.Swap:
    """Returns the intervention that takes inputs from another episode."""
    places = [(frame.episode, frame.step) for frame in self.sample.frames]
    donors = dict(zip(places, self.sample.donors(), strict=True))
    return changes.Swap(donors, cameras, state=state, instruction=instruction)

  def verify(
    self, comparisons: Sequence[Comparison], *, attention: bool = False
  ) -> None:
    """Refuses a user's policy that ignores one of the conditions."""
    gate.require(
      self.policy,
      [comparison.condition for comparison in comparisons],
      lambda: self.sample.frames,
      attention=attention,
      screen=["exact"],
    )

  def begin(self) -> None:
    """Checks the folder's settings, and runs the baseline and references."""
    # Read it again: another command may have ended before we had the lock.
    self.folder = folder_lib.Folder(self.study.folder)
    sample, description = self.sample, self.description
    self.folder.begin(
      {
        **description.settings,
        "checkpoint": self.policy.digest,
        "seed": self.study.seed,
        "sample_count": len(sample.frames),
        "data_cameras": list(sample.cameras.values()),
        "data": sample.digest(),
      },
      origins={**description.origins, "data": sample.dataset.address},
      versions=host.versions(),
      dataset={
        "joints": list(sample.dataset.robot.actions),
        "instructions": len(sample.dataset.instructions),
        "unread_cameras": list(sample.unread_cameras),
      },
    )
    if not self.folder.has(folder_lib.FRAMES):
      self._store_baseline()
    swap_all = self.swap(
      cameras=description.cameras, state=True, instruction=True
    )
    reference = functools.partial(self.comparison, group=folder_lib.REFERENCE)
    references = [
      reference(
        swap_all,
        label=folder_lib.SWAP_ALL,
        title="all inputs from another episode",
      )
    ]
    if np.prod(description.noise_shape):
      references.append(
        reference(
          "baseline",
          label=folder_lib.OTHER_NOISE,
          title="the same inputs with other noise",
        )
      )
    self.compare(references)

  def compare(self, comparisons: Sequence[Comparison]) -> None:
    """Stores each one's actions, under its digest."""
    missing = {
      name: comparison
      for comparison in comparisons
      if not self.folder.has(name := _file_name(comparison))
    }
    knockouts = [
      comparison
      for comparison in missing.values()
      if comparison.group == folder_lib.KNOCKOUTS
      and comparison.condition.is_only_knockout
    ]
    for first in range(0, len(knockouts), _KNOCKOUTS_AT_ONCE):
      _log.info("Knockouts: %d of %d are done.", first, len(knockouts))
      self._store_knockouts(knockouts[first : first + _KNOCKOUTS_AT_ONCE])
    for comparison in comparisons:
      if not self.folder.has(name := _file_name(comparison)):
        _log.info("%s, on %d frames.", comparison.label, len(comparison.rows))
        draw = int(comparison.label == folder_lib.OTHER_NOISE)
        queries = [
          self.query(row, comparison.condition, draw) for row in comparison.rows
        ]
        arrays = {"rows": comparison.rows, "actions": self._act(queries)}
        self.folder.write(name, arrays)
      about = {"file": name, "group": comparison.group}
      self.folder.list_condition(
        comparison.label, about | {"title": comparison.title}
      )

  def occlude(self) -> None:
    """Slides an occluder over each camera's image, in a few frames."""
    if self.folder.has(folder_lib.OCCLUDER):
      return
    cameras, side = self.description.cameras, changes.OCCLUDER_GRID
    occluders = [
      self._parse(changes.Occluder(*cell))
      for cell in itertools.product(cameras, range(side), range(side))
    ]
    views = range(len(self.sample.frames[:_VIEWS]))
    _log.info("An occluder, at %d places of each frame.", len(occluders))
    actions = self._act(
      [self.query(row, occluder) for row in views for occluder in occluders]
    )
    shape = (len(views), len(cameras), side * side, *actions.shape[1:])
    self.folder.write(folder_lib.OCCLUDER, {"actions": actions.reshape(shape)})

  def record_attention(self, settings: dict) -> None:
    """Stores each camera's share of attention, and a few frames' heatmaps.

    Args:
      settings: What `recording.Attention.resolve` returned.
    """
    description, frames = self.description, self.sample.frames
    assert description.patches is not None
    actor = acting.Actor(
      self.policy,
      self.study.policy_batch_size,
      attention_average=acting.AttentionAverage.from_settings(settings),
    )
    shares, heatmaps = {}, {}

    def listen(
      row: int, inputs: policy_lib.Inputs, weights: np.ndarray
    ) -> None:
      roles = recording.roles_of(actor, inputs)
      groups = [[role] for role in tokens.camera_roles(description.cameras)]
      groups += [[tokens.Role.INSTRUCTION]]
      members = np.stack([np.isin(roles, group) for group in groups], axis=1)
      shares[row] = weights @ members
      if row < _VIEWS:
        by_layer = recording.heatmaps(description, weights, roles)
        heatmaps[row] = by_layer[settings["layers"]].mean(axis=0)

    _log.info("Attention, on %d frames.", len(frames))
    baseline = self._parse("baseline")
    for first in range(0, len(frames), _QUERIES_AT_ONCE):
      rows = range(len(frames))[first:][:_QUERIES_AT_ONCE]
      actor.act(
        [
          self.query(row, baseline).replace(
            listener=functools.partial(listen, row)
          )
          for row in rows
        ]
      )
    actor.release()
    self.folder.write(
      folder_lib.ATTENTION,
      {
        "shares": [shares[row] for row in sorted(shares)],
        "heatmaps": [heatmaps[row] for row in sorted(heatmaps)],
        "edges": [
          description.patches.edges(frames[0].images[camera].shape, camera)
          for camera in description.cameras
        ],
        **{
          name: settings[name]
          for name in ("layers", "heads", "denoising_steps")
        },
      },
    )

  def query(
    self, row: int, condition: conditions.Condition, draw: int = 0
  ) -> querying.Query:
    """Returns the request for a frame. Each `draw` has its own noise."""
    frame = self.sample.frames[row]
    return querying.Query(frame, condition, self._noise_seed(row, draw))

  def facts(self) -> dict[str, Any]:
    """Returns what a probe's subfolder keeps of the manifest, after `begin`."""
    names = ("settings", "origins", "versions")
    return {name: self.folder.manifest[name] for name in names}

  def release(self) -> None:
    """Frees the weights, until they are needed again."""
    vars(self).pop("_screener", None)
    self.actor.release()
    self.policy.release()

  def _store_baseline(self) -> None:
    frames, baseline = self.sample.frames, self._parse("baseline")
    _log.info("The baseline, on %d frames.", len(frames))
    actions = self._act(
      [self.query(row, baseline) for row in range(len(frames))]
    )
    joints = self.sample.dataset.robot.action_width
    if actions.shape[-1] != joints:
      raise errors.UserError(
        f"The policy gives {actions.shape[-1]} action values, and the dataset "
        f"has {joints}. Use a checkpoint that was trained for this robot."
      )
    self.folder.write(
      folder_lib.VIEWS,
      {
        f"camera_{number}": [frame.images[camera] for frame in frames[:_VIEWS]]
        for number, camera in enumerate(self.description.cameras)
      },
    )
    self.folder.write(
      folder_lib.FRAMES,
      {
        "episode": [frame.episode for frame in frames],
        "step": [frame.step for frame in frames],
        "recorded": self.sample.recorded_actions(horizon=actions.shape[1]),
        "baseline": actions,
      },
    )

  def _store_knockouts(self, comparisons: Sequence[Comparison]) -> None:
    """Runs knockouts frame by frame, so that many can share one prefix."""
    knockouts = [comparison.condition.knockout for comparison in comparisons]
    by_frame = []
    for row, frame in enumerate(self.sample.frames):
      pairs = self._screener.chunks(
        self.actor.inputs(frame), self._noise_seed(row), knockouts
      )
      by_frame.append(
        [
          [self.policy.to_env(chunk, frame.state) for chunk in pair]
          for pair in pairs
        ]
      )
    # [knockouts, baseline or not, frames, horizon, values]
    by_knockout = _finite(np.moveaxis(np.array(by_frame), 0, 2))
    for comparison, (baseline, actions) in zip(
      comparisons, by_knockout, strict=True
    ):
      # Programs round differently, so each keeps the baseline that it gave.
      self.folder.write(
        _file_name(comparison),
        {"rows": comparison.rows, "actions": actions, "baseline": baseline},
      )

  @functools.cached_property
  def _screener(self) -> measuring.Screener:
    return measuring.Screener(self.policy, self.actor.batch_size)

  def _parse(self, spec: labels.Spec) -> conditions.Condition:
    return building.parse(spec, self.description.stack, self.resources)

  def _noise_seed(self, row: int, draw: int = 0) -> np.ndarray:
    episode, step = self.sample.dataset.place(self.sample.indices[row])
    return querying.noise_seed(
      self.study.seed, suite="data", task=draw, trial=episode, replan=step
    )

  def _act(self, queries: Sequence[querying.Query]) -> np.ndarray:
    chunks = []
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
      # Copies, since a query holds on to its changed images once it has run.
      some = [query.replace() for query in queries[first:][:_QUERIES_AT_ONCE]]
      chunks += self.actor.act(some)
    return _finite(np.stack(chunks))


def _file_name(comparison: Comparison) -> str:
  if comparison.label == folder_lib.OTHER_NOISE:
    return comparison.label
  return comparison.condition.digest


def _finite(actions: np.ndarray) -> np.ndarray:
  if not np.isfinite(actions).all():
    raise errors.UserError(
      "The policy gave NaN or infinity for a frame of this dataset. Check its "
      f"statistics, or try {errors.option('dtype')}=float32."
    )
  return actions
