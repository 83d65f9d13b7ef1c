"""`module:factory`, and the manual's own policy and world."""

import json
import pathlib
import re
import subprocess
import sys

import pytest

from tests import own
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.conformance import test_inputs
from vlatrace_jax.experiments import cka
from vlatrace_jax.experiments import cli
from vlatrace_jax.plugins import factories
from vlatrace_jax.probes.representations import checkpoint_list
from vlatrace_jax.report import page

PAGE = pathlib.Path(__file__).parents[1] / "docs/extending.md"
LAB = """
from tests.own import Encoder, Policy, Suite
made, number = [], 3
def policy(replan_steps=2):
  made.append(replan_steps)
  return Policy(replan_steps=replan_steps)
def broken():
  return {}["weights"]
def forgetful():
  Policy()
def bare():
  return object()
"""
BOTH = ["--checkpoint=my_lab:policy", "--suite=my_lab:Suite"]


@pytest.fixture
def lab(tmp_path, monkeypatch):
  """Makes the current folder, which is not on the path, hold a module."""
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, "path", [it for it in sys.path if it])
  monkeypatch.setattr(sys, "dont_write_bytecode", True)
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])
  (tmp_path / "my_lab.py").write_text(LAB)
  yield tmp_path / "my_lab.py"
  sys.modules.pop("my_lab", None)


def blocks(kind):
  return re.findall(rf"^```{kind}\n(.*?)^```", PAGE.read_text(), re.M | re.S)


def check_the_manuals_results():
  results = sweep.read("runs/own")
  rates = results.summary.set_index("condition")["rate"]
  assert rates["baseline"] >= 0.9 and rates["gen_no_image"] <= 0.5
  assert rates["prefill@1"] == rates["baseline"]


@pytest.mark.slow
def test_the_manuals_example_runs_and_a_knockout_has_an_effect(lab):
  (code,), (commands,) = blocks("python"), blocks("shell")
  lab.write_text(code)
  for line in commands.splitlines():
    assert cli.main(line.split()[1:]) == 0
  check_the_manuals_results()


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_console_script_finds_a_module_in_the_current_folder(lab):
  lab.write_text(*blocks("python"))
  script = pathlib.Path(sys.executable).with_name("vlatrace")
  for _ in range(2):  # The second process resumes the first one's folder.
    subprocess.run(
      [script, *blocks("shell")[0].split("vlatrace")[2].split()], check=True
    )
  check_the_manuals_results()


@pytest.mark.parametrize(
  "name",
  ["gs://a/b", "owner/name@a:b", "run:1", "a/b:c", "a:b:c", "here:now", ":f"],
)
def test_other_names_with_a_colon_keep_their_meaning(name, lab):
  pathlib.Path("here:now").mkdir()
  assert not factories.is_factory(name)
  assert factories.is_factory("there:now")
  assert not factories.is_factory(pathlib.Path("there:now"))


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ("--checkpoint=no_lab:make", "no module no_lab in"),
    ("--checkpoint=my_lab.py:policy", "write my_lab:make"),
    ("--checkpoint=my_lab:polcy", "Did you mean 'policy'"),
    ("--checkpoint=my_lab:number", "Name a function"),
    (
      "--checkpoint=my_lab:broken",
      r"KeyError: 'weights' \(.*my_lab.py, line 8",
    ),
    ("--checkpoint=my_lab:forgetful", "returned None"),
    ("--checkpoint=my_lab:bare", "policy.weights.*\n.*policy.encode"),
    ("--checkpoint=needy:make", "importing needy raised .*'absent_library'"),
    ("--suite=my_lab:bare", "suite.tasks.*\n.*max_steps.*\n.*suite.open"),
    ("--dtype=float32", "--dtype does not apply to --checkpoint=my_lab:policy"),
    ("--env_seed=7", "--env_seed does not apply to --suite=my_lab:Suite"),
    ("--libero_root=.", "--libero_root does not apply"),
    ("--physics=mujoco", "--physics=mujoco does not apply"),
    ("--conditions=target_black", "does not describe its objects"),
  ],
)
def test_bad_factories_and_flags_are_refused(flags, message, lab, capsys):
  pathlib.Path("needy.py").write_text("import absent_library")
  assert cli.main(["knockout", *BOTH, flags]) == 2
  assert re.search(message, capsys.readouterr().err)
  assert not pathlib.Path("runs").exists()


def test_a_run_resumes_until_its_code_or_its_flags_change(lab):
  def run(**given):
    sys.modules.pop("my_lab", None)
    return sweep.run(
      *(models.load("my_lab:policy", **given), envs.load("my_lab:Suite")),
      **{"conditions": ["baseline"], "trials": 1, "report": False},
      output_dir="run",
    )

  assert set(run(replan_steps=1).episodes["suite"]) == {"my_lab-Suite"}
  lab.write_text(LAB + "# A comment.\n")
  run(replan_steps=1)
  with pytest.raises(errors.UserError, match="replan_steps is 2 now"):
    run(replan_steps=2)
  lab.write_text(LAB + "number = 4\n")
  with pytest.raises(errors.UserError, match="would not start as it did"):
    run(replan_steps=1)


@pytest.mark.parametrize("field", ["settings", "suite_settings"])
def test_a_setting_that_is_dropped_or_added_is_a_change(field, tmp_path):
  def run(folder, trials, **settings):
    return sweep.run(
      *(own.Policy(**{field: settings}), own.Suite()),
      **{"conditions": ["baseline"], "trials": trials, "report": False},
      output_dir=tmp_path / folder,
    )

  run("with", 1, gain=2)
  with pytest.raises(errors.UserError, match="gain is unset now and was 2"):
    run("with", 2)
  assert len(run("with", 2, gain=2).episodes) == 4
  run("without", 1)
  with pytest.raises(errors.UserError, match="gain is 2 now and was unset"):
    run("without", 2, gain=2)


def test_trace_checks_and_opens_each_policy_once(lab, monkeypatch, capsys):
  panels, panel = [], test_inputs.TestInputs
  monkeypatch.setattr(
    test_inputs, "TestInputs", lambda *it: panels.append(1) or panel(*it)
  )
  small = ["--conditions=gen_no_image", "--windows=all", "--trials=1"]
  guide = "--guide_checkpoint=my_lab:policy"
  assert cli.main(["trace", *BOTH, *small, guide]) == 0
  assert len(panels) == 1 and sys.modules["my_lab"].made == [2, 2]
  assert "mask is left out: my_lab-Suite is no" in capsys.readouterr().err
  del sys.modules["my_lab"]
  assert cli.main(["report", "runs/trace"]) == 0
  assert "my_lab" not in sys.modules


def test_a_name_in_a_studys_manifest_is_never_imported(lab):
  run = lab.with_name("run")
  run.mkdir()
  known = {"my_lab:policy": {"run": str(run), "step": 1}}
  (member,) = checkpoint_list.find([run], None, known, {})
  with pytest.raises(errors.UserError, match="Restore its manifest"):
    member.open()
  assert "my_lab" not in sys.modules


@pytest.mark.slow
@pytest.mark.lengthy
def test_cka_takes_a_factory(lab):
  given = {"samples": ["tabletop_goal"], "sample_count": 12}
  results = cka.run(["my_lab:Encoder", "pi05-tiny"], **given)
  layers = results.tables["cross_modal"].query("checkpoint == 'my_lab:Encoder'")
  assert len(layers) == own.DEPTH
  stored = json.loads(pathlib.Path("runs/cka/manifest.json").read_text())
  assert stored["checkpoints"]["my_lab:Encoder"]["family"] == "least"
  with pytest.raises(errors.UserError, match=r"policy\.prepare_probe"):
    cka.run(["my_lab:policy"], **given)
  with pytest.raises(errors.UserError, match="--dtype does not apply"):
    cka.run(["my_lab:Encoder"], dtype="bfloat16", **given)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cka_gives_a_factory_any_precision_that_was_typed(dtype, lab):
  (member,) = checkpoint_list.find(
    ["my_lab:Encoder"], None, {}, {"dtype": dtype}
  )
  with pytest.raises(errors.UserError, match="--dtype does not apply"):
    member.open()
