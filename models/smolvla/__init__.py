"""SmolVLA, and SmolVLM2, the vision-language model that it starts from."""

from vlatrace_jax.models import family

_VLM_CONFIG = family.Option(
  "vlm_config",
  str,
  "The config.json of SmolVLA's backbone. By default that of the model which "
  "its vlm_model_name names.",
)

_FORMATS = (
  family.Format(
    loader="loading:open_policy",
    options=(
      family.REPLAN_STEPS,
      family.TOKENIZER,
      family.NORM_STATS,
      family.CAMERA_NAMES,
      family.GRIPPER,
      family.BASE_CHECKPOINT,
      _VLM_CONFIG,
    ),
    model_type="smolvla",
  ),
  family.Format(
    loader="loading:open_smolvlm",
    options=(family.TOKENIZER,),
    model_type="smolvlm",
  ),
)

_RELEASES = (
  family.Release("HuggingFaceVLA/smolvla_libero", "smolvla-libero"),
  # Its config executes all 50 actions of a chunk, which scores far lower.
  family.Release("lerobot/smolvla_libero", defaults={"replan_steps": 10}),
  family.Release("lerobot/smolvla_base", "smolvla-base", is_base=True),
  family.Release("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "smolvlm2"),
)

FAMILY = family.Family(__name__, "SmolVLA and SmolVLM2", _FORMATS, _RELEASES)
