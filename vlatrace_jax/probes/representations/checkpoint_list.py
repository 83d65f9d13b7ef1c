"""Finds the checkpoints, steps and banks that a CKA study names."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import os
import pathlib
import re
from typing import Any
import uuid

import jax

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax.conformance import encoders
from vlatrace_jax.models import opening
from vlatrace_jax.models import released
from vlatrace_jax.models import untrained
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.openvla import loading as openvla_loading
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import policies
from vlatrace_jax.plugins import problems
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import folder as folder_lib
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.system import files
from vlatrace_jax.system import hub

Checkpoint = folder_lib.Checkpoint

# openpi's and lerobot's `5000`, OFT's `RUN--5000_chkpt`, and `checkpoint-5000`.
_STEP = re.compile(r"(?:checkpoint-|.*--(?=\d+_chkpt))?(\d+)(?:_chkpt)?", re.A)
_LEROBOT_SUBFOLDER = "pretrained_model"
_NOT_WEIGHTS = ("train_state", "training_state")


def find(
  checkpoints: Sequence[files.PathLike],
  labels: Sequence[str] | None,
  known: Mapping[str, Mapping[str, Any]],
  typed: Mapping[str, Any],
) -> list[Checkpoint]:
  """Finds a study's checkpoints, without opening any.

  Args:
    checkpoints: Checkpoints, banks, and at most one training run.
    labels: A name for each. By default as much of its path as tells it apart.
    known: What the study's folder holds, by address.
    typed: `dtype`, `tokenizer` and `base_checkpoint`, for all of them. Each
      is None if it was left out.

  Returns:
    The checkpoints in order. A run gives its steps, deleted ones included.
  """
  stored = next(
    (entry.get("dtype") for entry in reversed([*known.values()])), None
  )
  dtype = typed.get("dtype") or stored
  if dtype is None and all(map(tiny_folder.find, checkpoints)):
    dtype = "float32"  # As in their rollouts, on any device.
  arguments = {**typed, "dtype": precision.choose(dtype)}
  names = [os.fspath(checkpoint) for checkpoint in checkpoints]
  if len(names) == 1:
    names = _stages(names[0]) or names
  labels = labels or _shortened(names)
  if len(labels) != len(names):
    raise errors.UserError(
      f"{errors.option('labels')} has {len(labels)} names for {len(names)} "
      f"checkpoints: {', '.join(names)}."
    )
  found = []
  own = [
    name
    for name in checkpoints
    # A step that the study knows may have been deleted since.
    if factories.is_factory(name) and os.path.abspath(name) not in known
  ]
  for name, label in zip(names, labels, strict=True):
    if name in own:
      # Beside checkpoints of ours, the flags are meant for those.
      given = typed if len(own) == len(names) else {}
      found.append(_user_checkpoint(label, name, given))
      continue
    address = address_of(name)
    steps = _steps(address, known)
    found += [
      dataclasses.replace(
        _checkpoint(f"step {step}", path, known, arguments),
        run=address,
        step=step,
      )
      for step, path in sorted(steps.items())
    ] or [_checkpoint(label, address, known, arguments)]
  if len({checkpoint.run for checkpoint in found if checkpoint.run}) > 1:
    raise errors.UserError(
      f"{errors.option('checkpoint')} names two training runs. Give each a "
      "study of its own, or name single steps."
    )
  if len({checkpoint.label for checkpoint in found}) != len(found):
    raise errors.UserError(
      f"Name each checkpoint once, with its own label: {', '.join(labels)}."
    )
  return found


def untrained_like(checkpoints: Sequence[Checkpoint], seed: int) -> Checkpoint:
  """Returns a network with the last checkpoint's shape and random weights."""
  last, option = checkpoints[-1], errors.option("controls")
  if any(
    checkpoint.label == folder_lib.UNTRAINED for checkpoint in checkpoints
  ):
    raise errors.UserError(
      f"{option} adds a checkpoint called {folder_lib.UNTRAINED}. Give yours "
      f"another name in {errors.option('labels')}."
    )
  if last.open is None or factories.is_factory(last.address):
    raise errors.UserError(
      f"{option} needs the network of {last.label}, which is a bank, is "
      "deleted or is your own. Put a checkpoint of a built-in family last, or "
      "add one with random weights yourself."
    )
  open_last: Any = last.open
  return Checkpoint(
    label=folder_lib.UNTRAINED,
    address=f"random weights of seed {seed} in the shape of {last.address}",
    signature=last.signature,
    open=lambda: untrained.like(open_last(), seed),
  )


def is_small(checkpoint: Checkpoint) -> bool:
  """Returns whether a checkpoint is a model of the tabletop."""
  return not checkpoint.is_bank and bool(tiny_folder.find(checkpoint.address))


def _stages(name: str) -> list[str]:
  """Returns the stages of a small model, if all of it was named."""
  if name in tiny_folder.BUILT_IN:
    return [f"{name}/{stage}" for stage in tiny_folder.STAGES]
  stages = [os.path.join(name, stage) for stage in tiny_folder.STAGES]
  return [
    stage
    for stage in stages
    if pathlib.Path(stage, tiny_folder.CARD).expanduser().exists()
  ]


def _shortened(names: Sequence[str]) -> list[str]:
  parts = [name.rstrip("/").split("/") for name in names]
  for count in range(1, max(map(len, parts)) + 1):
    ends = ["/".join(path[-count:]) for path in parts]
    vague = any(
      re.fullmatch(rf"c?\d+|params|{_LEROBOT_SUBFOLDER}", end) for end in ends
    )
    if len(set(ends)) == len(ends) and not vague:
      break
  return ends


def saved_steps(run: str) -> dict[int, str]:
  """Returns the address of each step, or nothing if this is no training run."""
  if released.SUITE in os.fspath(released.address(run)):
    return {}
  return _steps(address_of(run), known={})


def address_of(name: str) -> str:
  """Returns one spelling for a checkpoint, wherever the command is run."""
  address = os.fspath(released.address(name))
  if released.SUITE in address:
    raise errors.UserError(
      f"{errors.option('checkpoint')}={name} is one checkpoint for each suite. "
      f"Name one, such as {released.spellings(address, 'libero_10')[0]}."
    )
  if address.partition("/")[0] in tiny_folder.BUILT_IN:
    tiny_folder.find(address)  # Refuses an unknown stage.
    return address
  if gcs.is_address(address) or hub.is_id(address):
    return address.rstrip("/")
  return str(files.user_path("checkpoint", address))


def _steps(run: str, known: Mapping[str, Mapping[str, Any]]) -> dict[int, str]:
  """Returns the address of each step, or nothing if this is no training run."""
  steps = {
    entry["step"]: name for name, entry in known.items() if entry["run"] == run
  }
  home, names = run, []
  if gcs.is_address(run) and run not in known and not run.endswith(".npz"):
    bucket, path = gcs.split(run)
    names = bucket.children(path)
  elif os.path.isabs(run) and os.path.isdir(run):
    if os.path.isdir(f"{run}/checkpoints"):  # As lerobot has them.
      home = f"{run}/checkpoints"
    names = sorted(child.name for child in os.scandir(home) if child.is_dir())
  if "params" in names or os.path.exists(f"{run}/config.json"):
    return {}
  listed: dict[int, str] = {}
  for name in names:
    if match := _STEP.fullmatch(name):
      inner = f"{home}/{name}/{_LEROBOT_SUBFOLDER}"
      address = inner if os.path.isdir(inner) else f"{home}/{name}"
      if listed.setdefault(int(match[1]), address) != address:
        raise errors.UserError(
          f"{home} holds step {match[1]} of two runs. Name the steps of one, "
          "or link them into a folder of their own."
        )
  if gcs.is_address(run):  # Only a listing tells that these are gone.
    steps = {step: f"{address}/" for step, address in steps.items()}
  return steps | listed


def _checkpoint(
  label: str,
  address: str,
  known: Mapping[str, Mapping[str, Any]],
  arguments: Mapping[str, Any],
) -> Checkpoint:
  path = pathlib.Path(address)
  if address.endswith("/") or (path.is_absolute() and not path.exists()):
    if address.rstrip("/") not in known:
      raise errors.UserError(
        f"{errors.option('checkpoint')}={address} does not exist."
      )
    return Checkpoint(label, address.rstrip("/"))
  if path.is_absolute() and banks.is_bank(path):
    banks.read(path)
    return Checkpoint(label, address, is_bank=True)
  unmerged = (path / openvla_loading.ADAPTER).is_dir()
  if not unmerged or tensors.has_shards(path):
    arguments = {**arguments, "base_checkpoint": None}
  signature = _signature(tiny_folder.find(address) or address, arguments)
  opener = functools.partial(_open, address, arguments)
  return Checkpoint(label, address, signature, opener)


def _open(address: str, arguments: Mapping[str, Any]) -> policy.Encoder:
  if factories.is_factory(address):  # Only a manifest can have put it here.
    raise errors.UserError(
      f"The study lists {address} as a training step, and it is no folder. "
      f"Restore its manifest, or choose another {errors.option('output_dir')}."
    )
  return opening.open_policy(address, arguments, encode_only=True)


def _user_checkpoint(
  label: str, name: str, arguments: Mapping[str, Any]
) -> Checkpoint:
  # No file tells whether its weights have changed, so it is always opened.
  opener = functools.partial(_open_own, name, arguments)
  return Checkpoint(label, name, uuid.uuid4().hex, opener)


def _open_own(name: str, arguments: Mapping[str, Any]) -> policy.Encoder:
  model = opening.open_policy(name, arguments)
  if policies.is_built_in(model):
    return model
  if not isinstance(
    model, policies.UserPolicy
  ):  # Statistics play no part in CKA.
    model = policies.UserPolicy(model.inner, name, {})
  problems.refuse(encoders.faults(model))
  leaves = jax.tree.leaves(model.weights)
  halved = any(getattr(leaf, "itemsize", 4) == 2 for leaf in leaves)
  usual = {"dtype": precision.DTYPES[halved], "tokenizer": ""}
  model.description = dataclasses.replace(
    model.description, settings=usual | dict(model.description.settings)
  )
  return model


def _signature(place: files.PathLike, arguments: Mapping[str, Any]) -> str:
  """Digests local files' sizes and times. A remote address is taken as is."""
  facts: list[Any] = []
  for named in (place, *arguments.values()):
    facts.append(str(named))
    path = pathlib.Path(str(named)).expanduser()
    found = [path] if path.is_file() else []
    for folder, folders, names in os.walk(path, followlinks=True):
      folders[:] = sorted(set(folders) - set(_NOT_WEIGHTS))
      found += [pathlib.Path(folder, name) for name in sorted(names)]
    facts += [
      (str(file), file.stat().st_size, file.stat().st_mtime_ns)
      for file in found
      if file.exists()
    ]
  return samples.digest(repr(facts).encode())
