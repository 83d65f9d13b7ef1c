"""Finds out what kind of checkpoint a user has named, and opens it."""

from collections.abc import Mapping
import dataclasses
import os
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models import released
from vlatrace_jax.models import vlms
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.openvla import loading as openvla_loading
from vlatrace_jax.models.pi05 import lerobot_loading
from vlatrace_jax.models.pi05 import loading as openpi_loading
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.models.xvla import loading as xvla_loading
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import policies
from vlatrace_jax.system import files

# By `type` in lerobot's configs, and `model_type` in those of `transformers`.
_OPENERS = {
  "pi05": lerobot_loading.open_policy,
  "openvla": openvla_loading.open_policy,
  "xvla": xvla_loading.open_policy,
  "paligemma": vlms.open_paligemma,
  "prismatic-vlms": vlms.open_prismatic,
  "florence2": xvla_loading.open_florence,
}
_OTHERS = {"pi0": "π0", "pi0_fast": "π0-FAST", "pi0fast": "π0-FAST"}


@dataclasses.dataclass(frozen=True)
class OneForEachSuite:
  """A `policy.PerSuiteCheckpoint`, whose name has `{suite}` in it."""

  pattern: str
  arguments: Mapping[str, Any]

  def for_suite(self, suite: str) -> policy.Policy:
    """Opens a suite's checkpoint, without reading its weights."""
    spellings = released.spellings(self.pattern, suite)
    here = [it for it in spellings if os.path.exists(os.path.expanduser(it))]
    opened = open_policy((here or spellings)[0], self.arguments)
    return policy.for_suite(opened, suite)


def open_policy(
  checkpoint: files.PathLike,
  arguments: Mapping[str, Any],
  *,
  encode_only: bool = False,
) -> Any:
  """See `models.load`. An argument that was left out is None."""
  checkpoint = released.address(checkpoint)
  text = os.fspath(checkpoint)
  chosen = {name: it for name, it in arguments.items() if it is not None}
  if factories.is_factory(checkpoint):
    made = factories.call("--checkpoint", text, chosen)
    return policies.complete(made, text, chosen)
  dtype = precision.choose(chosen.pop("dtype", None))
  if released.SUITE in text:
    return OneForEachSuite(text, arguments)
  options = options_lib.Options(
    text, dtype, chosen, released.rates(text), encode_only
  )
  if folder := tiny_folder.find(checkpoint):
    return tiny_folder.Stage(folder).open_policy(options)
  if text.endswith(".npz"):
    return vlms.open_paligemma_npz(checkpoint, options)
  if not gcs.is_address(checkpoint):
    place = places.find(checkpoint)
    if kind := _kind(place.folder):
      return _OPENERS[kind](place, options)
    checkpoint = place.fetch("*")
  return openpi_loading.open_policy(checkpoint, options)


def default_suites(checkpoint: files.PathLike | None) -> tuple[str, ...]:
  """Returns the suites that a checkpoint was made for, downloading nothing."""
  folder = tiny_folder.find(checkpoint or models.DEFAULT)
  return tiny_folder.Stage(folder).suites if folder else ()


def _kind(folder: pathlib.Path) -> str | None:
  """Returns a key of `_OPENERS`, or None for openpi, which names no family."""
  if not (folder / "config.json").exists():
    return "openvla" if (folder / openvla_loading.ADAPTER).is_dir() else None
  settings = tensors.read_json(folder / "config.json")
  kind = str(settings.get("type") or settings.get("model_type") or "")
  if "llm_backbone_id" in str(settings.get("model")):
    return "prismatic-vlms"
  if kind and kind not in _OPENERS:
    raise errors.UserError(
      f"{folder} holds a model of the kind {_OTHERS.get(kind, kind)}, which "
      "cannot be run. The families are π0.5, OpenVLA, OpenVLA-OFT and X-VLA, "
      "with PaliGemma, Prismatic and Florence-2."
    )
  return kind or None
