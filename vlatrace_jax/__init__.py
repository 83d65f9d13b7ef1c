"""Shows why a vision-language-action robot policy acts as it does.

  import vlatrace_jax as vt

  policy = vt.models.load("pi05-tiny")
  out = vt.run(policy, vt.frames("tabletop_goal", count=8), "gen_no_image")

`docs/api.md` lists every public name. Each is imported when it is first used,
so importing this package loads neither JAX nor a simulator.
"""

from typing import TYPE_CHECKING

from vlatrace_jax import lazy
from vlatrace_jax import old_paths

if TYPE_CHECKING:
  from vlatrace_jax import attention
  from vlatrace_jax import cka
  from vlatrace_jax import conformance
  from vlatrace_jax import env
  from vlatrace_jax import envs
  from vlatrace_jax import errors
  from vlatrace_jax import experiments
  from vlatrace_jax import failures
  from vlatrace_jax import knockout
  from vlatrace_jax import localization
  from vlatrace_jax import models
  from vlatrace_jax import patches
  from vlatrace_jax import policy
  from vlatrace_jax import serving
  from vlatrace_jax import sweep
  from vlatrace_jax import task
  from vlatrace_jax import tokens
  from vlatrace_jax.attention_maps import draw_attention
  from vlatrace_jax.interventions.ablation import ablate
  from vlatrace_jax.interventions.hooking import hook
  from vlatrace_jax.interventions.patching import patch
  from vlatrace_jax.interventions.steering import steer
  from vlatrace_jax.observations import Frame
  from vlatrace_jax.open_loop import Output
  from vlatrace_jax.open_loop import run
  from vlatrace_jax.probes.screening import screen
  from vlatrace_jax.runtime.captures import Capture
  from vlatrace_jax.sources import frames

__version__ = "0.1.0"

__all__ = [
  "Capture",
  "Frame",
  "Output",
  "ablate",
  "attention",
  "cka",
  "conformance",
  "draw_attention",
  "env",
  "envs",
  "errors",
  "experiments",
  "failures",
  "frames",
  "hook",
  "knockout",
  "localization",
  "models",
  "patch",
  "patches",
  "policy",
  "run",
  "screen",
  "serving",
  "steer",
  "sweep",
  "task",
  "tokens",
]

old_paths.install()
lazy.attach(
  __name__,
  aliases={
    "Capture": "runtime.captures:Capture",
    "Frame": "observations:Frame",
    "Output": "open_loop:Output",
    "ablate": "interventions.ablation:ablate",
    "draw_attention": "attention_maps:draw_attention",
    "frames": "sources:frames",
    "hook": "interventions.hooking:hook",
    "patch": "interventions.patching:patch",
    "run": "open_loop:run",
    "screen": "probes.screening.screen",
    "steer": "interventions.steering:steer",
  },
)
