"""Short names for the released checkpoints, and their published scores."""

from collections.abc import Mapping
import os

from vlatrace_jax.system import files

SUITE = "{suite}"

_OFT = "moojink/openvla-7b-oft-finetuned-libero-{suite}"
_OPENVLA = "openvla/openvla-7b-finetuned-libero-{suite}"
ADDRESSES = {
  "pi05-libero": "gs://openpi-assets/checkpoints/pi05_libero",
  "openvla-libero": _OPENVLA,
  "openvla-oft-libero": _OFT,
  "openvla-oft-libero-all": _OFT.replace(SUITE, "spatial-object-goal-10"),
  "xvla-libero": "lerobot/xvla-libero",
  "openvla-base": "openvla/openvla-7b",
  "paligemma": "gs://vertex-model-garden-paligemma-us/paligemma/pt_224.npz",
  "prismatic": "TRI-ML/prismatic-vlms/prism-dinosiglip-224px+7b",
  "florence2": "microsoft/Florence-2-large",
}

# LIBERO-CF is played with the checkpoints and statistics of these suites.
TRAINED_ON = {
  "libero_cf_spatial": "libero_spatial",
  "libero_cf_spatial_focused": "libero_spatial",
  "libero_cf_ood": "libero_spatial",
  "libero_cf_object": "libero_object",
  "libero_cf_long": "libero_10",
}

# The benchmarks that are reached through `vlatrace serve`.
CALVIN, BRIDGE, ROBOTWIN = SERVED = ("calvin", "simpler_bridge", "robotwin")

_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
# The baselines of VLA-Trace (Shi et al.): its Table 2 for OpenVLA, and Tables 7
# to 10 for the others.
_RATES = {
  _OPENVLA: (0.755, 0.740, 0.745, 0.580),
  _OFT: (0.928, 0.998, 0.974, 0.948),
  ADDRESSES["xvla-libero"]: (0.980, 0.986, 0.972, 0.960),
}


def address(checkpoint: files.PathLike) -> files.PathLike:
  """Returns what a short name stands for, unless a path here has that name."""
  if isinstance(checkpoint, str) and not os.path.exists(checkpoint):
    return ADDRESSES.get(checkpoint, checkpoint)
  return checkpoint


def spellings(pattern: str, suite: str) -> list[str]:
  """Returns what a pattern may stand for, the likeliest first."""
  suite = TRAINED_ON.get(suite, suite)
  short = suite.removeprefix("libero_")
  words = [suite, suite.replace("_", "-"), short]
  if pattern.partition(SUITE)[0].lower().endswith(("libero-", "libero_")):
    words = [short]
  filled = [pattern.replace(SUITE, word) for word in dict.fromkeys(words)]
  return sorted(filled, key=lambda address: not rates(address))


def rates(address: str) -> Mapping[str, float]:
  """Returns the success of the checkpoint at an address, by suite."""
  return {
    suite: rate
    for pattern, published in _RATES.items()
    for suite, rate in zip(_SUITES, published, strict=True)
    if address == pattern.replace(SUITE, suite.removeprefix("libero_"))
  }
