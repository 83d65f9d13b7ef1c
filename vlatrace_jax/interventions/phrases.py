"""Turns a condition's label into words, for a reader who does not know it."""

import functools

from vlatrace_jax import errors
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import controls
from vlatrace_jax.interventions import guidance
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import labels
from vlatrace_jax.interventions import masking
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import perturbations
from vlatrace_jax.interventions import timing as timing_lib

_NO_MIXING = "when image and text tokens cannot read each other"
_KNOCKOUTS = {
  "prefill": _NO_MIXING,
  "prefill_no_vl": _NO_MIXING,
  "prefill_no_image": "when text tokens cannot read the images",
  "gen_no_image": "without direct access to the images",
  "gen_no_text": "without direct access to the text",
  "gen_no_instruction": "without direct access to the instruction",
  "gen_no_structure": "without direct access to the prompt's fixed tokens",
  "gen_structure_only": "without direct access to images or instruction",
  "gen_no_newline": "without direct access to the prompt's last token",
  "gen_no_prompt": "without direct access to the inner tokens of the prompt",
}
_KEYS = {
  "image": "the images",
  "text": "the text",
  "instruction": "the instruction",
  "main": "the main camera",
  "wrist": "the wrist camera",
  "proprio": "the robot's state",
}
_PERTURBATIONS = {
  "camera": "with the main camera moved",
  "light": "in other light",
  "colour": "with the table and the floor recoloured",
  "start_pose": "with the hand starting elsewhere",
  "objects": "with the objects shifted",
  "distractors": "with objects added",
  "noise": "with noisy images",
  "blur": "with blurred images",
  "paraphrase": "with the instruction reworded",
}
_REGIONS = {"target": "the task's objects", "distractor": "the other objects"}


@functools.lru_cache(maxsize=4096)
def of(label: str) -> str | None:
  """Returns a phrase such as `with the gripper hidden`, if there is one."""
  try:
    terms = labels.read(label)
  except errors.UserError:  # It was made in Python.
    return None
  parts = []
  for term in terms:
    if (words := _of_intervention(term.intervention)) is None:
      return None
    parts.append(words + _of_timing(term.timing))
  return " and ".join(parts)


def _of_intervention(intervention: base.Intervention) -> str | None:
  match intervention:
    case knockouts.AttentionKnockout(name=name, place=place) if ":" in name:
      queries, keys = name.split(":", 1)
      keys = _KEYS.get(keys, f"the {keys} tokens")
      if queries == "action":
        return f"without direct access to {keys}{_of_place(place)}"
      return f"when {queries} tokens cannot read {keys}{_of_place(place)}"
    case knockouts.AttentionKnockout(name=name) if name in _KNOCKOUTS:
      return _KNOCKOUTS[name] + _of_place(intervention.place)
    case masking.VisualMask(region=region, fill=fill):
      done = "pixelated" if fill == "mosaic" else "hidden"
      return f"with {_REGIONS.get(region, f'the {region}')} {done}"
    case controls.VisionOnly():
      return "with no instruction"
    case controls.LanguageOnly():
      return "with no access to the images at all"
    case controls.NoFilm():
      return "with the instruction kept out of FiLM"
    case guidance.Guidance():
      return "with guidance towards the instruction"
    case perturbations.Perturbation(kind=kind):
      return _PERTURBATIONS.get(kind)
  return None


def _of_place(place: base.Place) -> str:
  text = ""
  if place.heads:
    text += f" in {notation.in_words('head', place.heads)}"
  if place.center is not None and place.width > 1:
    text += f" in the {place.width} layers around layer {place.center}"
  elif layers := place.listed if place.center is None else [place.center]:
    text += f" at {notation.in_words('layer', layers)}"
  return text


def _of_timing(timing: timing_lib.Timing) -> str:
  text = ""
  if timing.grasped is not None:
    text += f" {'after' if timing.grasped else 'before'} the first grasp"
  if timing.steps is not None:
    first, last = timing.steps
    text += f" from step {first}" + ("" if last is None else f" to {last}")
  if timing.denoising_steps:
    text += f" at {notation.in_words('denoising step', timing.denoising_steps)}"
  return text
