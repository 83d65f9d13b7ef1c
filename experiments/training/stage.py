"""Trains one stage to its end, saving as it goes."""

import dataclasses
import logging
import math
import pathlib
import time
from typing import Any
import zlib

import jax
import numpy as np
import orbax.checkpoint as ocp

from vlatrace_jax import errors
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.experiments.training import learner as learner_lib
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.tiny import family as family_lib
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.system import host

_SECONDS_PER_CALL, _SECONDS_PER_REPORT, _SECONDS_PER_SAVE = 3, 10, 60

_log = logging.getLogger(__name__)


def unfinished(folder: pathlib.Path, stage: str) -> pathlib.Path:
  """Returns where Orbax keeps a stage of a run while it trains."""
  return folder / f"{stage}.unfinished"


@dataclasses.dataclass(frozen=True)
class StageTrainer:
  """One stage of a run.

  Attributes:
    name: `c0`, `c1` or `c2`.
    settings: The run's.
    data: Its network and its examples.
    folder: The run's folder.
  """

  name: str
  settings: settings_lib.Settings
  data: datasets.StageData
  folder: pathlib.Path

  def train(self, source: pathlib.Path | None) -> None:
    """Trains from the last save or else from `source`, and publishes."""
    settings = self.settings
    steps = settings.steps_of(self.name)
    learner = learner_lib.Learner(
      self.data.family,
      head_sizes=self.data.dataset.head_sizes,
      steps=steps,
      batch_size=settings.batch_size,
      key=jax.random.fold_in(
        jax.random.key(settings.seed), zlib.crc32(self.name.encode())
      ),
      planted_layer=settings.planted_layer if self.name == "c2" else None,
    )
    state = learner.start(self._first_weights(source))
    options = ocp.CheckpointManagerOptions(
      max_to_keep=1, cleanup_tmp_directories=True
    )
    saves = unfinished(self.folder, self.name)
    with ocp.CheckpointManager(saves, options=options) as manager:
      step, spent = manager.latest_step() or 0, {"seconds": 0.0, "loss": 0.0}
      if step:
        _log.info("%s: resuming at step %d.", self.name, step)
        wanted = ocp.args.StandardRestore({"state": state, "spent": spent})
        saved = manager.restore(step, args=wanted)
        state, spent = saved["state"], saved["spent"]
      dataset = jax.device_put(self.data.dataset)
      _log.info("%s: %d examples.", self.name, len(dataset.prompts.rows))
      run = learner.run.lower(state, dataset, 0, 0).compile()
      stride = 1
      reported = saved_at = time.monotonic()
      while step < steps:
        end, started = min(step + stride, steps), time.monotonic()
        state, loss = run(state, dataset, step, end)
        if not math.isfinite(loss):
          raise errors.UserError(
            f"{self.name} diverged before step {end}. Try another --seed or a "
            "larger --batch_size, in another --output_dir."
          )
        now = time.monotonic()
        stride = max(1, int((end - step) * _SECONDS_PER_CALL / (now - started)))
        step = end
        spent = {
          "seconds": float(spent["seconds"]) + now - started,
          "loss": float(loss),
        }
        if now - reported > _SECONDS_PER_REPORT or step == steps:
          _log.info(
            "%s: step %d of %d, loss %.4f", self.name, step, steps, loss
          )
          reported = now
        if now - saved_at > _SECONDS_PER_SAVE and step < steps:
          tree = {"state": state, "spent": spent}
          manager.save(step, args=ocp.args.StandardSave(tree))
          saved_at = now
    tiny_folder.write(
      self.folder / self.name,
      self._card(len(dataset.prompts.rows), spent),
      learner.of_network(state.weights),
      (self.folder / tiny_folder.TOKENIZER).read_bytes(),
    )

  def _first_weights(self, source: pathlib.Path | None) -> family_lib.Weights:
    """Returns the earlier stage's weights, and new ones for what it lacks."""
    weights = tiny_folder.Stage(source).weights if source else {}
    names = named_weights.of(self.data.family.skeleton())
    if any(
      weights[name].shape != names[name].shape
      for name in names.keys() & weights.keys()
    ):
      raise errors.UserError(
        f"{source} has other sizes than this release trains. Leave out "
        "--checkpoint."
      )
    if names.keys() - weights.keys():
      weights = self.data.family.initial_weights(self.settings.seed) | weights
    return {name: np.asarray(weights[name], np.float32) for name in names}

  def _card(self, examples: int, spent: dict[str, Any]) -> dict[str, Any]:
    return {
      "family": self.settings.family,
      **self.data.card,
      "training": {
        "stage": self.name,
        "settings": dataclasses.asdict(self.settings),
        "examples": examples,
        "last_loss": round(spent["loss"], 5),
        "seconds": round(spent["seconds"], 1),
        "device": jax.local_devices()[0].device_kind,
        "versions": host.versions(),
      },
    }
