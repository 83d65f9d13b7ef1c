"""The manual's commands and examples, and the papers' flagfiles, made small."""

import doctest
import json
import pathlib
import re
import shutil

from absl import flags
import numpy as np
from PIL import Image
import pytest

from tests import cases
from tests import libero_files
from tests.parity import reference
from vlatrace_jax import envs
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import flagfile
from vlatrace_jax.report import page

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# They need a network or minutes, and have tests of their own.
ONLY_PARSED = (
  "download",
  "settle",
  "train",
  "doctor",
  "selftest",
  "benchmark",
  "agreement",
  "serve",
)
LENGTHY_PAGES = (
  "trace",
  "representations",
  "checkpoints",
  "tiny-models",
  "devices",
  "sweeps",
  "failures",
  "robustness",
  "tutorial",
)


@pytest.fixture
def workplace(tmp_path, monkeypatch, checkpoint):
  """Holds small stand-ins for what the manual's reader would have."""
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])
  for name in ("pi05_libero/C2", "TRAINING_RUN/10", "TRAINING_RUN/20"):
    shutil.copytree(checkpoint, name)
  shutil.copytree(ROOT / "tests/fixtures/training_v1", "runs/planted")
  images = tmp_path / "coco/val2017"
  images.mkdir(parents=True)
  stored = {"images": [], "annotations": []}
  for number, pixels in enumerate(
    np.random.randint(0, 255, (5, 9, 9, 3), "u1")
  ):
    Image.fromarray(pixels).save(images / f"{number}.jpg")
    stored["images"].append({"id": number, "file_name": f"{number}.jpg"})
    caption = {
      "id": number,
      "image_id": number,
      "caption": "bowl " * (number + 1),
    }
    stored["annotations"].append(caption)
  rows = [f"coco/val2017/{number}.jpg,bowl {number}" for number in range(5)]
  (tmp_path / "frames.csv").write_text("\n".join(["image,instruction", *rows]))
  (tmp_path / "coco/annotations").mkdir()
  (tmp_path / "coco/annotations/captions_val2017.json").write_text(
    json.dumps(stored)
  )


def parsed(name, arguments):
  command = __import__(
    f"vlatrace_jax.experiments.{name}", fromlist=[name]
  ).COMMAND
  values = flags.FlagValues()
  command.define(values)
  command._parse(values, arguments)
  return values


def run_small(name, arguments, *more):
  values, small = parsed(name, arguments), []
  # Datasets have tests of their own.
  if name in ONLY_PARSED or ("data" in values and values.data):
    return
  if re.search("libero_(plus|pro)_", " ".join(arguments)):  # So have those.
    return
  if name == "replay":  # The page's runs were cut to one start.
    small = ["--task=0", "--trial=0"]
  elif name == "cka":
    small = ["--sample_count=4"]
    if values.samples:
      for suite in values.samples[1:]:
        envs.load(suite)
      samples = values.samples[0].replace("libero_10", "tabletop_goal")
      small.append(f"--samples={samples}")
    if len(values.checkpoint) == 3:
      small.append(
        "--checkpoint=pi05_libero/C2,TRAINING_RUN/10,TRAINING_RUN/20"
      )
  elif name not in ("report", "merge", "compare"):
    small = ["--tasks=0", "--trials=1", "--max_steps=1", "--batch_size=2"]
    suites = [envs.load(it).name for it in values.suite or ["tabletop_goal"]]
    small.append(f"--suite={suites[0]}")
    if suites[0].startswith("libero"):
      small += ["--checkpoint=pi05_libero/C2", "--windows=all"]
    if suites[0].startswith("libero_cf"):
      if not (reference.ROOT and (reference.ROOT / "libero_cf").is_dir()):
        return
      small += [f"--libero_cf_root={reference.ROOT}/libero_cf", "--tasks=2"]
    if name == "linear_probe":  # It splits its episodes three ways.
      small += ["--trials=3", "--max_steps=10"]
    if name == "trace":
      small += ["--masks=arm_black", "--windows=all"]
      # Other tests run the probes that take long to compile.
      small += ["--probes=knockout,mask,edit"]
  assert cli.main([name, *arguments, *small, *more]) == 0, arguments


def commands_in(block):
  lines = re.findall(r"^vlatrace (.*?)(?: &&)?$", block, re.M)
  return [(name, arguments) for name, *arguments in map(str.split, lines)]


def blocks_of(file):
  return re.findall(r"^```(\w+)\n(.*?)^```", file.read_text(), re.M | re.S)


@pytest.mark.parametrize("file", PAGES, ids=lambda it: it.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(file):
  for kind, block in blocks_of(file):
    for command in commands_in(block) if kind == "sh" else []:
      parsed(*command)
  for link in re.findall(r"\]\((?!http)([^)#]+)", file.read_text()):
    assert (file.parent / link).exists(), link


def runs_a_command(file):
  return any(
    name not in ONLY_PARSED
    for kind, block in blocks_of(file)
    if kind == "sh"
    for name, _ in commands_in(block)
  )


def python_examples(file):
  return [block for kind, block in blocks_of(file) if kind == "python"]


WITH_COMMANDS = list(filter(runs_a_command, PAGES))
# That page's example is a module, which test_extending.py puts to work.
WITH_PYTHON = [
  file for file in PAGES if python_examples(file) and file.stem != "extending"
]


def test_the_pages_commands_and_examples_are_found():
  """Or a change to the blocks' markup would leave the tests below no cases."""
  assert {"README", "knockouts", *LENGTHY_PAGES} <= {
    file.stem for file in WITH_COMMANDS
  }
  assert {"api", "serving", "sweeps"} <= {file.stem for file in WITH_PYTHON}


@pytest.mark.slow
@libero_files.needed
@pytest.mark.parametrize(
  "file",
  [
    cases.lengthy(file) if file.stem in LENGTHY_PAGES else file
    for file in WITH_COMMANDS
  ],
  ids=lambda file: file.name,
)
def test_a_pages_commands_run(file, workplace):
  for kind, block in blocks_of(file):
    if kind == "csv" and block.startswith("id,"):
      pathlib.Path("edits.csv").write_text(block)
    elif kind == "sh":
      for command in commands_in(block):
        run_small(*command)


@pytest.mark.slow
@pytest.mark.parametrize("file", WITH_PYTHON, ids=lambda file: file.name)
def test_a_pages_python_examples_run(file, workplace, capsys):
  names = {}
  for example in python_examples(file):
    exec(example, names)
    printed = capsys.readouterr().out
    assert printed.strip() or "print(" not in example


def test_the_localization_example():
  file = str(ROOT / "docs/behaviour.md")
  outcome = doctest.testfile(file, module_relative=False, encoding="utf-8")
  assert outcome.attempted and not outcome.failed


@pytest.mark.slow
@libero_files.needed
@pytest.mark.parametrize(
  "name",
  [
    "cka",
    "edit",
    "counterfactual",
    *map(cases.lengthy, ["knockout", "localize", "mask"]),
  ],
)
def test_the_papers_flagfiles_run(name, workplace):
  files = sorted(flagfile.SHIPPED.glob("*.flags"))
  commands = [re.match(r"# vlatrace (\w+):", it.read_text())[1] for it in files]
  assert name in commands and set(commands) <= cli.COMMANDS.keys()
  for file, of in zip(files, commands, strict=True):
    parsed(of, [f"--flagfile={file.stem}"])
  for file in [
    it for it, of in zip(files, commands, strict=True) if of == name
  ]:
    # In one folder, what the studies share is played once.
    more, given = ["--output_dir=shared"], [f"--flagfile={file.stem}"]
    if name != "cka":
      windows = parsed(name, given).windows
      more += [f"--windows={','.join(windows)}", "--batch_size=16"]
      more += ["--suite=libero_10"] * (name in ("mask", "knockout"))
    run_small(name, given, *more)
    if name not in ("cka", "counterfactual"):
      assert not sweep.read("shared").summary["errors"].any()
