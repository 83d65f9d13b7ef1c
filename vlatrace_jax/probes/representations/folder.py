"""A CKA study's folder: which checkpoint each bank is of, and filling them."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import json
import logging
import pathlib
import time
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import pooling
from vlatrace_jax.probes.representations import samples as samples_lib
from vlatrace_jax.runtime import batching
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.system import host
from vlatrace_jax.system import names

FORMAT_VERSION = 1
PROBE = "cka"
BANKS = "banks"
# The label of the network with random weights that `--controls` adds.
UNTRAINED = "untrained"

# A key of the manifest. A study without it shortened the names of its sets.
_AS_TYPED = "set_names_as_typed"
_SECONDS_BETWEEN_SAVES = 60
_BATCHES_AT_ONCE = 8
# A bank is in memory as it was read, as it is stacked, and as it is compared.
_COPIES_OF_A_BANK = 3

_log = logging.getLogger(__name__)

Sets = Mapping[str, Sequence[samples_lib.Sample]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
  """A checkpoint of a study.

  Attributes:
    label: Its name in results.
    address: Where it is, or was.
    signature: Changes if its files do, and needs no weights to be read.
    open: Opens it. None if it has been deleted, or is a bank.
    is_bank: Whether `address` is a bank's file.
    run: The training run that it is a step of, if any.
    step: That step.
  """

  label: str
  address: str
  signature: str = ""
  open: Callable[[], policy.Encoder] | None = None
  is_bank: bool = False
  run: str | None = None
  step: int | None = None


class Folder:
  """A study's folder, which may not exist yet.

  Attributes:
    path: Where it is.
    manifest: Its JSON file. `docs/representations.md` explains the fields.
  """

  def __init__(self, path: pathlib.Path):
    self._folder = folder_lib.open_folder(
      path, PROBE, FORMAT_VERSION, fields=("checkpoints", "outputs")
    )
    self.path, self.manifest = path, self._folder.manifest
    if self._folder.is_new:
      self.manifest |= {"checkpoints": {}, "outputs": [], _AS_TYPED: True}

  def save(self) -> None:
    """Replaces the manifest atomically."""
    self._folder.save()

  def bank_file(self, checkpoint: Checkpoint, sample_set: str) -> pathlib.Path:
    """Returns where a checkpoint's bank is, or will be."""
    if checkpoint.is_bank:
      return pathlib.Path(checkpoint.address)
    stem = self.manifest["checkpoints"][checkpoint.address]["bank"]
    return self._banks_of(sample_set) / f"{stem}.npz"

  def name_of_set(self, source: pathlib.Path) -> str:
    """Returns what the samples of a file or folder are called in this study."""
    typed = source.name if source.is_dir() else source.stem
    shortened = names.slug(source.stem)
    if (
      self.manifest.get(_AS_TYPED)
      or self._banks_of(typed).is_dir()
      or not self._banks_of(shortened).is_dir()
    ):
      return typed
    _log.warning("%s stays %s, as this folder began.", typed, shortened)
    return shortened

  def _banks_of(self, sample_set: str) -> pathlib.Path:
    return self.path / BANKS / names.file_name(sample_set)

  def fill(
    self, checkpoint: Checkpoint, sets: Sets, batch_size: int | None
  ) -> None:
    """Pools whichever samples a checkpoint's banks lack."""
    if checkpoint.open is None:
      return
    known = self.manifest["checkpoints"].get(checkpoint.address, {})
    if known.get("signature") == checkpoint.signature and not any(
      self._missing(checkpoint, name, sets[name])[1] for name in sets
    ):
      known |= {
        "run": checkpoint.run or known["run"],
        "step": _step(checkpoint, known),
      }
      _log.info("%s: its banks are complete.", checkpoint.label)
      return
    model = checkpoint.open()
    most = max(map(len, sets.values()))
    pooler = pooling.Pooler(model, batching.at_most(batch_size, most))
    try:
      self._add_to_manifest(checkpoint, model)
      for name, samples in sets.items():
        self._pool(checkpoint, pooler, name, samples)
    finally:
      pooler.release()

  def _add_to_manifest(
    self, checkpoint: Checkpoint, model: policy.Encoder
  ) -> None:
    """Names a checkpoint's banks after all that decides their states."""
    description, entries = model.description, self.manifest["checkpoints"]
    identity = {
      "family": description.family,
      "digest": model.digest,
      **{name: description.settings[name] for name in ("dtype", "tokenizer")},
    }
    digest = samples_lib.digest(json.dumps(identity).encode())[:10]
    # The same weights under another path share their bank.
    twins = [
      entry["bank"]
      for entry in entries.values()
      if entry["bank"].endswith(digest)
    ]
    known = entries.get(checkpoint.address, {})
    entries[checkpoint.address] = {
      **identity,
      "bank": twins[0] if twins else f"{names.slug(checkpoint.label)}-{digest}",
      "signature": checkpoint.signature,
      "run": checkpoint.run or known.get("run"),
      "step": _step(checkpoint, known),
    }
    self.save()

  def _missing(
    self,
    checkpoint: Checkpoint,
    name: str,
    samples: Sequence[samples_lib.Sample],
  ) -> tuple[banks.Bank | None, list[samples_lib.Sample]]:
    file = self.bank_file(checkpoint, name)
    bank = banks.read(file) if file.exists() else None
    held = bank.of_each("sample_digests") if bank else {}
    return bank, [
      sample for sample in samples if held.get(sample.id) != sample.digest
    ]

  def _pool(
    self,
    checkpoint: Checkpoint,
    pooler: pooling.Pooler,
    name: str,
    samples: Sequence[samples_lib.Sample],
  ) -> None:
    bank, missing = self._missing(checkpoint, name, samples)
    entry = self.manifest["checkpoints"][checkpoint.address]
    about = {
      "checkpoint_name": checkpoint.label,
      "model_path": checkpoint.address,
      **{key: entry[key] for key in ("family", "digest", "dtype", "tokenizer")},
    }
    _log.info(
      "%s: pooling %d samples of %s.", checkpoint.label, len(missing), name
    )
    saved, size = time.monotonic(), _BATCHES_AT_ONCE * pooler.batch_size
    unsaved = []
    for first in range(0, len(missing), size):
      unsaved.append(pooler(missing[first : first + size]))
      if first == 0:
        _check_memory(name, len(samples), unsaved[0])
      last = first + size >= len(missing)
      if last or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
        # Joining copies the whole bank, so it waits until now.
        new, unsaved = banks.joined(unsaved), []
        bank = bank.updated(new) if bank else new
        banks.write(self.bank_file(checkpoint, name), bank, about)
        saved = time.monotonic()


def _check_memory(name: str, count: int, some: banks.Bank) -> None:
  """Refuses a set that could be pooled for hours, and then not be compared."""
  each = sum(states.nbytes for states in some.views.values()) // len(some.ids)
  each *= _COPIES_OF_A_BANK
  if count * each > (memory := host.memory()):
    raise errors.UserError(
      f"Comparing the {count:,} samples of {name} takes at least "
      f"{count * each / 1e9:.1f} GB, and there is room for "
      f"{memory / 1e9:.1f} GB. Set {errors.option('sample_count')} well "
      f"below {memory // each:,}."
    )


def _step(checkpoint: Checkpoint, known: Mapping[str, Any]) -> int | None:
  """A step that is named on its own stays part of its run."""
  return checkpoint.step if checkpoint.run else known.get("step")
