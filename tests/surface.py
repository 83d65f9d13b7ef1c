"""Describes what users' programs and folders depend on, as plain data.

`fixtures/release_0_1/surface.json` holds this description of release 0.1. To
describe another release, run this file with that release first on the path.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pathlib
import pkgutil
import sys
import tempfile

from absl import flags

from tests import families
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli

# The documented calls, and the types that they and the protocols mention.
PUBLIC = {
  "attention": "mask attend",
  "behaviour.briefs": (
    "Brief Change Goal Scenery UnplayableError Verdict names_in predicate"
  ),
  "behaviour.patches": "Geometry",
  "behaviour.recording": "Attention",
  "cka": (
    "Accumulator drift interval layerwise linear_cka pairwise "
    "permutation_floor random_floor rbf_cka"
  ),
  "conformance": "check",
  "env": (
    "AbsoluteSuite DeviceEnv Env Observation ProbedEnv ProbedSuite Progress "
    "SeededSuite Suite Task"
  ),
  "envs": "load",
  "envs.libero.downloading": "download",
  "envs.libero.settling": "record",
  "envs.remote": "adapt",
  "errors": "UserError",
  "experiments.checkup": "Finding examine",
  "experiments.cka": "run",
  "experiments.cli": "main",
  "experiments.merge": "run",
  "experiments.report": "run",
  "experiments.training.course": "Settings train",
  "extending.problems": "Problem",
  "knockout": "Knockout Stack none",
  "localization": "chance hit iou mass top",
  "models": "load",
  "policy": (
    "Description DirectPolicy Encoder Inputs Pattern PerSuite Policy "
    "PromptDropper Taps TokenPolicy Watchable"
  ),
  "report.folders": "Results",
  "representations.study": "Results",
  "screening.screen": "run",
  "serving.server": "Options Server openpi vla_eval",
  "sweep": "Attention Results read run",
  "tokens": "Role",
}

KNOCKOUTS = [
  "baseline",
  "prefill",
  "prefill_no_vl",
  "prefill_no_image",
  "gen_no_image",
  "gen_no_text",
  "gen_no_instruction",
  "gen_no_prompt",
  "gen_structure_only",
  "action:main",
  "text:image",
  "gen_no_image@1",
  "gen_no_image@1w3",
  "gen_no_text@0w1h1",
  "gen_no_text@allh0h1",
  "prefill+gen_no_image",
  "prefill+gen_no_text@1w1",
  "prefill@0+gen_no_image@1",
]
LANGUAGE = [
  "vision_only",
  "language_only",
  "vision_only+language_only",
  "vision_only+gen_no_image@1w1",
  "language_only+gen_no_text",
  "guidance=1.5",
  "guidance=1.50",
  "guidance=0",
  "guidance=-0",
  "guidance=1",
  "guidance=-.5",
  "guidance=2+language_only",
  "gen_no_text@1w3+guidance=2",
]
MASKS = [
  f"{region}_{fill}"
  for region in ("target", "gripper", "robot", "arm", "background")
  for fill in ("background", "black", "mosaic")
]
BUILT_IN_EDITS = [
  "edit=blue_cube",
  "edit=yellow_capsule",
  "edit=on_the_mat",
  "edit=move_cube",
  "edit=swap_cubes",
  "edit=no_blue_cube",
  "edit=swap_colours",
]
COMBINED = [
  "gen_no_structure",
  "gen_no_newline",
  "action:wrist",
  "guidance_va=1.5",
  "guidance_va=0+target_black",
  "target_black+gen_no_image@4w3",
  "target_mosaic+vision_only",
  "edit=move_cube+vision_only",
  "edit=swap_cubes+arm_black+guidance=1.5+prefill@2w3",
  "prefill@2w3+guidance=1.5+arm_black+edit=swap_cubes",
]
USER_EDITS = """\
id,suite,task,type,instruction,object,replacement,goal,dx,dy,colour
reworded,tabletop_goal,0,instruction,Place the café's cube,,,,,,
new goal,,t1,,put the ball on the plate,,,on ball plate,,,
shifted,tabletop_goal,0,move,,red cube,,,-0.02,0.035,
shifted,tabletop_goal,1,move,,blue cube,,,0.01,,
mixed,tabletop_goal,0,swap,,red cube,blue cube,,,,
mixed,tabletop_goal,0,remove,,green ball,,,,,
mixed,tabletop_goal,0,recolor,,cube_2,,,,,Green
"""
USER_EDIT_LABELS = [
  "edit=reworded",
  "edit=new_goal",
  "edit=shifted",
  "edit=mixed",
]


class _AbsoluteToySuite(toy.Suite):
  def with_absolute_actions(self):
    return self


def digests(folder):
  """Returns the digest that a run folder stores for each kind of label."""
  edits = folder / "edits.csv"
  edits.write_text(USER_EDITS, encoding="utf-8")
  pi05, tabletop = models.load("pi05-tiny"), envs.load("tabletop_goal")
  xvla = models.load(families.write_xvla(folder / "xvla_checkpoint"))
  return {
    "pi05": _stored_digests(
      folder / "pi05",
      pi05,
      tabletop,
      conditions=KNOCKOUTS + LANGUAGE + MASKS + BUILT_IN_EDITS + COMBINED,
      guide=models.load("pi05-tiny/c1"),
    ),
    "user_edits": _stored_digests(
      folder / "user_edits",
      pi05,
      tabletop,
      conditions=USER_EDIT_LABELS,
      edits=edits,
    ),
    "windows": _stored_digests(
      folder / "windows",
      pi05,
      tabletop,
      conditions=["prefill@0+gen_no_image", "arm_black+gen_no_text"],
      windows=["all", 3],
      heads=["all", 1],
    ),
    "openvla": _stored_digests(
      folder / "openvla",
      models.load("openvla-tiny"),
      tabletop,
      conditions=KNOCKOUTS + LANGUAGE,
    ),
    "xvla": _stored_digests(
      folder / "xvla",
      xvla,
      _AbsoluteToySuite(),
      conditions=KNOCKOUTS + LANGUAGE,
    ),
  }


def _stored_digests(folder, policy, suite, **options):
  # This shard holds no episode, so the manifest is written and nothing is run.
  results = sweep.run(
    policy,
    suite,
    output_dir=folder,
    trials=1,
    shard="0/999999937",
    report=False,
    **options,
  )
  assert results.episodes.empty
  return json.loads((folder / "manifest.json").read_text())["conditions"]


def public_names():
  return [
    f"{module}:{name}"
    for module, names in PUBLIC.items()
    for name in names.split()
  ]


def describe(public_name):
  """Returns a function's parameters, or a class's fields and methods."""
  found = pkgutil.resolve_name(f"vlatrace_jax.{public_name}")
  if not inspect.isclass(found):
    return {"call": _parameters(found)}
  if issubclass(found, enum.Enum):
    return {"values": {member.name: member.value for member in found}}
  described = {
    name: _parameters(member) if inspect.isfunction(member) else []
    for name, member in inspect.getmembers(found)
    if not name.startswith("_")
    and (inspect.isfunction(member) or isinstance(member, property))
  }
  if dataclasses.is_dataclass(found) or issubclass(found, tuple):
    fields = _parameters(found)
    described["call"] = [field for field in fields if field[0][0] != "_"]
  return described


def _parameters(function):
  """Returns the name, kind and default of each parameter."""
  return [
    [name, parameter.kind.name, _default(parameter.default)]
    for name, parameter in inspect.signature(function).parameters.items()
  ]


def _default(value):
  if value is inspect.Parameter.empty:
    return "required"
  is_plain = value is None or isinstance(value, (int, float, str, tuple))
  return repr(value) if is_plain else "optional"


def command_flags(command):
  """Returns the type of each of a command's flags."""
  values = flags.FlagValues()
  module = importlib.import_module(f"vlatrace_jax.experiments.{command}")
  module.COMMAND.define(values)
  return {name: values[name].flag_type() for name in values}


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    described = {
      "digests": digests(pathlib.Path(scratch)),
      "names": {name: describe(name) for name in public_names()},
      "flags": {command: command_flags(command) for command in cli.COMMANDS},
    }
  # One line for each group of digests, name and command.
  parts = [
    f'"{part}": {{\n'
    + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in rows.items())
    + "\n}"
    for part, rows in described.items()
  ]
  pathlib.Path(sys.argv[1]).write_text("{" + ",\n".join(parts) + "}\n")
