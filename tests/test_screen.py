"""Open-loop screening."""

import pathlib
import shutil

import jax
import numpy as np
import pytest

from tests import cases
from tests import families
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.benchmarks import probes
from vlatrace_jax.interventions import building
from vlatrace_jax.probes.screening import screen
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import measuring
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import rollout

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
LABELS = ("gen_no_image@1w1", "prefill@0w1", "gen_no_text@2w3h1")


@pytest.fixture(
  scope="module",
  params=[
    "pi05",
    *cases.lengthy_but(["openvla", "openvla_oft"], families.WRITERS),
  ],
)
def family(request, policy, tmp_path_factory):
  if request.param != "pi05":
    folder = tmp_path_factory.mktemp("family") / "step"
    policy = models.load(families.WRITERS[request.param](folder))
  stack = policy.description.stack
  knockouts = [building.parse(it, stack).knockout for it in LABELS]
  return policy, measuring.Screener(policy, 1), knockouts


def test_changes_are_those_of_unshared_knockouts(family):
  policy, screener, knockouts = family
  actor, query = acting.Actor(policy, 1), families.query(policy)
  inputs, described = actor.inputs(query.frame), policy.description
  queries = [query, *(families.query(policy, label) for label in LABELS)]
  chunks = actor.normalized_actions(queries)
  usual, *others = chunks[
    :, : described.replan_steps, : described.action_values
  ]
  expected = [np.sqrt(np.mean((it - usual) ** 2)) for it in others]
  found = screener.changes(inputs, query.noise_seed, knockouts)
  np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
  assert found.any()
  shares = described.family != "openvla_oft"
  assert [*map(screener.shares_prefix, knockouts)] == [shares, False, shares]


@pytest.mark.slow
def test_slopes_are_those_of_a_slightly_soft_mask(family):
  policy, screener, knockouts = family
  query = families.query(policy)
  inputs = families.prepare(policy, query.frame)
  found = screener.slopes(inputs, query.noise_seed, knockouts)
  assert (found > 0).all()
  if policy.description.family != "openvla":  # Whose actions move in jumps.
    noise = querying.noise(query.noise_seed, policy.description.noise_shape)
    act = jax.jit(lambda it: screener.act((policy.weights, inputs), it, noise))
    for knockout, slope in zip(knockouts, found, strict=True):
      less, more = (
        act(jax.tree.map(lambda x, s=s: np.float32(s * x), knockout))
        for s in (-0.03, 0.03)
      )
      signs = np.sign(querying.noise([*query.noise_seed, 1], more.shape))
      expected = np.abs(((more - less) / 0.06 * signs).sum()) / more.size**0.5
      assert slope == pytest.approx(expected, rel=0.03, abs=3e-5)


def test_sharing_the_prefix_saves_fifteen_times_the_arithmetic():
  shared, unshared = probes.screening_flops()
  assert unshared >= 15 * shared > 15 * 2.6e12


@pytest.mark.slow
def test_it_finds_the_planted_layer_and_hands_it_to_a_sweep(
  tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  shared = f"--checkpoint={FIXTURES}/training_v1/c2 --suite=tabletop_goal"
  shared += " --trials=1 --tasks=0,1"
  assert (
    cli.main(f"screen {shared} --conditions=gen_no_image --windows=1".split())
    == 0
  )
  assert "open-loop" in capsys.readouterr().out
  assert (
    cli.main(f"knockout {shared} --ranking=runs/screen --top=1".split()) == 0
  )
  summary = sweep.read("runs/knockout").summary
  assert summary["condition"].tolist() == ["baseline", "gen_no_image@3w1"]

  monkeypatch.setattr(rollout, "run", None)  # Observations are recorded once.
  given = {"output_dir": "runs/screen", "trials": 1, "tasks": [0, 1]}
  opened = (
    models.load(FIXTURES / "training_v1/c2"),
    envs.load("tabletop_goal"),
  )
  ranking = screen.run(*opened, windows=[1], **given)
  assert len(ranking) == 2 * 6 * 3
  for method in screen.METHODS:
    moved = ranking["condition"][ranking[f"open_loop_{method}"] > 0]
    assert len(moved) == 6 and moved.str.contains("@3w1").all()
  with pytest.raises(errors.UserError, match="frames is 2 now and was 5"):
    screen.run(*opened, frames=2, **given)


def test_a_version_1_screen_opens_whole(tmp_path, monkeypatch):
  folder = shutil.copytree(FIXTURES / "screen_v1", tmp_path / "screen")
  stored = (folder / "ranking.csv").read_text()
  monkeypatch.setattr(rollout, "run", None)
  monkeypatch.setattr(measuring.Screener, "changes", None)
  ranking = screen.run(
    *(models.load(), envs.load("tabletop_goal")),
    **{"conditions": ["gen_no_image"], "windows": [1], "heads": ["all"]},
    **{"tasks": [0], "frames": 1, "physics": "mujoco", "output_dir": folder},
  )
  assert ranking["condition"].tolist() == [
    line.split(",")[1] for line in stored.splitlines()[1:]
  ]
