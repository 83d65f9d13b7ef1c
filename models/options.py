"""The arguments of `models.load`, on their way to a family's loader."""

from collections.abc import Mapping
import dataclasses
from typing import Any

from vlatrace_jax import errors


@dataclasses.dataclass(frozen=True)
class Options:
  """What the user has chosen.

  Attributes:
    checkpoint: As it was typed.
    dtype: The precision, with its default filled in.
    chosen: The other arguments that were not left out.
    published_rates: If it is a released checkpoint, its success by suite.
    encode_only: Whether to open it without all that only acting needs.
  """

  checkpoint: str
  dtype: str
  chosen: Mapping[str, Any]
  published_rates: Mapping[str, float]
  encode_only: bool = False

  def get(self, name: str, default: Any = None) -> Any:
    """Returns an argument."""
    return self.chosen.get(name, default)

  def count(self, name: str, default: int, most: int | None = None) -> int:
    """Returns an argument that must be a positive whole number."""
    return errors.check_count(name, self.get(name, default), most=most)

  def given(self, *names: str) -> dict[str, Any]:
    """Returns those of the arguments that were not left out."""
    return {name: self.chosen[name] for name in names if name in self.chosen}

  def allow(self, *names: str) -> None:
    """Refuses any other argument, which would otherwise be ignored."""
    for name in self.chosen:
      if name not in names:
        raise errors.UserError(
          f"--{name} does not apply to --checkpoint={self.checkpoint}, which "
          f"takes {', '.join(f'--{it}' for it in (*names, 'dtype'))}. Leave it "
          "out, or name another checkpoint."
        )
