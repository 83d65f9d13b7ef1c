"""The command line: help, flagfiles, bad input and the doctor."""

import re
import subprocess
import sys

from PIL import Image
import pytest

from tests import libero_files
from vlatrace_jax import errors
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import flagfile
from vlatrace_jax.system import host


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_shows_one_commands_flags_without_loading_jax(name):
  module = f"vlatrace_jax.experiments.{name}"
  done = subprocess.run(
    [sys.executable, "-X", "importtime", "-m", module, "--help"],
    capture_output=True,
    text=True,
    check=True,
  )
  assert done.stdout.startswith(f"Usage: vlatrace {name}")
  rolls_out = "--physics" in done.stdout or name == "serve"
  has_no_windows = name in ("eval", "patch", "linear_probe")
  assert ("--windows" in done.stdout) == (rolls_out and not has_no_windows)
  assert ("--family" in done.stdout) == (name == "train")
  imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
  assert "absl.flags" in imported
  assert not {"jax", "mujoco", "numpy"} & imported


def test_reading_results_loads_no_simulator():
  code = "import sys, vlatrace_jax.sweep; sys.exit('mujoco' in sys.modules)"
  assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ("--suite=libero_11", "suite 'libero_11'. Did you mean 'libero_10'"),
    ("--suite=", "--suite is empty"),
    ("--tasks=10", "libero_10, task=10 .* from 0 to 9"),
    ("--tasks=-1", "task '-1'"),
    ("--tasks=3-1", "task '3-1'"),
    ("--tasks=1,,2", "--tasks is empty or has an empty item"),
    ("--conditions=gen_no_imag", "condition 'gen_no_imag'"),
    ("--conditions=prefill@3w1", "layer=3 .* from 0 to 2"),
    ("--conditions=baseline, prefill", "'prefill' belongs to no flag"),
    ("--windows=4", "window of 4"),
    ("--windows=0", "window of 0"),
    ("--windows=wide", "window 'wide'"),
    ("--heads=4", "head=4"),
    ("--physics=bullet", "engine 'bullet'"),
    ("--trials=0", "trials=0"),
    ("--trials=51", "trials=51 is more than the 50"),
    ("--trials=2.5", "--trials=2.5"),
    ("--max_steps=0", "max_steps=0"),
    ("--batch_size=0", "batch_size=0"),
    ("--policy_batch_size=0", "policy_batch_size=0"),
    ("--videos=-1", "videos=-1"),
    ("--seed=-1", "seed=-1"),
    ("--env_seed=-1", "env_seed=-1"),
    ("--action_horizon=0", "action_horizon=0"),
    ("--action_horizon=3", "replan_steps=5 is more than"),
    ("--replan_steps=0", "replan_steps=0"),
    ("--state_in_prompt false", "'false' belongs to no flag"),
    ("--dtype=float16", "dtype 'float16'"),
    ("--openpi_config=pi05_liber", "Did you mean 'pi05_libero'"),
    ("--checkpoint=TMP/none", "TMP/none does not exist"),
    ("--checkpoint=TMP", "TMP holds no checkpoint"),
    ("--tokenizer=TMP/none", "TMP/none does not exist"),
    ("--tokenizer=", "--tokenizer is empty"),
    ("--norm_stats=TMP/none", "TMP/none is neither"),
    ("--libero_root=TMP/none", "TMP/none does not exist"),
    ("--starts_dir=TMP/none", "TMP/none.* does not exist"),
    ("--flagfile=TMP/none", "TMP/none cannot be read"),
    ("--output_dir=gs://bucket/run", "must be a path on this machine"),
    ("--output_dir=TMP/file/run", "TMP/file/run cannot be written"),
    ("--output_dir --trials=3", "--output_dir has no value"),
    ("--trails=3", "Did you mean: trials"),
  ],
)
def test_bad_input_is_named_and_nothing_is_written(
  checkpoint, tmp_path, capsys, flags, message
):
  (tmp_path / "file").touch()
  good = (
    f"--checkpoint={checkpoint} --openpi_config=pi05_libero --suite=libero_10"
  )
  line = f"knockout {good} --output_dir=TMP/run {flags}".replace(
    "TMP", str(tmp_path)
  )
  assert cli.main(line.split()) == 2
  assert re.search(
    message, capsys.readouterr().err.replace(str(tmp_path), "TMP")
  )
  assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
  ("line", "message"),
  [
    ("knokout", "Did you mean 'knockout'"),
    ("knockout --checkpoint=gs://bucket/step", "--suite is required"),
    ("knockout --checkpoint=pi05-tiny/c3", "stage of pi05-tiny 'c3'"),
    ("knockout --checkpoint=pi05_tiny --suite=tabletop_goal", "pi05-tiny"),
    ("knockout --checkpoint=pi05-tiny/c0", "has not learned to act"),
    ("knockout --checkpoint=openvla-tiny/c0", "has not learned to act"),
    ("knockout --openpi_config=pi05_libero", "--openpi_config does not apply"),
    ("knockout --readout=action", "--readout does not apply"),
    ("knockout --checkpoint=openvla-tiny --readout=x", "--readout 'x'"),
    ("knockout --suite=tabletop_gaol", "Did you mean 'tabletop_goal'"),
    ("knockout --physics=warp", "warp cannot run tabletop_spatial"),
    ("knockout --tasks=5", "task=5"),
    ("settle --suite=tabletop_goal", "suite 'tabletop_goal'"),
    ("train --family=pi0", "Did you mean 'pi05'"),
    ("train --stages=c0,c2", "follow one another"),
    ("train --stages=c3", "stage 'c3'"),
    ("train --stages=c2", "Name one as --checkpoint"),
    ("train --steps=5", "one for each of c0,c1,c2"),
    ("train --steps=5,0,5", "steps=0"),
    ("train --steps=1e3,5,5", "must be whole numbers"),
    ("train --episodes=1", "episodes=1"),
    ("train --planted_layer=6", "from 0 to 5"),
    ("train --family=openvla --planted_layer=1", "needs an action expert"),
    ("train --stages=c2 --checkpoint=openvla-tiny/c1", "--family=openvla"),
    ("train --stages=c2 --checkpoint=nowhere", "is no small model"),
    ("knockout --top=3", "--top needs --ranking"),
    ("knockout --ranking=nowhere", "Run `vlatrace screen` first"),
    ("knockout --flagfile=table1", "The built-in ones are"),
    ("mask --conditions=target_grey", "condition 'target_grey'"),
    ("edit --conditions=edit=ketchup", "is for libero_10 task 0"),
    ("edit --conditions=edit=blue_cub", "Did you mean 'blue_cube'"),
    ("edit --suite=tabletop_long", "No edit of the built-in list"),
    ("edit --edits=nowhere.csv", "does not exist"),
    ("localize --layers=6", "from 0 to 5"),
    ("localize --checkpoint=openvla-tiny --camera=wrist", "--camera 'wrist'"),
    ("counterfactual --guidance=high", "a weight such as"),
    ("counterfactual --guide_checkpoint=pi05-tiny/c1", "need each other"),
    ("screen --conditions=target_black", "cannot be screened"),
    ("screen --methods=fast", "method 'fast'"),
    ("trace --probes=masks", "Did you mean 'mask'"),
    ("trace --masks=arm", "condition 'arm'"),
    ("trace --probes=edit --suite=tabletop_long", "no edit is for these"),
    ("report", "Name a run folder"),
    ("report nowhere", "is no run folder"),
    ("download calvin", "download 'calvin'"),
    ("settle --suite=libero_10 --tasks=12", "task=12"),
    ("benchmark --parts=speed", "part 'speed'"),
    ("benchmark --parts=full_size --checkpoint=x", "--checkpoint applies to"),
  ],
)
def test_other_bad_lines(capsys, tmp_path, monkeypatch, line, message):
  monkeypatch.chdir(tmp_path)
  assert cli.main(line.split()) == 2
  assert message in capsys.readouterr().err
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
  "content",
  [
    b"# A study\n--output_dir=my run's#1\n\n--trials=3\n",
    b"\xef\xbb\xbf--output_dir=my run's#1\r\n--trials=3  # few\r\n",
    "--output_dir=my run's#1\n--trials=3".encode("utf-16"),
    b'  --output_dir="my run\'s#1" \\\n  --trials 3\n',
    b"// A study\n--output_dir = my run's#1 --trials='3'",
    "--output_dir=“my run's#1” –-trials=‘3’ // few".encode(),
    "—output_dir=‘my run's#1’ ^\n–trials=„3“".encode(),
    b"--output_dir=my run's#1 --trials=3 `",
  ],
)
def test_flagfiles_as_people_write_them(tmp_path, content):
  (tmp_path / "flags").write_bytes(content)
  expanded = flagfile.expand(
    ["--a", "--flagfile", str(tmp_path / "flags"), "--b"]
  )
  assert expanded == ["--a", "--output_dir=my run's#1", "--trials=3", "--b"]


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("\ntrials=3", "Line 2"),
    ("--flagfile=SELF", "itself"),
    ('--output_dir="my run', "do not enclose"),
    ('--output_dir="my run"/a', "do not enclose"),
  ],
)
def test_bad_flagfiles(tmp_path, text, message):
  file = tmp_path / "flags"
  file.write_text(text.replace("SELF", str(file)))
  with pytest.raises(errors.UserError, match=message):
    flagfile.expand([f"--flagfile={file}"])


def test_dashes_and_quotes_inside_a_value_stay(tmp_path):
  flags = ["--template=a – “b” -3 {}", '--suite="a,b",c', "--labels=1–2"]
  (tmp_path / "flags").write_text(" ".join(flags), encoding="utf-8")
  assert flagfile.expand([f"--flagfile={tmp_path}/flags"]) == flags
  with pytest.raises(errors.UserError, match="has curly quotes"):
    flagfile.expand(["--output_dir=“runs”"])


def test_the_doctor_names_each_fix(tmp_path, monkeypatch, capsys):
  (tmp_path / "bddl_files").mkdir()
  monkeypatch.setenv("MUJOCO_GL", "glfw")
  assert cli.main(["doctor", f"--libero_root={tmp_path}"]) == 1
  said = capsys.readouterr().out
  assert "PROBLEM OpenGL: Unknown headless MUJOCO_GL 'glfw'" in said
  assert re.search(
    r"PROBLEM LIBERO's files: \d+ missing.*\n.*download libero", said
  )


@libero_files.needed
@pytest.mark.skipif(host.has_nvidia_gpu(), reason="It pretends to have a GPU")
def test_the_doctor_notices_an_unused_gpu(tmp_path, monkeypatch, capsys):
  assert cli.main(["doctor", f"--frame={tmp_path}/frame.png"]) == 0
  assert Image.open(tmp_path / "frame.png").size == (512, 256)
  monkeypatch.setattr(host, "has_nvidia_gpu", lambda: True)
  assert cli.main(["doctor"]) == 1
  said = capsys.readouterr().out
  assert "JAX runs on the CPU" in said
  assert "renders in software" in said
