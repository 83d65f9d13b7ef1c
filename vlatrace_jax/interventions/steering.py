"""`steer`: adds a vector to the activations at a site."""

from collections.abc import Mapping
import contextlib
import dataclasses
import math
import numbers
import os
from typing import Any, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import site_edits
from vlatrace_jax.system import files


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Steering(site_edits.SiteEdit):
  """Adds `strength * vector`.

  Attributes:
    vector: Float32 values. If it has a `file`, they are read by `bind`.
    file: The `.npy` file that holds them, if any.
    strength: Multiplies them.
  """

  kind = "steer"
  syntax = ("steer=SITE:vector=FILE",)
  options = ("vector", "strength")

  vector: np.ndarray | None = None
  file: str | None = None
  strength: float = 1.0

  def __post_init__(self) -> None:
    super().__post_init__()
    if sites.is_attention(self.site):
      raise errors.UserError(
        f"{self.site} holds weights, which have no direction to steer in. Use "
        "another site, or `hook`."
      )

  @classmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """See `SiteEdit`."""
    if "vector" not in given:
      raise errors.UserError(
        "steer needs a vector. Write steer=SITE:vector=FILE.npy."
      )
    strength: Any = given.get("strength", "1")
    with contextlib.suppress(ValueError):  # The check below names the fault.
      strength = float(strength)
    return {"file": given["vector"], "strength": _check_strength(strength)}

  def write_options(self) -> dict[str, str]:
    """See `SiteEdit`."""
    digest = site_edits.digest_of(self.vector)
    strength = np.format_float_positional(self.strength, trim="-")
    return {
      "vector": self.file or site_edits.short(digest),
      "strength": "" if self.strength == 1 else strength,
    }

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Reads the vector, and refuses one that does not fit the site."""
    bound = super().bind(stack, resources)
    vector = _read(self.file) if self.file else self.vector
    assert vector is not None
    shapes: list[tuple[int, ...]] = [(resources.description.widths[self.site],)]
    if self.has_heads:
      shapes.append((self.transformer(stack).heads, *shapes[0]))
    if vector.shape not in shapes:
      raise errors.UserError(
        f"The vector has shape {vector.shape}. For {self.site} in this model, "
        f"give one of shape {' or '.join(map(str, shapes))}."
      )
    return dataclasses.replace(bound, vector=vector)

  def effect(self) -> np.ndarray:
    """Returns what is added."""
    assert self.vector is not None
    # Adding zero makes one number of 0.0 and -0.0.
    return np.float32(self.strength) * self.vector + np.float32(0)

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    return hooks.with_edit(self.edit(value=self.effect()))

  def control(self) -> base.Intervention:
    """See `Intervention`."""
    return RandomSteering(self)


@dataclasses.dataclass(frozen=True, eq=False)
class RandomSteering(base.Intervention):
  """A steering's control: a vector as long, in each episode's own direction."""

  kind = "random_steer"

  steering: Steering

  @property
  def edited_sites(self) -> tuple[str, ...]:
    """See `Intervention`."""
    return self.steering.edited_sites

  def identity(self) -> list[Any]:
    """See `Intervention`."""
    return self.steering.identity()

  def on_call(self, hooks: sites.Hooks, call: base.Call) -> sites.Hooks:
    """See `Intervention`."""
    added = self.steering.effect()
    drawn = call.scene.episode_rng().standard_normal(added.shape, np.float32)
    # Along the last axis, so that each head keeps its own length.
    length, drawn_length = np.linalg.norm(
      [added, drawn], axis=-1, keepdims=True
    )
    value = drawn * (length / drawn_length)
    return hooks.with_edit(self.steering.edit(value=value))


def steer(
  site: str,
  vector: Any,
  *,
  strength: float = 1.0,
  layers: site_edits.Numbers = None,
  heads: site_edits.Numbers = None,
  roles: site_edits.Roles = None,
  denoising_steps: site_edits.Numbers = None,
  during: str | range | None = None,
  name: str | None = None,
) -> base.Intervention:
  """Returns a condition that adds a vector to the activations at a site.

  Args:
    site: Such as `prefix.resid_pre`.
    vector: As long as the site's last axis, or a `.npy` file of that. For
      `head_out` it may also be `[heads, head_width]`. It is not normalized.
    strength: Multiplies the vector.
    layers: As for `ablate`, like the arguments after it.
    heads: Some heads, at `head_out`.
    roles: Some tokens, such as `"image"`.
    denoising_steps: Some steps, at an `action` site.
    during: A part of the episode.
    name: Its label in results.
  """
  file = os.fspath(vector) if isinstance(vector, str | os.PathLike) else None
  return Steering(
    vector=_check_vector(vector, "vector") if file is None else _read(file),
    file=file,
    strength=_check_strength(strength),
    **site_edits.fields(
      site=site,
      layers=layers,
      heads=heads,
      roles=roles,
      denoising_steps=denoising_steps,
      during=during,
      name=name,
    ),
  )


def _check_strength(strength: Any) -> float:
  if not isinstance(strength, numbers.Real) or not math.isfinite(strength):
    raise errors.UserError(
      f"strength={strength!r} is not valid. Use a number such as 2 or -0.5."
    )
  return float(strength)


def _check_vector(given: Any, name: str) -> np.ndarray:
  try:
    vector = np.array(given, np.float32)  # A copy, which no one else changes.
  except (TypeError, ValueError):
    raise errors.UserError(f"{name} is no array. Give real numbers.") from None
  if not np.isfinite(vector).all():
    raise errors.UserError(
      f"{name} holds NaN or infinity. Give finite numbers."
    )
  return vector


def _read(file: str) -> np.ndarray:
  path = files.user_path("vector", file)
  try:
    with path.open("rb") as opened:
      stored = np.lib.format.read_array(opened, allow_pickle=False)
  except (OSError, ValueError, EOFError) as error:
    raise errors.UserError(
      f"vector={file} cannot be read ({error}). Name a file that `np.save` "
      "wrote."
    ) from None
  return _check_vector(stored, str(path))
