"""π0.5 and π0, and PaliGemma, the model that they start from."""

from vlatrace_jax.models import family

_OPENPI_CONFIG = family.Option(
  "openpi_config",
  str,
  "The config that an openpi checkpoint was trained with, such as pi05_libero. "
  "By default a config's name in the path.",
)
_STATE_IN_PROMPT = family.Option(
  "state_in_prompt",
  bool,
  "true or false: openpi's discrete_state_input. Overrides the config.",
)
_EXTRA_DELTA_TRANSFORM = family.Option(
  "extra_delta_transform",
  bool,
  "true or false: whether the state is added to predicted poses. Overrides the "
  "config.",
)
_DELTA_MASK = family.Option(
  "delta_mask",
  str,
  "The values of an action to which the state is added, as openpi's "
  "make_bool_mask takes them, such as 5,-1. Overrides the config.",
)
_ADAPT_TO_PI = family.Option(
  "adapt_to_pi",
  bool,
  "true or false: whether openpi converted an ALOHA's joints and grippers. "
  "Overrides the config.",
)
_PAD_STATE = family.Option(
  "pad_state",
  bool,
  "true or false: whether lerobot padded the state in π0.5's prompt, as it did "
  "before 0.5.0.",
)
_OF_POLICIES = (
  family.REPLAN_STEPS,
  family.TOKENIZER,
  family.NORM_STATS,
  family.CAMERA_NAMES,
  family.GRIPPER,
)

_FORMATS = (
  family.Format(
    loader="openpi_loading:open_policy",
    options=(
      _OPENPI_CONFIG,
      family.ACTION_HORIZON,
      _STATE_IN_PROMPT,
      _EXTRA_DELTA_TRANSFORM,
      _DELTA_MASK,
      _ADAPT_TO_PI,
      *_OF_POLICIES,
    ),
    model_type="",  # openpi writes no config.
  ),
  family.Format(
    loader="lerobot_loading:open_policy",
    options=(*_OF_POLICIES, family.BASE_CHECKPOINT, _PAD_STATE),
    model_type="pi05",
  ),
  family.Format(
    loader="lerobot_loading:open_policy",
    options=(*_OF_POLICIES, family.BASE_CHECKPOINT),
    model_type="pi0",
  ),
  family.Format(
    loader="paligemma_loading:open_transformers",
    options=(family.TOKENIZER,),
    model_type="paligemma",
  ),
  family.Format(
    loader="paligemma_loading:open_npz",
    options=(family.TOKENIZER,),
    recognizes=lambda clues: clues.address.endswith(".npz"),
  ),
)


def _lerobot_fine_tune(address: str) -> family.Release:
  return family.Release(
    address,
    rates=family.libero_rates(spatial=0.97, objects=0.99, goal=0.98, long=0.96),
    rates_source="lerobot's, with 360 px images and 280 steps in Spatial",
    # Its config executes all 50 actions of a chunk, and its evaluation 10. It
    # was trained before lerobot 0.5.0 stopped padding the state.
    defaults={"replan_steps": 10, "pad_state": True},
  )


_RELEASES = (
  family.Release(
    "gs://openpi-assets/checkpoints/pi05_libero",
    "pi05-libero",
    rates=family.libero_rates(
      spatial=0.988, objects=0.982, goal=0.980, long=0.924
    ),
    rates_source="openpi's LIBERO example",
  ),
  family.Release(
    "gs://openpi-assets/checkpoints/pi05_base", "pi05-base", is_base=True
  ),
  family.Release(
    "gs://vertex-model-garden-paligemma-us/paligemma/pt_224.npz", "paligemma"
  ),
  # lerobot's documentation gives the same rates under both names.
  _lerobot_fine_tune("lerobot/pi05_libero_finetuned"),
  _lerobot_fine_tune("lerobot/pi05_libero_finetuned_v044"),
  family.Release(
    "lerobot/pi05_libero_finetuned_quantiles_v044",
    defaults={"replan_steps": 10, "pad_state": True},
  ),
  family.Release("lerobot/pi05_base", is_base=True),
)

FAMILY = family.Family(__name__, "π0.5, π0 and PaliGemma", _FORMATS, _RELEASES)
