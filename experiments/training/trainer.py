"""Takes a model through its stages, in a folder that can be resumed."""

from concurrent import futures
import contextlib
import dataclasses
import json
import pathlib
import shutil
import threading
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.experiments.training import stage as stage_lib
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.system import files

__all__ = ["Settings", "train"]

Settings = settings_lib.Settings

_FORMAT_VERSION = 1
_RECORD = "training.json"


def train(settings: Settings, output_dir: files.PathLike) -> pathlib.Path:
  """Trains the stages that a folder lacks, each from the one before.

  Args:
    settings: What to train. A folder keeps to those that it began with.
    output_dir: Gets a checkpoint for each stage, such as `c2/`.

  Returns:
    The last stage's folder.
  """
  folder = files.user_path("--output_dir", output_dir)
  if settings.family not in tiny_folder.FAMILIES:
    raise errors.unknown("family", settings.family, tiny_folder.FAMILIES)
  kind = tiny_folder.FAMILIES[settings.family]
  if settings.planted_layer is not None:
    kind.check_plant(settings.planted_layer)
  source, digest = _find_source(settings)
  with files.locked("--output_dir", folder), contextlib.ExitStack() as stack:
    _keep_to(
      folder,
      dataclasses.asdict(settings)
      | {
        "steps": [settings.steps_of(stage) for stage in settings.stages],
        "checkpoint": digest,
      },
    )
    tokenizer = folder / tiny_folder.TOKENIZER
    if not tokenizer.exists():
      with files.replacing(tokenizer) as scratch:
        if source is None:
          scratch.write_bytes(kind.fit_tokenizer(datasets.sentences()))
        else:
          shutil.copyfile(source / tokenizer.name, scratch)
    stages = [
      stage_lib.Stage(
        name, settings, kind(kind.sizes(acts=name != "c0"), tokenizer), folder
      )
      for name in settings.stages
    ]
    # The CPU records the next stage's lesson while the device learns this one.
    pool = stack.enter_context(futures.ThreadPoolExecutor(1))
    stop = threading.Event()
    stack.callback(stop.set)
    coming = {
      stage.name: pool.submit(
        datasets.prepare, stage.family, stage.name, settings, stop
      )
      for stage in stages
      if not (folder / stage.name / tiny_folder.CARD).exists()
    }
    for stage in stages:
      if stage.name in coming:
        stage.train(source, coming.pop(stage.name).result)
      shutil.rmtree(stage.saves, ignore_errors=True)
      source = folder / stage.name
  return folder / settings.stages[-1]


def _find_source(settings: Settings) -> tuple[pathlib.Path | None, str | None]:
  """Returns the folder and the digest of the checkpoint to start from."""
  if settings.checkpoint is None:
    return None, None
  source = tiny_folder.find(settings.checkpoint)
  if source is None:
    raise errors.UserError(
      f"--checkpoint={settings.checkpoint} is no small model. Name a folder "
      f"of `vlatrace train`, or a stage such as {settings.family}-tiny/c1."
    )
  stage = tiny_folder.Stage(source)
  if stage.card["family"] != settings.family:
    raise errors.UserError(
      f"--checkpoint={settings.checkpoint} is of another family; add "
      f"--family={stage.card['family']}."
    )
  return source, stage.digest


def _keep_to(folder: pathlib.Path, wanted: dict[str, Any]) -> None:
  """Records a new folder's settings, and refuses others for an old one."""
  file = folder / _RECORD
  text = json.dumps({"format_version": _FORMAT_VERSION, **wanted}, indent=1)
  if not file.exists():
    if others := [p.name for p in folder.iterdir() if p.name[0] != "."]:
      raise errors.UserError(
        f"{folder} holds {min(others)} but no {_RECORD}, so it is no training "
        "run of ours. Choose another --output_dir."
      )
    files.write_text(file, text + "\n")
  try:
    stored = dict(json.loads(file.read_bytes()))
  except (TypeError, ValueError) as error:
    raise errors.UserError(
      f"{file} is damaged ({error}). Restore it, or choose another "
      "--output_dir."
    ) from None
  if stored.get("format_version") != _FORMAT_VERSION:
    raise errors.UserError(
      f"{file} is of a later release. Upgrade vlatrace-jax."
    )
  if changes := errors.changed_flags(stored, json.loads(text)):
    raise errors.UserError(
      f"{folder} was trained otherwise: {changes}. Restore that, or choose "
      "another --output_dir."
    )
