"""X-VLA, and Florence-2, the vision-language model that it starts from."""

from vlatrace_jax.models import family

_DOMAIN_ID = family.Option(
  "domain_id", int, "X-VLA's domain. By default the one in its processor file."
)
_VIEW_COUNT = family.Option(
  "view_count",
  int,
  "X-VLA's cameras and empty views. By default as lerobot counts them.",
)
_PROPRIO = family.Option(
  "proprio",
  str,
  "measured or commanded: the pose that X-VLA is fed in LIBERO. By default "
  "measured for lerobot's checkpoints, and commanded for its authors'.",
)

_FORMATS = (
  family.Format(
    loader="loading:open_policy",
    options=(
      family.TOKENIZER,
      family.REPLAN_STEPS,
      _DOMAIN_ID,
      _VIEW_COUNT,
      _PROPRIO,
      family.CAMERA_NAMES,
      family.GRIPPER,
      family.BASE_CHECKPOINT,
    ),
    model_type="xvla",
  ),
  family.Format(
    loader="loading:open_florence",
    options=(family.TOKENIZER,),
    model_type="florence2",
  ),
)

_RELEASES = (
  family.Release(
    "lerobot/xvla-libero",
    "xvla-libero",
    rates=family.libero_rates(spatial=0.93, objects=0.93, goal=0.93, long=0.93),
    rates_source="lerobot's one figure for all suites, with 800 steps",
    defaults={"domain_id": 3},
  ),
  family.Release("lerobot/xvla-base", is_base=True),
  # The authors' own files name no domain.
  family.Release(
    "2toINF/X-VLA-Libero",
    rates=family.libero_rates(
      spatial=0.980, objects=0.986, goal=0.972, long=0.960
    ),
    rates_source="VLA-Trace's Tables 7 to 10, which name no checkpoint",
    defaults={"domain_id": 3},
  ),
  family.Release("2toINF/X-VLA-Calvin-ABC_D", defaults={"domain_id": 2}),
  family.Release("2toINF/X-VLA-WidowX", defaults={"domain_id": 0}),
  family.Release("2toINF/X-VLA-RoboTwin2", defaults={"domain_id": 6}),
  family.Release("2toINF/X-VLA-Pt", is_base=True),
  family.Release("microsoft/Florence-2-large", "florence2"),
)

FAMILY = family.Family(__name__, "X-VLA and Florence-2", _FORMATS, _RELEASES)
