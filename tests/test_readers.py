"""Reading PyTorch checkpoints: adapters, side files, the hub and bad files."""

import json
import os
import pickle
import shutil
import zipfile

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors import numpy as safetensors_numpy

from tests import families
from tests import torch_files
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_zip
from vlatrace_jax.models.openvla import prismatic_loading
from vlatrace_jax.system import hub

SHARD = "model-00001-of-00001.safetensors"
QUERY = "language_model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
  root = tmp_path_factory.mktemp("readers")
  return {name: write(root / name) for name, write in families.WRITERS.items()}


@pytest.fixture
def copy(written, tmp_path):
  return lambda name: shutil.copytree(written[name], tmp_path / name)


def edit_shard(folder, change):
  stored = safetensors_numpy.load_file(folder / SHARD)
  change(stored)
  safetensors_numpy.save_file(stored, folder / SHARD)


def edit_json(file, **changes):
  file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_weights(first, second, atol=0):
  leaves = (jax.tree.leaves(it) for it in (first, second))
  for ours, theirs in zip(*leaves, strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda it: it.pop(f"{QUERY}.weight"), f"lacks {QUERY}"),
    (lambda it: it.update(extra=np.ones(2)), "holds extra"),
    (
      lambda it: it.update({f"{QUERY}.weight": np.ones((16, 8))}),
      r"is \(16, 8\)",
    ),
    (lambda it: it[f"{QUERY}.weight"].fill(np.nan), "q_proj.weight holds NaN"),
    (
      lambda it: it.update({f"{QUERY}.weight": np.ones((16, 16), "i1")}),
      "quantized",
    ),
  ],
)
def test_bad_tensors_are_named(copy, change, message):
  folder = copy("openvla")
  edit_shard(folder, change)
  with pytest.raises(errors.UserError, match=message):
    _ = models.load(folder).weights


HEAD = "action_head--latest_checkpoint.pt"


@pytest.mark.parametrize(
  ("name", "damage", "message"),
  [
    ("openvla", lambda it: os.truncate(it / SHARD, 9000), "cut short"),
    (
      "openvla",
      lambda it: (it / SHARD).unlink(),
      "00001.safetensors is missing",
    ),
    (
      "openvla",
      lambda it: (it / "config.json").write_text("{"),
      "cannot be read",
    ),
    ("openvla", lambda it: (it / "tokenizer.model").unlink(), "tokenizer"),
    ("openvla_oft", lambda it: (it / HEAD).unlink(), "without its action_head"),
    ("openvla_oft", lambda it: os.truncate(it / HEAD, 900), "not a whole"),
    (
      "openvla_oft",
      lambda it: (it / "vision_backbone--1_checkpoint.pt").touch(),
      "of different steps",
    ),
    (
      "openvla_oft",
      lambda it: (it / "noisy_action_projector--1_checkpoint.pt").touch(),
      "diffusion",
    ),
    (
      "openvla_oft",
      lambda it: (it / "action_head--1_checkpoint.pt").touch(),
      "Keep only",
    ),
    (
      "openvla_oft",
      lambda it: (it / HEAD).rename(it / "action_head--1_checkpoint.pt"),
      "different steps",
    ),
    ("xvla", lambda it: edit_json(it / "config.json", type="act"), "kind act,"),
    (
      "xvla",
      lambda it: edit_json(it / "config.json", type="pi0_fast"),
      "π0-FAST",
    ),
    (
      "xvla",
      lambda it: edit_json(it / "config.json", action_mode="joint"),
      "action_mode",
    ),
    (
      "xvla",
      lambda it: edit_json(it / "config.json", input_features=3),
      "not as lerobot",
    ),
    (
      "xvla",
      lambda it: edit_json(it / "config.json", depth=2),
      "holds transformer.blocks.2",
    ),
    (
      "xvla",
      lambda it: (it / "policy_preprocessor.json").unlink(),
      "domain_id",
    ),
  ],
)
def test_bad_folders_are_named(copy, name, damage, message):
  folder = copy(name)
  damage(folder)
  with pytest.raises(errors.UserError, match=message):
    models.load(folder)


@pytest.mark.parametrize(
  ("name", "options", "message"),
  [
    ("openvla", {"replan_steps": 2}, "replan_steps does not apply"),
    ("openvla", {"center_crop": "false"}, "must be True or False"),
    ("openvla_oft", {"replan_steps": 9}, "from 1 to 8"),
    ("openvla_oft", {"camera_count": 4}, "from 1 to 3"),
    ("openvla_oft", {"base_checkpoint": "x"}, "has its adapter merged"),
    ("xvla", {"domain_id": 30}, "from 0 to 29"),
    ("xvla", {"view_count": 1}, "view_count=1"),
    ("xvla", {"view_count": 200}, "from 2 to 32"),
    ("xvla", {"readout": "text"}, "readout does not apply"),
  ],
)
def test_bad_options_are_named(written, name, options, message):
  with pytest.raises(errors.UserError, match=message):
    models.load(written[name], **options)


def test_more_views_than_xvlas_position_table_holds_are_refused(tmp_path):
  folder = families.write_xvla(tmp_path / "xvla", image_size=224)
  with pytest.raises(errors.UserError, match="Lower view_count"):
    models.load(folder, view_count=32)


def test_a_pickle_is_never_run(tmp_path):
  class Trap:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "ran"),)

  with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
    archive.writestr("x/data.pkl", pickle.dumps({"weight": Trap()}))
  with pytest.raises(errors.UserError, match=r"asks to run \w+\.mkdir"):
    torch_zip.in_file(tmp_path / "x.pt")
  assert not (tmp_path / "ran").exists()


def test_an_unmerged_adapter_is_applied_once(written, copy):
  rng = np.random.default_rng(0)
  a, b = (
    rng.normal(size=(4, 16)).astype("f"),
    rng.normal(size=(16, 4)).astype("f"),
  )
  folder = copy("openvla_oft")
  adapter = folder / "lora_adapter"
  adapter.mkdir()
  config = {"r": 4, "lora_alpha": 2, "base_model_name_or_path": "/nowhere"}
  (adapter / "adapter_config.json").write_text(json.dumps(config))
  safetensors_numpy.save_file(
    {
      f"base_model.model.{QUERY}.lora_{k}.weight": v
      for k, v in [("A", a), ("B", b)]
    },
    adapter / "adapter_model.safetensors",
  )

  def merge(stored):
    stored[f"{QUERY}.weight"] = (
      stored[f"{QUERY}.weight"].astype("f") + b @ a / 2
    )

  edit_shard(folder, merge)
  merged = models.load(folder).weights
  for name in (SHARD, tensors.INDEX, "config.json"):
    (folder / name).unlink()
  with pytest.raises(errors.UserError, match="base_checkpoint"):
    models.load(folder)
  unmerged = models.load(folder, base_checkpoint=written["openvla"]).weights
  assert_same_weights(unmerged, merged, 1e-6)


def test_a_hub_id_fetches_its_statistics_before_its_weights(
  written, tmp_path, monkeypatch
):
  asked = []

  def serve(repo, *, revision, allow_patterns):
    asked.append((repo, revision))
    for pattern in allow_patterns:
      for file in written["openvla_oft"].glob(pattern):
        shutil.copy(file, tmp_path)
    return str(tmp_path)

  monkeypatch.setattr(huggingface_hub, "snapshot_download", serve)
  with pytest.raises(errors.UserError, match="unnorm_key 'x'"):
    models.load("someone/model@v2", unnorm_key="x")
  assert not (tmp_path / SHARD).exists()
  policy = models.load("someone/model@v2")
  assert policy.digest == models.load(written["openvla_oft"]).digest
  assert set(asked) == {("someone/model", "v2")}


def test_a_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "runs").mkdir()
  assert hub.is_id("openvla/openvla-7b")
  for path in ("runs/typo", "./a/b", "/a/b", "~/a", "name", tmp_path / "a/b"):
    assert not hub.is_id(path)


def test_paligemmas_npz_gives_the_weights_of_pi05s_prefix(checkpoint, tmp_path):
  store, arrays = orbax_store.Store(checkpoint / "params"), {}
  for name in store.shapes:
    if "PaliGemma" in name and not ("/llm/" in name and "_1" in name):
      short = name.replace("PaliGemma/", "").removesuffix("/value")
      arrays[short] = store.read(name, np.float32)[0]
  np.savez(tmp_path / "pt_224.npz", **arrays)
  vlm = models.load(
    tmp_path / "pt_224.npz", tokenizer=checkpoint / "tokenizer.model"
  )
  assert not vlm.description.acts
  whole = toy.load_policy(checkpoint).weights
  for part in ("vision", "projector", "embedding", "language", "language_norm"):
    assert_same_weights(getattr(vlm.weights, part), getattr(whole, part))


@pytest.mark.parametrize("with_towers", [True, False])
def test_prismatic_gives_openvlas_weights(
  written, tmp_path, monkeypatch, with_towers
):
  stored = safetensors_numpy.load_file(written["openvla"] / SHARD)

  def under(prefix, new=""):
    return {
      new + name.removeprefix(prefix): it
      for name, it in stored.items()
      if name.startswith(prefix)
    }

  model = {"llm_backbone": under("language_model.", "llm."), "projector": {}}
  for i in range(3):
    model["projector"] |= under(f"projector.fc{i + 1}", f"projector.{2 * i}")
  for kind, theirs in [("dino", "featurizer"), ("siglip", "fused_featurizer")]:
    tower = under(f"vision_backbone.{theirs}.")
    if with_towers:
      model.setdefault("vision_backbone", {})[f"{kind}_featurizer"] = tower
    (tmp_path / kind).mkdir()
    safetensors_numpy.save_file(tower, tmp_path / kind / tensors.SINGLE)
  monkeypatch.setattr(
    hub,
    "download",
    lambda name, _: tmp_path / ("dino" if "dino" in name else "siglip"),
  )
  torch_files.save({"model": model}, tmp_path / prismatic_loading.WEIGHTS)
  (tmp_path / "config.json").write_text(
    '{"model": {"llm_backbone_id": "llama2"}}'
  )
  vlm = models.load(tmp_path, tokenizer=written["openvla"] / "tokenizer.model")
  assert not vlm.description.acts
  ours, theirs = (
    vlm.weights.backbone,
    models.load(written["openvla"]).weights.backbone,
  )
  assert ours.config.language.epsilon == 1e-5
  for part in ("dino", "siglip", "projector_in", "projector_out", "embedding"):
    assert_same_weights(getattr(ours, part), getattr(theirs, part), 1e-6)
  assert_same_weights(ours.language.down, theirs.language.down)
