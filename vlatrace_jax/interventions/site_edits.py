"""What `ablate`, `steer`, `patch` and `hook` share: choosing activations.

Their terms read `KIND=SITE:OPTION=VALUE:...`, as in
`ablate=prefix.resid_pre:roles=image@3`.
"""

import abc
from collections.abc import Mapping, Sequence
import dataclasses
import hashlib
from typing import Any, ClassVar, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import timing as timing_lib

Role = tokens.Role

# Layers, heads or denoising steps: one, several, or None for all.
Numbers = int | Sequence[int] | None
Roles = str | Role | Sequence[str | Role] | None

_EVERYWHERE = base.Place()


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SiteEdit(base.Intervention):
  """Changes the activations at one site.

  Attributes:
    options: The names that its terms may set, beside `roles`.
    site: One of `sites.ALL`.
    place: Its layers and heads.
    roles: The names of roles or groups of them, or none for all tokens.
    timing: When it acts, if it was made in Python.
    name: Its label, in place of the term that describes it.
    selection: An edit that selects all this and changes nothing, once bound.
  """

  options: ClassVar[tuple[str, ...]] = ()
  has_layers = True

  site: str
  place: base.Place = _EVERYWHERE
  roles: tuple[str, ...] = ()
  timing: timing_lib.Timing = timing_lib.ALWAYS
  name: str | None = None
  selection: sites.Edit | None = None

  def __post_init__(self) -> None:
    if self.site not in sites.ALL:
      raise errors.unknown("site", self.site, sites.ALL)
    if self.place.heads and not self.has_heads:
      raise errors.UserError(
        f"{self.site} has no heads. Leave them out, or use a `head_out` or "
        "`attention` site."
      )

  def __repr__(self) -> str:
    return (
      f"<{self.kind} at {self.site}{self.place.suffix}{self.timing.suffix}>"
    )

  # What a kind adds.

  @classmethod
  @abc.abstractmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields that a term's options set. It reads no file."""

  @abc.abstractmethod
  def write_options(self) -> dict[str, str]:
    """Returns the options of its term. It is called after `bind`."""

  @abc.abstractmethod
  def effect(self) -> Any:
    """Returns its part of `identity`: what becomes of the selected values."""

  # What all kinds do alike.

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    word, _, rest = term.partition("=")
    if word != cls.kind:
      return None
    site, *written = notation.split(rest, ":")
    known, given = ("roles", *cls.options), {}
    for option in written:
      name, _, value = option.partition("=")
      if name not in known:
        raise errors.UserError(
          f"{errors.unknown(f'option of {word}', name, known)} Put a value "
          "that contains : + or @ in square brackets."
        )
      if not value or name in given:
        raise errors.UserError(f"In {term!r}, write {name}=VALUE once.")
      given[name] = notation.unbracket(value)
    roles = tuple(given["roles"].split("/")) if "roles" in given else ()
    return cls(site=site, roles=roles, **cls.read_options(given))

  @property
  def label(self) -> str | None:
    """See `Intervention`."""
    return self.name

  @property
  def has_heads(self) -> bool:
    """See `Intervention`."""
    return sites.has_heads(self.site)

  @property
  def is_open(self) -> bool:
    """See `Intervention`."""
    return self.place == _EVERYWHERE

  @property
  def edited_sites(self) -> tuple[str, ...]:
    """See `Intervention`."""
    return (self.site,)

  def as_term(self) -> str:
    """See `Intervention`."""
    options = {"roles": "/".join(self.roles)} | self.write_options()
    written = [
      f":{name}={notation.bracket(value)}"
      for name, value in options.items()
      if value
    ]
    term = f"{self.kind}={self.site}{''.join(written)}"
    return term + self.timing.suffix + self.place.suffix

  def at(self, place: base.Place) -> Self:
    """See `Intervention`."""
    # A sweep over layers must not give all its conditions one name.
    name = self.name and self.name + place.suffix
    return dataclasses.replace(self, place=place, name=name)

  def transformer(self, stack: knockout_lib.Stack) -> knockout_lib.Stack:
    """Returns X-VLA's encoder for its `prefix` sites."""
    return (stack.encoder or stack) if self.site in sites.PREFIX else stack

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Refuses a site, layer, head or role that the policy does not have."""
    for policy in resources.policies.values():
      sites.check([self.site], policy.description.sites)
    transformer = self.transformer(stack)
    layers = self.place.layers(transformer.depth)
    where = np.isin(range(transformer.depth), layers)[:, None, None]
    if self.has_heads:
      every = range(transformer.heads)
      for head in self.place.heads:
        errors.check_count("head", head, least=0, most=every[-1])
      where = where & np.isin(every, self.place.heads or every)
      # In `attention`, heads come before tokens.
      is_attention = sites.is_attention(self.site)
      where = (where.swapaxes(1, 2) if is_attention else where)[..., None]
    roles = np.isin(list(Role), list(self._chosen_roles(stack)))
    selection = sites.Edit(
      self.site,
      keep=np.float32(1),
      value=np.float32(0),
      where=where,
      roles=roles,
    )
    return dataclasses.replace(self, selection=selection)

  def identity(self) -> list[Any]:
    """See `Intervention`."""
    selection = self.edit()
    # Roles go by name, so that a new role changes no digest.
    roles = [role.name for role in Role if selection.roles[role]]
    return [self.site, selection.where, roles, self.effect()]

  def edit(self, **changes: Any) -> sites.Edit:
    """Returns an edit of the selected activations."""
    assert self.selection is not None, "It has not been bound."
    return self.selection.replace(**changes)

  def _chosen_roles(self, stack: knockout_lib.Stack) -> frozenset[Role]:
    transformer = self.transformer(stack)
    present = stack.roles_in(self.site.partition(".")[0])
    chosen: frozenset[Role] = frozenset()
    for name in self.roles:
      if not (named := knockout_lib.roles_named(name, transformer) & present):
        names = sorted(role.name.lower() for role in present)
        raise errors.UserError(
          f"{self.site} has no {name} tokens in this model, so nothing would "
          f"change. Its roles are: {', '.join(names)}."
        )
      chosen |= named
    return chosen or present


def fields(
  *,
  site: str,
  layers: Numbers,
  heads: Numbers,
  roles: Roles,
  denoising_steps: Numbers,
  during: str | range | None,
  name: str | None,
) -> dict[str, Any]:
  """Turns the arguments that the public calls share into fields."""
  listed = notation.check_numbers("layers", layers)
  place = base.Place(heads=notation.check_numbers("heads", heads))
  if len(listed) == 1:  # As a window, it is a point of a layer curve.
    place = place._replace(center=listed[0])
  else:
    place = place._replace(listed=listed)
  given = [roles] if isinstance(roles, str | Role) else roles
  if given is not None and not (isinstance(given, Sequence) and given):
    raise errors.UserError(
      f'roles={roles!r} names no role. Give one or a list, such as "image", '
      "or leave it out for all tokens."
    )
  names = [
    role.name.lower() if isinstance(role, Role) else str(role)
    for role in given or ()
  ]
  if name is not None:
    base.check_name(name)
  return {
    "site": site,
    "place": place,
    "roles": tuple(names),
    "timing": timing_lib.from_arguments(during, denoising_steps),
    "name": name,
  }


def digest_of(*arrays: Any) -> str:
  """Hashes arrays with their shapes and types."""
  digest = hashlib.sha256()
  for given in arrays:
    array = np.ascontiguousarray(given)
    digest.update(f"{array.dtype.str}{array.shape}".encode())
    digest.update(array.tobytes())
  return digest.hexdigest()


def short(digest: str) -> str:
  """Returns the part of a digest that stands for a Python object in a label."""
  return digest[:8]
