"""The arguments of `models.load`, on their way to a family's loader."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax.models import family as family_lib


class NotFineTunedError(errors.UserError):
  """A checkpoint lacks the recipe or statistics to act, like a base model."""


@dataclasses.dataclass(frozen=True)
class Options:
  """What the user has chosen, and what else is known of the checkpoint.

  Attributes:
    checkpoint: As it was typed.
    dtype: The precision, with its default filled in.
    chosen: The other arguments that were not left out.
    release: What is published about it, if it is a released checkpoint.
    encode_only: Whether to open it without all that only acting needs.
    shared: Whether the arguments were chosen for another checkpoint, so that
      some may not apply to this one.
    fine_tuned: The policy whose recipe and statistics it must take, if any.
  """

  checkpoint: str
  dtype: str
  chosen: Mapping[str, Any]
  release: family_lib.Release | None = None
  encode_only: bool = False
  shared: bool = False
  fine_tuned: Any = None

  def get(self, name: str, default: Any = None) -> Any:
    """Returns an argument, else the release's value, else `default`."""
    if self.release is not None:
      default = self.release.defaults.get(name, default)
    return self.chosen.get(name, default)

  def count(self, name: str, default: int, most: int | None = None) -> int:
    """Returns an argument that must be a positive whole number."""
    return errors.check_count(name, self.get(name, default), most=most)

  def given(self, *names: str) -> dict[str, Any]:
    """Returns those of the arguments that were not left out."""
    return {name: self.chosen[name] for name in names if name in self.chosen}

  def limited_to(self, names: Sequence[str]) -> "Options":
    """Refuses any other argument, which would be ignored, unless `shared`."""
    for name in self.chosen:
      if name not in names and not self.shared:
        usable = ", ".join(map(errors.option, (*names, "dtype")))
        raise errors.UserError(
          f"{errors.option(name)} does not apply to "
          f"{errors.option('checkpoint')}={self.checkpoint}, which takes "
          f"{usable}. Leave it out, or name another checkpoint."
        )
    return dataclasses.replace(self, chosen=self.given(*names))

  def fine_tuned_of(self, policy_class: type) -> Any:
    """Returns `fine_tuned`, which must be of the checkpoint's own family."""
    if not isinstance(self.fine_tuned, policy_class):
      raise errors.UserError(
        f"{self.checkpoint} was not fine-tuned for this benchmark, and cannot "
        f"take the recipe and statistics of {errors.option('checkpoint')}, "
        "which is of another family. Name the base model of that family."
      )
    return self.fine_tuned

  def provenance(self, **origins: object) -> dict[str, Any]:
    """Returns a description's `origins` and `published_rates`.

    Args:
      **origins: Where the checkpoint and its other files were found.
    """
    rates = self.release.rates if self.release else {}
    if self.release and rates:
      origins[policy.RATES_SOURCE] = self.release.rates_source
    if self.fine_tuned is not None:
      origins["recipe"] = (
        f"that of {self.fine_tuned.description.origins['checkpoint']}"
      )
    return {
      "origins": {name: str(origin) for name, origin in origins.items()},
      "published_rates": rates,
    }
