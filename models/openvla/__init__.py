"""OpenVLA, OpenVLA-OFT, and Prismatic, the model that both start from."""

from vlatrace_jax.models import family

# The folder in which OFT saves its LoRA adapter.
ADAPTER = "lora_adapter"
BASE_MODEL = "openvla/openvla-7b"

_READOUT = family.Option(
  "readout",
  str,
  "text or action: whether the last prompt token of OpenVLA or OFT, which "
  "gives the first action value, is an action query too. By default text.",
)
_UNNORM_KEY = family.Option(
  "unnorm_key",
  str,
  "Which statistics of OpenVLA or OFT. By default the suite's.",
)
_CENTER_CROP = family.Option(
  "center_crop",
  bool,
  "true (the default) or false: whether the images of OpenVLA and OFT are "
  "cropped.",
)
_CAMERA_COUNT = family.Option(
  "camera_count", int, "OFT's cameras; by default 2."
)

# The two models have one kind of config. Only its other files tell OFT.
OPTIONS_WITHOUT_OFT = (
  family.TOKENIZER,
  family.NORM_STATS,
  _UNNORM_KEY,
  _READOUT,
  _CENTER_CROP,
)


def _is_bare_adapter(clues: family.Clues) -> bool:
  signs = (clues.folder / ADAPTER, clues.folder / "adapter_config.json")
  return not clues.config and any(path.exists() for path in signs)


def _is_prismatic(clues: family.Clues) -> bool:
  model = clues.config.get("model")
  return isinstance(model, dict) and "llm_backbone_id" in model


_FORMATS = (
  family.Format(
    loader="loading:open_policy",
    options=(
      *OPTIONS_WITHOUT_OFT,
      _CAMERA_COUNT,
      family.ACTION_HORIZON,
      family.REPLAN_STEPS,
      family.BASE_CHECKPOINT,
    ),
    model_type="openvla",
    recognizes=_is_bare_adapter,
  ),
  family.Format(
    loader="prismatic_loading:open_encoder",
    options=(family.TOKENIZER, _CENTER_CROP),
    recognizes=_is_prismatic,
  ),
)

_RELEASES = (
  family.Release(
    f"openvla/openvla-7b-finetuned-libero-{family.SUITE}",
    "openvla-libero",
    rates=family.libero_rates(
      spatial=0.755, objects=0.740, goal=0.745, long=0.580
    ),
    rates_source="VLA-Trace's Table 2",
  ),
  family.Release(
    f"moojink/openvla-7b-oft-finetuned-libero-{family.SUITE}",
    "openvla-oft-libero",
    rates=family.libero_rates(
      spatial=0.928, objects=0.998, goal=0.974, long=0.948
    ),
    rates_source="VLA-Trace's Tables 7 to 10",
  ),
  family.Release(
    "moojink/openvla-7b-oft-finetuned-libero-spatial-object-goal-10",
    "openvla-oft-libero-all",
  ),
  family.Release(BASE_MODEL, "openvla-base", is_base=True),
  family.Release(
    "TRI-ML/prismatic-vlms/prism-dinosiglip-224px+7b", "prismatic"
  ),
)

FAMILY = family.Family(
  __name__, "OpenVLA, OpenVLA-OFT and Prismatic", _FORMATS, _RELEASES
)
