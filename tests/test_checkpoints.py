"""Checkpoints as Orbax writes them, and as they arrive damaged."""

import json
import shutil

from flax import traverse_util
import jax
import jax.numpy as jnp
import numpy as np
from orbax import checkpoint as ocp
import pytest

from tests import servers
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import recipe

STATISTICS = "assets/physical-intelligence/libero/norm_stats.json"
EMBEDDING = "PaliGemma/llm/embedder/input_embedding"


@pytest.fixture(scope="module")
def arrays(checkpoint):
  """Orbax's own reading of the synthetic checkpoint."""
  tree = ocp.PyTreeCheckpointer().restore(checkpoint / "params")["params"]
  flat = traverse_util.flatten_dict(tree, sep="/")
  return {name.removesuffix("/value"): array for name, array in flat.items()}


@pytest.fixture
def copy(checkpoint, tmp_path):
  return shutil.copytree(checkpoint, tmp_path / "step")


def resave(step, arrays, chunk_bytes=None, **handler_options):
  tree = {"params": traverse_util.unflatten_dict(arrays, sep="/")}
  save_args = jax.tree.map(
    lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree
  )
  ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler_options)).save(
    step / "params", args=ocp.args.PyTreeSave(tree, save_args), force=True
  )


def same_weights(first, second):
  leaves = [jax.tree.leaves(model.weights) for model in (first, second)]
  return all(map(np.array_equal, *leaves))


@pytest.mark.parametrize(
  "options",
  [{}, {"use_ocdbt": False}, {"use_zarr3": True}, {"chunk_bytes": 2048}],
  ids=str,
)
def test_every_orbax_layout_gives_the_same_weights(
  copy, arrays, policy, options
):
  resave(copy, arrays, **options)
  assert same_weights(toy.load_policy(copy), policy)
  store = orbax_store.Store(copy / "params")
  assert openpi_weights.Checkpoint(store).config == toy.CONFIG


def test_weights_stored_in_bfloat16(copy, arrays):
  halved = {name: array.astype(jnp.bfloat16) for name, array in arrays.items()}
  resave(copy, halved)
  np.testing.assert_array_equal(
    toy.load_policy(copy).weights.embedding[...],
    halved[EMBEDDING].astype(np.float32),
  )


def test_one_changed_value_changes_the_digest(copy, arrays, policy):
  resave(copy, arrays)
  assert toy.load_policy(copy).digest == policy.digest
  changed = arrays[EMBEDDING].copy()
  changed[-1, -1] += 1e-3
  resave(copy, arrays | {EMBEDDING: changed})
  assert toy.load_policy(copy).digest != policy.digest


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"time_mlp_in/bias": None}, "lacks time_mlp_in/bias"),
    ({"extra/head": np.ones(2)}, "also holds extra/head"),
    ({"state_proj/kernel": np.ones(2)}, "is a π0"),
    ({"PaliGemma/llm/layers/mlp/linear_lora_a": np.ones(2)}, "lacks .*lora"),
    ({"time_mlp_in/bias": np.ones(5)}, r"time_mlp_in/bias is \(5,\)"),
    ({EMBEDDING: np.ones(5)}, "should have 2 axes"),
    ({"time_mlp_in/bias": np.full(12, np.nan)}, "NaN"),
    ({"time_mlp_in/bias": np.ones(12, np.int8)}, "int8"),
  ],
)
def test_foreign_weights_are_named(copy, arrays, change, message):
  resave(copy, {k: v for k, v in (arrays | change).items() if v is not None})
  with pytest.raises(errors.UserError, match=message):
    _ = toy.load_policy(copy).weights


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}], ids=str)
@pytest.mark.parametrize("damage", ["cut", "delete"])
def test_damage_to_any_file_is_refused_or_harmless(
  copy, arrays, policy, options, damage
):
  resave(copy, arrays, **options)
  stored = sorted(f for f in (copy / "params").rglob("*") if f.is_file())
  refused = 0
  for file in stored[:16] + stored[16:][-4:]:
    content = file.read_bytes()
    file.unlink()
    if damage == "cut":
      file.write_bytes(content[: len(content) // 2])
    try:
      assert same_weights(toy.load_policy(copy), policy), file
    except errors.UserError as error:
      assert "truncated" in str(error) and str(copy) in str(error)
      refused += 1
    file.write_bytes(content)
  assert refused >= 3


def test_step_params_and_run_folders(checkpoint, policy, tmp_path):
  run = tmp_path / "checkpoints/pi05_libero/mine"
  shutil.copytree(checkpoint, run / "10000")
  toy.write_checkpoint(run / "9999", seed=1)
  (run / "20000.orbax-checkpoint-tmp-0").mkdir()
  for path in (run, run / "10000", f"{run}/10000/params/"):
    loaded = models.load(path)
    assert loaded.digest == policy.digest
    assert loaded.description.origins["checkpoint"] == str(run / "10000/params")


@pytest.mark.parametrize(
  "path",
  [
    "x/my_pi05_libero/5",
    "checkpoints/pi05_libero_low_mem/run/5",
    "checkpoints/my_config/pi05_libero/5",
    "pi05_libero/pi05_droid/5",
    "checkpoints/pi05_base",
  ],
)
def test_a_recipe_is_never_guessed(path):
  with pytest.raises(errors.UserError, match="openpi_config"):
    recipe.resolve(path.split("/"), None, action_horizon=10)


def test_flags_override_or_replace_a_recipe():
  chosen, origin = recipe.resolve(["pi05_libero"], None, action_horizon=50)
  assert (chosen.action_horizon, chosen.state_in_prompt) == (50, False)
  assert origin == "pi05_libero in the checkpoint's path, action_horizon"
  chosen, _ = recipe.resolve([], None, action_horizon=7, state_in_prompt=True)
  assert chosen == recipe.Recipe(7, True)
  with pytest.raises(errors.UserError, match="π0-FAST"):
    recipe.resolve([], "pi0_fast_droid")


def test_several_statistics_need_a_choice(copy, policy):
  (copy / "assets/physical-intelligence").rename(copy / "assets/mine")
  shutil.copytree(copy / "assets/mine", copy / "assets/yours")
  with pytest.raises(errors.UserError, match="mine/libero, yours/libero"):
    toy.load_policy(copy)
  for choice in ("yours/libero", copy / "assets/yours"):
    chosen = toy.load_policy(copy, norm_stats=choice).description
    assert chosen.settings == policy.description.settings
    assert "yours" in chosen.origins["norm_stats"]


@pytest.mark.parametrize(
  ("actions", "message"),
  [
    ({"q01": [-1] * 8, "q99": [1] * 8}, "8 values, not 7"),
    ({"q01": None, "q99": None}, "no quantiles"),
    ({"q01": [1] * 7, "q99": [-1] * 7}, "in order"),
    ({"mean": [0] * 7}, "has no 'q01'"),
  ],
)
def test_statistics_of_something_else(copy, actions, message):
  stored = json.loads((copy / STATISTICS).read_text())
  stored["norm_stats"]["actions"] = actions
  (copy / STATISTICS).write_text(json.dumps(stored))
  with pytest.raises(errors.UserError, match=message):
    toy.load_policy(copy)


@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_a_missing_or_foreign_tokenizer(copy, content):
  (copy / "tokenizer.model").unlink()
  if content is not None:
    (copy / "tokenizer.model").write_bytes(content)
  with pytest.raises(errors.UserError, match="tokenizer"):
    toy.load_policy(copy)


def as_objects(step, prefix):
  stored = [file for file in step.rglob("*") if file.is_file()]
  return {f"{prefix}/{f.relative_to(step)}": f.read_bytes() for f in stored}


def test_cloud_storage(checkpoint, policy, tmp_path, monkeypatch, caplog):
  step = "pi05_libero/run/20"
  objects = as_objects(checkpoint, step)
  objects |= {
    f"{step}/train_state/big": b"x",
    "pi05_libero/run/3/params/old": b"x",
  }

  def load(path="pi05_libero/run"):
    return models.load(
      f"gs://bucket/{path}", tokenizer=f"gs://bucket/{step}/tokenizer.model"
    )

  monkeypatch.setenv("VLATRACE_CACHE", str(tmp_path / "cache"))
  with servers.serving(objects) as server:
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    assert load().digest == policy.digest
    assert len(server.sent) == len(objects) - 2
    assert load(f"{step}/params/").digest == policy.digest
    assert len(server.sent) == len(objects) - 2
    with pytest.raises(
      errors.UserError, match="gs://bucket/nothing does not exist"
    ):
      load("nothing")

    other = toy.write_checkpoint(tmp_path / "other", seed=1)
    server.files = as_objects(other, step)
    retrained = load().digest
    assert retrained == toy.load_policy(other).digest != policy.digest

    server.status = 403
    with pytest.raises(errors.UserError, match="HTTP 403"):
      load()
    server.RequestHandlerClass = lambda *_: None  # Hangs up on everyone.
    assert load().digest == retrained
    assert "using the cached copy" in caplog.text
