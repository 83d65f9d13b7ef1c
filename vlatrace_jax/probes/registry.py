"""The list of probes. Importing it loads none, so `--help` stays quick."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from vlatrace_jax.probes import base

# Each probe's class by the probe's name, in the order of a report's sections.
PROBES = {
  "eval": "vlatrace_jax.probes.evaluation:Evaluation",
  "cka": "vlatrace_jax.probes.representations.probe:Representations",
  "screen": "vlatrace_jax.probes.screening.screen:Screen",
  "linear_probe": "vlatrace_jax.probes.readouts.probe:LinearProbe",
  "knockout": "vlatrace_jax.probes.knockouts:Knockouts",
  "patch": "vlatrace_jax.probes.patching.probe:Patching",
  "localize": "vlatrace_jax.probes.attention.probe:Localization",
  "mask": "vlatrace_jax.probes.masks:Masks",
  "edit": "vlatrace_jax.probes.edits:Edits",
  "perturb": "vlatrace_jax.probes.robustness:Robustness",
  "counterfactual": "vlatrace_jax.probes.counterfactuals:Counterfactuals",
}


def load(name: str) -> type[base.Probe]:
  """Imports one probe."""
  return pkgutil.resolve_name(PROBES[name])


def load_all() -> dict[str, type[base.Probe]]:
  """Imports every probe."""
  return {name: load(name) for name in PROBES}
