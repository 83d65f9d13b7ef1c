"""What lerobot's `config.json` and processor files say about a policy."""

from collections.abc import Iterator, Mapping
import contextlib
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import tensors

PREPROCESSOR = "policy_preprocessor.json"


def steps(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
  """Returns the preprocessor's steps by name; none if it has no file."""
  if not (folder / PREPROCESSOR).exists():
    return {}
  stored = tensors.read_json(folder / PREPROCESSOR)["steps"]
  return {step.get("registry_name", ""): step for step in stored}


def require(
  folder: pathlib.Path, settings: Mapping[str, Any], **values: Any
) -> None:
  """Refuses a config that sets any of these to something else."""
  for name, value in values.items():
    if settings.get(name, value) != value:
      raise errors.UserError(
        f"{folder / 'config.json'} sets {name} to {settings[name]!r}, and only "
        f"{value!r} can be run."
      )


def check_cameras(folder: pathlib.Path, settings: Mapping[str, Any]) -> int:
  """Refuses other cameras than a main one and then a wrist's.

  Args:
    folder: The checkpoint.
    settings: Its config.

  Returns:
    How many pictures the config lists, with those that are always missing.
  """
  features = settings["input_features"]
  names = [name for name, it in features.items() if it["type"] == "VISUAL"]
  real = [name for name in names if "empty" not in name]
  if len(real) < 2 or "wrist" in real[0] or real[0].endswith("image2"):
    raise errors.UserError(
      f"{folder / 'config.json'} lists the cameras {', '.join(real)}. Only a "
      "main camera followed by a wrist camera can be run."
    )
  return len(names)


@contextlib.contextmanager
def reading(folder: pathlib.Path) -> Iterator[None]:
  """Turns a missing or odd entry of its JSON files into a named error."""
  try:
    yield
  except (KeyError, TypeError, IndexError, AttributeError) as error:
    raise errors.UserError(
      f"The JSON files in {folder} are not as lerobot writes them ({error!r}). "
      "Restore them from the checkpoint."
    ) from None
