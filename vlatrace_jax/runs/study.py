"""`Study`: a run as plain data, which a command fills from its flags."""

from collections.abc import Mapping, Sequence
import dataclasses
import json
import numbers
import os
import pathlib
from typing import Any, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import shards
from vlatrace_jax.system import files
from vlatrace_jax.system import limits

_LISTS = ("suites", "conditions", "windows", "heads", "tasks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
  """What to run, and where to keep it.

  Making one refuses all that is wrong for any policy and suite, and opens
  nothing. `sweep.run` explains the fields that it takes as arguments.

  Attributes:
    checkpoint: As for `models.load`. None stands for the default model, or for
      a policy that was passed as an object.
    checkpoint_options: Other arguments of `models.load`, if they were given.
    second_checkpoint: The one that runs second passes.
    suites: As for `envs.load`. If there are none, a probe chooses them.
    env_seed: Which set of starts. By default the family's.
    suite_options: Other arguments of `envs.load`, such as `libero_root`.
    conditions: If None, a probe chooses them.
  """

  output_dir: files.PathLike
  checkpoint: str | None = None
  checkpoint_options: Mapping[str, Any] = dataclasses.field(
    default_factory=dict
  )
  second_checkpoint: str | None = None
  suites: Sequence[str] = ()
  env_seed: int | None = None
  suite_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  conditions: Sequence[labels_lib.Spec] | None = None
  windows: Sequence[str | int] = ("all",)
  heads: Sequence[str | int] = ("all",)
  controls: bool = False
  tasks: Sequence[int] | None = None
  trials: int = 20
  stop_early: float | None = None
  max_steps: int | None = None
  seed: int = 0
  physics: str = "auto"
  renderer: str | None = None
  edits: files.PathLike | None = None
  labels: files.PathLike | None = None
  attention: recording.Attention | None = None
  videos: int = 0
  trajectories: bool = True
  batch_size: int | None = None
  policy_batch_size: int | None = None
  shard: str | None = None
  flags: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

  def __post_init__(self) -> None:
    conditions = ["baseline"] if self.conditions is None else self.conditions
    labels_lib.check(conditions, self.windows, self.heads)
    errors.check_switch("controls", self.controls)
    errors.check_switch("trajectories", self.trajectories)
    limits.check("trials", self.trials)
    _check_margin(self.stop_early)
    errors.check_count("seed", self.seed, least=0, most=2**32 - 1)
    errors.check_count("videos", self.videos, least=0)
    for name in ("max_steps", "batch_size", "policy_batch_size"):
      if getattr(self, name) is not None:
        limits.check(name, getattr(self, name))
    shards.Shard.parse(self.shard)
    files.user_path("output_dir", self.output_dir)
    for name in _LISTS:  # Copied, so that the caller cannot change them later.
      if getattr(self, name) is not None:
        object.__setattr__(self, name, tuple(getattr(self, name)))

  @property
  def folder(self) -> pathlib.Path:
    """The absolute path of `output_dir`."""
    return files.user_path("output_dir", self.output_dir)

  @property
  def own_shard(self) -> shards.Shard:
    """The share of the episodes that this process runs."""
    return shards.Shard.parse(self.shard).of_this_process()

  def replace(self, **changes: Any) -> Self:
    """Returns a copy with some fields changed."""
    return dataclasses.replace(self, **changes)

  def to_json(self) -> str:
    """Serializes it. A condition that is a Python object cannot be."""
    return json.dumps(vars(self), default=_plain)

  @classmethod
  def from_json(cls, text: str) -> Self:
    """Reads what `to_json` wrote."""
    fields = json.loads(text)
    if attention := fields.get("attention"):
      for name, value in attention.items():
        attention[name] = tuple(value) if isinstance(value, list) else value
      fields["attention"] = recording.Attention(**attention)
    return cls(**fields)


def _check_margin(points: Any) -> None:
  if points is None:
    return
  is_number = isinstance(points, numbers.Real) and not isinstance(points, bool)
  if not (is_number and 0 < points < 100):
    raise errors.UserError(
      f"{errors.option('stop_early')}={points!r} is not valid. Give the drop "
      "in success that is too small to matter, in points between 0 and 100, "
      "such as 10."
    )


def _plain(value: Any) -> Any:
  if isinstance(value, os.PathLike):
    return os.fspath(value)
  if isinstance(value, np.generic | np.ndarray | range):
    return np.asarray(value).tolist()
  if isinstance(value, recording.Attention):
    return vars(value)
  raise errors.UserError(
    f"{value!r} cannot be saved in a study. Name a condition by its label."
  )
