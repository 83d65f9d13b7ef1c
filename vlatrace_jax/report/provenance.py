"""How a run was made, what is approximate in it, and how runs differ."""

from collections.abc import Mapping
import re
from typing import Any

from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.runs import tables
from vlatrace_jax.system import host

# A served run's engine. It keeps episodes that we simulate out of its folder.
CLIENTS_PHYSICS = "client"

_LONGEST_NAME = 32
_STATISTICS = (
  "Rates have Wilson intervals. Conditions share their starts and noise, so a "
  "drop has Tango's paired interval and McNemar's exact test. Every interval "
  "is for one figure at 95%, and for these tasks, not others like them. An "
  "effect is called decided at 5% after Holm's correction for all {} "
  "comparisons of this run. The findings call such an effect clear. Undecided "
  "does not mean absent. Adding trials after a look at the results voids these "
  "tests: to run until the answer is known, use --stop_early."
)
_SEQUENTIAL_STATISTICS = (
  "A cell that could stop early has confidence sequences and a test by betting "
  "instead, which hold wherever it stops. Its rate is marked stopped, or "
  "sequential if it ran every trial."
)
_BRACKETS = "Brackets are 95% intervals."
CONDITIONS = (
  "The baseline is the policy left alone. Every other condition changes "
  "something, and repeats the baseline's starts. Effects are in percentage "
  "points of success. A finding names one only if it is clear, which means "
  f"unlikely to be chance among all the comparisons made. {_BRACKETS}"
)
_MEASURED = 'See "Closed-loop agreement" in docs/measurements.md.'
_OF_LIBERO = (
  "LIBERO runs on MuJoCo 4.2, not the 3.2.3 of published results, and episodes "
  "can part from the original's on contact. With pi05-tiny-libero, 99 of 100 "
  f"ended as there. {_MEASURED}"
)
_OF_BFLOAT16 = (
  "In bfloat16, actions differ slightly from those in float32. With "
  f"pi05-tiny-libero, 29 of 30 episodes ended alike. {_MEASURED}"
)
_OF_WARP = (
  "Warp's physics is in float32. With pi05-tiny-libero and Warp on a CPU, 30 "
  f"of 30 episodes ended as on mujoco. {_MEASURED}"
)
_OF_CLIENTS = (
  "A client simulated these episodes and reported their outcomes. Conditions "
  "are paired as far as it starts a trial alike each time, which vla-eval's "
  "own LIBERO class does not for fixtures."
)
_OF_TABLETOP = (
  "The tabletop is a small stand-in environment. Its results say nothing "
  "about other robots, and its touches are computed from positions."
)


def checkpoint(run: run_lib.Run) -> str:
  """Returns the end of the path of a run's checkpoint."""
  origin = _last_command(run).get("origins", {}).get("checkpoint", "checkpoint")
  return short_name(origin)


def short_name(address: str) -> str:
  """Shortens a checkpoint's address for a legend, between words if it can."""
  *parents, last = address.rstrip("/").split("/")
  name = "/".join([*parents[-1:], last])
  # A step's number says little without its run, and a long name needs no owner.
  if len(name) > _LONGEST_NAME and len(last) >= _LONGEST_NAME // 2:
    name = last
  if len(name) <= _LONGEST_NAME:
    return name
  half = (_LONGEST_NAME - len("...")) // 2
  head = re.sub(r"(?<=.)[-_/ ][^-_/ ]*$", "", name[: half + 1])
  tail = name[len(head) + len("...") - _LONGEST_NAME - 1 :]
  tail = re.sub(r"^[^-_/ ]*[-_/ ](?=.)", "", tail)
  return f"{head}...{tail}"


def is_served(run: run_lib.Run) -> bool:
  """Returns whether a run's episodes came over a socket."""
  return run.manifest.settings.get("physics") == CLIENTS_PHYSICS


def title(run: run_lib.Run) -> str:
  """Returns the heading of a run's report."""
  suites = list(run.manifest.suites)
  where = (
    wording.listed(suites) if len(suites) <= 2 else f"{len(suites)} suites"
  )
  question = "What {} relies on in {}" if run.drops else "How {} does in {}"
  return question.format(checkpoint(run), where)


def introduction(run: run_lib.Run) -> list[str]:
  """Says what was run, and explains the terms that every finding uses."""
  manifest = run.manifest
  policy = checkpoint(run)
  if family := manifest.settings.get("family"):
    policy += f", of the {family} family"
  text = (
    f"This report is on the robot policy {policy}. It rests on "
    f"{len(run.record.entries):,} simulated episodes in "
    f"{wording.listed(list(manifest.suites))}. A suite is a set of tasks. An "
    "episode is one attempt at a task from one start, which is an arrangement "
    "of the scene."
  )
  return [text, CONDITIONS if run.drops else _BRACKETS]


def sections(run: run_lib.Run) -> list[page.Section]:
  """Returns the last section of a run's report."""
  benchmarks = {name.partition("_")[0] for name in run.manifest.suites}
  limits = [_STATISTICS.format(len(run.paired))] if len(run.paired) else []
  if run.results.summary["sequential"].any():
    limits.append(_SEQUENTIAL_STATISTICS)
  if is_served(run):
    limits.append(_OF_CLIENTS)
  elif benchmarks & {"libero", "own"}:
    limits.append(_OF_LIBERO)
  limits += [_OF_TABLETOP] if "tabletop" in benchmarks else []
  if run.manifest.settings.get("dtype") == "bfloat16":
    limits.append(_OF_BFLOAT16)
  if run.manifest.settings.get("physics") == "warp":
    limits.append(_OF_WARP)
  made = page.facts("made", "All of it is in manifest.json.", _facts(run))
  return [page.Section("How it was made", [*limits, made])]


def settings_table(name: str, manifest: Mapping[str, Any]) -> page.Table:
  """Returns how an open-loop probe's folder was made."""
  facts = {
    **{f"{what} from": origin for what, origin in manifest["origins"].items()},
    **manifest["settings"],
    "packages": host.describe(manifest["versions"]),
  }
  return page.facts(name, "The settings.", facts)


def side_by_side(runs: Mapping[str, run_lib.Run]) -> page.Section:
  """Lays out the rates of several runs, and the settings that differ."""
  cells = dict.fromkeys(cell for run in runs.values() for cell in run.rates)
  rates = [["condition", "suite", *runs]] + [
    [
      *cell,
      *(
        tables.cell(run.rates[cell]) if cell in run.rates else ""
        for run in runs.values()
      ),
    ]
    for cell in cells
  ]
  facts_by_run = [_facts(run) for run in runs.values()]
  settings = [["what", *runs]]
  for name in dict.fromkeys(name for facts in facts_by_run for name in facts):
    values = [str(facts.get(name, "")) for facts in facts_by_run]
    if len(set(values)) > 1:
      settings.append([name, *values])
  return page.Section(
    "Side by side",
    [
      page.Table(
        "side_by_side", "Success in each run.", rates, folded=len(rates) > 40
      ),
      page.Table("differences", "How the runs differ.", settings),
    ],
  )


def _last_command(run: run_lib.Run) -> Mapping[str, Any]:
  # The command that ran episodes knows its renderer; a later one may not.
  number = max((entry.run for entry in run.record.entries.values()), default=-1)
  return run.manifest.runs[number] if run.manifest.runs else {}


def _facts(run: run_lib.Run) -> dict[str, Any]:
  manifest, last = run.manifest, _last_command(run)
  shown = ("max_steps", "env_seed", "unnorm_key", "resize", "checkpoint")
  return {
    **{
      f"{what} from": origin for what, origin in last.get("origins", {}).items()
    },
    "checkpoint digest": manifest.checkpoint_digest,
    **manifest.settings,
    **{
      name: ", ".join(f"{key} {suite[key]}" for key in shown if key in suite)
      for name, suite in manifest.suites.items()
    },
    "episodes": len(run.record.entries),
    "device": last.get("device", ""),
    "renderer": last.get("renderer", {}).get("renderer", "none yet"),
    "packages": host.describe(last.get("versions", {})),
  }
