"""The kinds of intervention that a label can name."""

from vlatrace_jax.interventions import ablation
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import controls
from vlatrace_jax.interventions import corruptions
from vlatrace_jax.interventions import editing
from vlatrace_jax.interventions import guidance
from vlatrace_jax.interventions import hooking
from vlatrace_jax.interventions import instructions
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import masking
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.interventions import paraphrasing
from vlatrace_jax.interventions import patching
from vlatrace_jax.interventions import perturbations
from vlatrace_jax.interventions import steering
from vlatrace_jax.interventions import token_knockouts

PERTURBATIONS: tuple[type[perturbations.Perturbation], ...] = (
  perturbations.Camera,
  perturbations.Light,
  perturbations.Colour,
  perturbations.StartPose,
  perturbations.Objects,
  perturbations.Distractors,
  corruptions.Noise,
  corruptions.Blur,
  paraphrasing.Paraphrase,
)

KINDS: list[type[base.Intervention]] = [
  knockouts.AttentionKnockout,
  masking.VisualMask,
  controls.VisionOnly,
  controls.LanguageOnly,
  editing.TaskEdit,
  guidance.Guidance,
  instructions.OtherInstruction,
  ablation.Ablation,
  steering.Steering,
  patching.Patch,
  hooking.Hook,
  token_knockouts.TokenKnockout,
  matched_control.MatchedControl,
  *PERTURBATIONS,
  controls.NoFilm,
]

# The two tables below keep the digests in stored folders valid. A new kind goes
# into neither: `Condition.digest` adds its name and identity by itself.

# These do nothing but remove attention, so their union's edges say it all.
DIGESTED_AS_EDGES = (knockouts.AttentionKnockout, controls.LanguageOnly)

# These have a fixed position in the digest, which holds this value without one.
DIGESTED_BY_POSITION: dict[type[base.Intervention], object] = {
  masking.VisualMask: None,
  editing.TaskEdit: None,
  guidance.Guidance: None,
  controls.VisionOnly: False,
}
