"""Takes a model through its stages, in a folder that can be resumed."""

from collections.abc import Callable
from concurrent import futures
import contextlib
import dataclasses
import functools
import json
import logging
import pathlib
import shutil
import threading
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.experiments.training import libero_data
from vlatrace_jax.experiments.training import settings as settings_lib
from vlatrace_jax.experiments.training import stage as stage_lib
from vlatrace_jax.experiments.training import tabletop_data
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.system import files

__all__ = ["Settings", "train"]

Settings = settings_lib.Settings

# Version 2 added `environment`.
_FORMAT_VERSION = 2
_RECORD = "training.json"

_log = logging.getLogger(__name__)


def train(settings: Settings, output_dir: files.PathLike) -> pathlib.Path:
  """Trains the stages that a folder lacks, each from the one before.

  Args:
    settings: What to train. A folder keeps to those that it began with.
    output_dir: Gets a checkpoint for each stage, such as `c2/`.

  Returns:
    The last stage's folder.
  """
  folder = files.user_path("output_dir", output_dir)
  if settings.family not in tiny_folder.FAMILIES:
    raise errors.unknown("family", settings.family, tiny_folder.FAMILIES)
  family_type = tiny_folder.FAMILIES[settings.family]
  if settings.planted_layer is not None:
    family_type.check_plant(settings.planted_layer)
  source, digest = _find_source(settings)
  stop = threading.Event()
  environment: datasets.Environment
  if settings.environment == "libero":
    environment = libero_data.Environment(settings, folder)
  else:
    environment = tabletop_data.Environment(settings, folder, stop)
  with files.locked("output_dir", folder), contextlib.ExitStack() as stack:
    _check_settings(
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
          scratch.write_bytes(
            family_type.fit_tokenizer(environment.sentences())
          )
        else:
          shutil.copyfile(source / tokenizer.name, scratch)
    sources = [source, *(folder / name for name in settings.stages[:-1])]
    starts_from = dict(zip(settings.stages, sources, strict=True))
    loaders: dict[str, Callable[[], datasets.StageData]] = {
      name: functools.partial(environment.load, name, starts_from[name])
      for name in settings.stages
      if not (folder / name / tiny_folder.CARD).exists()
    }
    if environment.records_ahead:
      # The CPU records the next stage while the device trains on this one.
      pool = stack.enter_context(futures.ThreadPoolExecutor(1))
      stack.callback(stop.set)
      loaders = {
        name: pool.submit(load).result for name, load in loaders.items()
      }
    for name in settings.stages:
      if name in loaders:
        _log.info("%s: recording demonstrations.", name)
        stage_lib.StageTrainer(
          name=name, settings=settings, data=loaders.pop(name)(), folder=folder
        ).train(starts_from[name])
      shutil.rmtree(stage_lib.unfinished(folder, name), ignore_errors=True)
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
  if stage.environment != settings.environment:
    raise errors.UserError(
      f"--checkpoint={settings.checkpoint} was trained in another environment; "
      f"add --environment={stage.environment}."
    )
  drives_episodes = (
    settings.environment == "libero" and settings.stages[0] == "c2"
  )
  if drives_episodes and not stage.card["sizes"]["expert_width"]:
    raise errors.UserError(
      f"--checkpoint={settings.checkpoint} cannot act, and in LIBERO c2 "
      "learns from the errors of the stage before it. Use --stages=c1,c2."
    )
  return source, stage.digest


def _check_settings(folder: pathlib.Path, wanted: dict[str, Any]) -> None:
  """Records a new folder's settings, and refuses others for an old one."""
  file = folder / _RECORD
  text = json.dumps({"format_version": _FORMAT_VERSION, **wanted}, indent=1)
  if not file.exists():
    if others := [path.name for path in folder.glob("[!.]*")]:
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
  if stored.get("format_version") == 1:
    stored |= {"format_version": _FORMAT_VERSION, "environment": "tabletop"}
  if stored.get("format_version") != _FORMAT_VERSION:
    raise errors.UserError(
      f"{file} is of a later release. Upgrade vlatrace-jax."
    )
  if changes := errors.changed_flags(stored, json.loads(text)):
    raise errors.UserError(
      f"{folder} was trained otherwise: {changes}. Restore that, or choose "
      "another --output_dir."
    )
