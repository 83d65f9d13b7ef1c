"""An accelerator's programs differ from a CPU's, and must give its results."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests import cases
from tests import families
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax.models import unstacked
from vlatrace_jax.runtime import batching

LABELS = ["baseline", "prefill@1w1+gen_no_text", "action:word=drawer"]
EDITS = "ablate=prefix.mlp_out@2+ablate=action.head_out@1h0"
SITES = ["prefix.resid_post", "action.attention"]


def outputs(load):
  policy = load()
  frames = [families.query(policy, seed=seed).frame for seed in range(2)]
  found = [vt.run(policy, frames, label).actions for label in LABELS]
  captured = vt.run(policy, frames, EDITS, capture=SITES)
  return policy, [*found, captured.actions, *captured.activations.values()]


@pytest.mark.parametrize(
  "family",
  [
    "pi05",
    "openvla",
    pytest.param("openvla_oft", marks=pytest.mark.lengthy),
    pytest.param("smolvla", marks=pytest.mark.lengthy),
  ],
)
def test_unrolled_layers_and_split_caches_change_no_result(
  family, checkpoint, tmp_path, monkeypatch
):
  folder = family == "pi05" or families.WRITERS[family](tmp_path)

  def load():
    if family == "pi05":
      return toy.load_policy(checkpoint, dtype="float32")
    return vt.models.load(folder, dtype="float32")

  usual, expected = outputs(load)
  assert not unstacked.is_in(usual.weights)
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  monkeypatch.setattr(batching, "choose_batch_size", lambda *_: 2)
  policy, found = outputs(load)
  assert unstacked.is_in(policy.weights) and policy.digest == usual.digest
  assert np.abs(expected[0] - expected[1]).max() > 1e-3
  for ours, theirs in zip(found, expected, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_an_unstacked_weight_is_read_and_edited_as_a_stack():
  stack = np.random.default_rng(0).normal(size=(3, 2, 4, 5)).astype(np.float32)
  for first_axis in range(3):
    held = jax.device_put(unstacked.Unstacked.of(stack, first_axis))
    assert held.shape == stack.shape
    np.testing.assert_array_equal(held[...], stack)
    held[1, 0] = 0
    assert not held[1, 0].any()
    np.testing.assert_array_equal(held[1, 1], stack[1, 1])


def kernels_in_loops(program):
  """Yields the type and size of each array that a loop's kernels write."""
  for name in re.findall(r"body=%([\w.-]+)", program):
    body = program.partition(f"\n%{name} (")[2].partition("\n}")[0]
    pattern = r"= (\w+)\[([\d,]+)\]\S* (?:fusion|copy|custom-call)\("
    for dtype, shape in re.findall(pattern, body):
      yield dtype, tuple(map(int, shape.split(",")))


needs_linux = pytest.mark.skipif(
  sys.platform != "linux", reason="XLA's GPU compiler is for Linux only"
)


def planned_batches(families, folder):
  """Returns each family's name and batch size, for one card after the other."""
  command = [sys.executable, "-m", "vlatrace_jax.experiments.cli", "benchmark"]
  command += ["--parts=gpu_plan", f"--families={families}"]
  printed = subprocess.run(
    [*command, f"--output_dir={folder}"],
    check=True,
    stdout=subprocess.PIPE,
    text=True,
  ).stdout
  return re.findall(r"^(\w+) +(?:H100|RTX).*?(\d+) +[\d.]+ GB", printed, re.M)


@needs_linux
@pytest.mark.parametrize(
  "family", [*map(cases.lengthy, ["pi0", "openvla_oft", "xvla", "smolvla"])]
)
def test_the_other_families_compile_for_both_cards(family, tmp_path):
  assert [name for name, _ in planned_batches(family, tmp_path)] == [family] * 2


@pytest.mark.slow
@needs_linux
def test_full_size_programs_compile_for_a_gpu_and_copy_no_weights(tmp_path):
  rows = planned_batches("pi05,openvla", tmp_path)
  assert [name for name, _ in rows] == ["pi05"] * 2 + ["openvla"] * 2
  assert rows[0][1] == rows[2][1] == "64" and int(rows[3][1]) < 64
  for family, actions in (("pi05", "64,10,32"), ("openvla", "64,1,7")):
    program = (tmp_path / f"{family}.hlo").read_text()
    assert re.search(rf"ENTRY .* -> \(?f32\[{actions}\]", program)
  # Of OpenVLA's loops, only the vision towers' write anything large.
  written = list(kernels_in_loops(program))
  # One token a row, in a decoding step.
  assert ("bf16", (64, 22016)) in written
  for _, shape in written:
    is_of_llama = {4096, 11008} <= set(shape) or {32, 128} <= set(shape)
    assert not (is_of_llama and np.prod(shape) >= 4096 * 4096), shape
