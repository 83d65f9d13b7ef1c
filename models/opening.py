"""Finds out what kind of checkpoint a user has named, and opens it."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import dataclasses
import difflib
import functools
import os
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax.models import family as family_lib
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models import registry
from vlatrace_jax.models import released
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import policies
from vlatrace_jax.system import files


@dataclasses.dataclass(frozen=True)
class OneForEachSuite:
  """Implements `policy.PerSuiteCheckpoint`.

  Attributes:
    pattern: The checkpoints' name.
    open_for: Opens the checkpoint of a suite.
  """

  pattern: str
  open_for: Callable[[str], Any] = dataclasses.field(repr=False)

  def for_suite(self, suite: str) -> policy.Policy:
    """Opens a suite's checkpoint, without reading its weights."""
    return policy.for_suite(self.open_for(suite), suite)

  def resuming(self, stored: Mapping[str, Any]) -> "OneForEachSuite":
    """Implements `policy.HasChangedDefaults`."""
    return OneForEachSuite(
      self.pattern, lambda suite: policy.resuming(self.open_for(suite), stored)
    )


def open_policy(
  checkpoint: files.PathLike, arguments: Mapping[str, Any], **context: Any
) -> Any:
  """Does what `models.load` does.

  Args:
    checkpoint: As for `models.load`.
    arguments: Its other arguments. One that was left out may be None.
    **context: `encode_only`, `shared` or `fine_tuned`, as in `options.Options`.

  Returns:
    A policy, or one for each suite.
  """
  checkpoint = released.address(checkpoint)
  text = os.fspath(checkpoint)
  chosen = {
    name: value for name, value in arguments.items() if value is not None
  }
  if factories.is_factory(checkpoint):
    made = factories.call(errors.option("checkpoint"), text, chosen)
    return policies.complete(made, text, chosen)
  dtype = precision.choose(chosen.pop("dtype", None))
  if released.SUITE in text:
    return OneForEachSuite(
      text,
      lambda suite: open_policy(_filled_in(text, suite), arguments, **context),
    )
  options = options_lib.Options(text, dtype, chosen, **context)
  if folder := tiny_folder.find(checkpoint):
    stage = tiny_folder.Stage(folder)
    if arguments.get("dtype") is None and dtype != "float32":
      return _open_in_float32(stage, options)
    return stage.open_policy(options)
  _refuse_misspelled_name(checkpoint)
  place = places.find(checkpoint)
  config_file = place.folder / "config.json"
  config = tensors.read_json(config_file) if config_file.exists() else {}
  clues = family_lib.Clues(place.address, place.folder, config)
  file_format, load = registry.find_format(clues)
  options = dataclasses.replace(options, release=released.find(place.address))
  names = [option.name for option in file_format.options]
  return load(place, options.limited_to(names))


def _open_in_float32(
  stage: tiny_folder.Stage, options: options_lib.Options
) -> Any:
  """Opens a small model as its success rates were measured, on any device."""

  def open_in(dtype: str) -> Any:
    return stage.open_policy(dataclasses.replace(options, dtype=dtype))

  opened = open_in("float32")
  opened.reopen_in = open_in
  return opened


def open_earlier(
  checkpoint: files.PathLike,
  arguments: Mapping[str, Any],
  fine_tuned: Any,
  suites: Sequence[str],
) -> Any:
  """Opens an earlier stage of a policy, to be run beside it.

  A base model has no recipe or statistics for the benchmark, so it takes those
  of the fine-tuned policy. An earlier step of a fine-tune keeps its own.

  Args:
    checkpoint: The earlier stage.
    arguments: Those that `fine_tuned` was opened with.
    fine_tuned: What `open_policy` returned for the later stage.
    suites: The names of those that both will be run on.

  Returns:
    A policy, or one for each suite.
  """
  address = os.fspath(released.address(checkpoint))
  release = released.find(address)
  open_shared = functools.partial(
    open_policy, checkpoint, arguments, shared=True
  )
  if not (release and release.is_base):
    with contextlib.suppress(options_lib.NotFineTunedError):
      earlier = open_shared()
      for suite in suites:
        policy.for_suite(earlier, suite)
      return earlier
  if isinstance(fine_tuned, policy.PerSuiteCheckpoint):
    return OneForEachSuite(
      address, lambda suite: open_shared(fine_tuned=fine_tuned.for_suite(suite))
    )
  return open_shared(fine_tuned=fine_tuned)


def default_suites(checkpoint: files.PathLike | None) -> tuple[str, ...]:
  """Returns the suites that a checkpoint was made for, downloading nothing."""
  folder = tiny_folder.find(checkpoint or models.DEFAULT)
  return tiny_folder.Stage(folder).suites if folder else ()


def _filled_in(pattern: str, suite: str) -> str:
  """Returns a suite's checkpoint, as it is spelled here or most likely."""
  spellings = released.spellings(pattern, suite)
  for spelling in spellings:
    if os.path.exists(os.path.expanduser(spelling)):
      return spelling
  return spellings[0]


def _refuse_misspelled_name(checkpoint: files.PathLike) -> None:
  is_bare_word = isinstance(checkpoint, str) and "/" not in checkpoint
  if is_bare_word and not os.path.lexists(checkpoint):
    names = [*tiny_folder.BUILT_IN, *released.addresses()]
    if difflib.get_close_matches(str(checkpoint).lower(), names):
      unknown = errors.unknown(errors.option("checkpoint"), checkpoint, names)
      raise errors.UserError(f"{unknown} Or name a folder that exists.")
