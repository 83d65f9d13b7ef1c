"""Looks up the released checkpoints, by short name and by address."""

from collections.abc import Mapping
import dataclasses
import os
import re

from vlatrace_jax.models import benchmarks
from vlatrace_jax.models import family as family_lib
from vlatrace_jax.models import registry
from vlatrace_jax.system import files

SUITE = family_lib.SUITE

_IN_HUB_CACHE = re.compile(r"models--(.+?)--(.+?)/snapshots/[^/]+")


def _releases() -> list[family_lib.Release]:
  return [
    release for family in registry.FAMILIES for release in family.releases
  ]


def addresses() -> Mapping[str, str]:
  """Returns the address that each short name stands for."""
  return {
    release.name: release.address for release in _releases() if release.name
  }


def address(checkpoint: files.PathLike) -> files.PathLike:
  """Returns what a short name stands for, unless a path here has that name."""
  if isinstance(checkpoint, str) and not os.path.exists(checkpoint):
    return addresses().get(checkpoint, checkpoint)
  return checkpoint


def spellings(pattern: str, suite: str) -> list[str]:
  """Returns what a name with `{suite}` may stand for, the likeliest first."""
  suite = benchmarks.TRAINED_ON.get(suite, suite)
  short = suite.removeprefix("libero_")
  words = [suite, suite.replace("_", "-"), short]
  if pattern.partition(SUITE)[0].lower().endswith(("libero-", "libero_")):
    words = [short]
  filled = [pattern.replace(SUITE, word) for word in dict.fromkeys(words)]
  return sorted(filled, key=lambda spelling: find(spelling) is None)


def find(checkpoint: str) -> family_lib.Release | None:
  """Returns the release at an address, with the rates of that one checkpoint.

  Args:
    checkpoint: An address at any revision, or the path of a copy that keeps the
      whole address, as the hub's and openpi's caches do.
  """
  path = _IN_HUB_CACHE.sub(r"\1/\2", checkpoint)
  path = re.sub(r"@[^/]*$", "", path).rstrip("/").removesuffix("/params")

  def is_at(address: str) -> bool:
    ending = address.removeprefix("gs://")
    return f"/{path}".lower().endswith(f"/{ending}".lower())

  for release in _releases():
    if is_at(release.address):
      return release
    for suite, rate in release.rates.items():
      filled = release.address.replace(SUITE, suite.removeprefix("libero_"))
      if is_at(filled):
        return dataclasses.replace(release, address=filled, rates={suite: rate})
  return None
