"""Tiny random stand-ins for the released checkpoints, under their real names.

Each has the files that its original lists, and no others: a test must not find
a tokenizer or statistics that a user would lack.
"""

import contextlib
import dataclasses
import functools
import json

import huggingface_hub
import numpy as np
import pytest
from safetensors import numpy as safetensors_numpy

from tests import families
from tests import servers
from tests import torch_files
from tests import toy
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.pi05 import prompt as pi05_prompt
from vlatrace_jax.models.pi05 import torch_weights

SUITES = ("spatial", "object", "goal", "10")
OPENPI = "gs://openpi-assets/checkpoints"

_SHARD = "model-00001-of-00001.safetensors"
_NORMALIZER = "policy_preprocessor_step_2_normalizer_processor.safetensors"
_UNNORMALIZER = "policy_postprocessor_step_0_unnormalizer_processor.safetensors"
# What no loader should choke on.
_UNREAD = {
  ".gitattributes": b"*.safetensors filter=lfs",
  "README.md": b"A card",
}


@contextlib.contextmanager
def published(files, cache):
  """Serves `files` in place of Cloud Storage and Hugging Face."""
  with servers.serving(files) as server, pytest.MonkeyPatch.context() as patch:
    patch.setenv("STORAGE_EMULATOR_HOST", server.url)
    patch.setenv("VLATRACE_CACHE", str(cache))
    for name in ("snapshot_download", "hf_hub_download"):
      download = functools.partial(
        getattr(huggingface_hub, name),
        endpoint=server.url,
        cache_dir=cache / "hub",
        token=False,
      )
      patch.setattr(huggingface_hub, name, download)
    patch.setattr(pi05_prompt, "_PALIGEMMA_SIZES", (toy.CONFIG.vocabulary,))
    yield server


def all_files(scratch):
  """Returns the content of every release's files, by address."""
  repositories = _pi05(scratch) | _openvla(scratch) | _xvla(scratch)
  repositories |= _smolvla(scratch)
  return {
    f"{address}/{name}": content
    for address, files in repositories.items()
    for name, content in (
      files if "://" in address else _UNREAD | files
    ).items()
  }


def write(files, folder):
  for name, content in files.items():
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
  return folder


def under(files, address):
  """Returns one release's part of `all_files`."""
  return {
    name.removeprefix(f"{address}/"): content
    for name, content in files.items()
    if name.startswith(f"{address}/")
  }


def processors(modes, statistics, *steps):
  """Returns lerobot's processor files, with statistics if there are any."""
  files = {}
  for processor, step, state_file, before in [
    ("policy_preprocessor", "normalizer_processor", _NORMALIZER, steps),
    ("policy_postprocessor", "unnormalizer_processor", _UNNORMALIZER, ()),
  ]:
    entry = {"registry_name": step, "config": {"norm_map": modes}}
    if statistics:
      entry["state_file"] = state_file
      files[state_file] = safetensors_numpy.save(
        {name: np.float32(values) for name, values in statistics.items()}
      )
    files[f"{processor}.json"] = _json({"steps": [*before, entry]})
  return files


def _json(content):
  return json.dumps(content).encode()


def _read(folder):
  return {
    file.relative_to(folder).as_posix(): file.read_bytes()
    for file in folder.rglob("*")
    if file.is_file()
  }


def _renamed(tensors, old, new=""):
  return {
    new + name.removeprefix(old): tensor
    for name, tensor in tensors.items()
    if name.startswith(old)
  }


def _cameras(*names):
  return {f"observation.images.{name}": {"type": "VISUAL"} for name in names}


def _pi05(scratch):
  libero = _read(toy.write_checkpoint(scratch / "pi05_libero"))
  tokenizer = libero.pop("tokenizer.model")
  base = _read(toy.write_checkpoint(scratch / "pi05_base", seed=1))
  base = {name: base[name] for name in base if name.startswith("params/")}
  for robot, width in [("droid", 8), ("franka", 8), ("trossen", 14)]:
    bounds = {"q01": [-1] * width, "q99": [1] * width}
    base[f"assets/{robot}/norm_stats.json"] = _json(
      {"norm_stats": {"state": bounds, "actions": bounds}}
    )

  store, arrays = orbax_store.Store(scratch / "pi05_base/params"), {}
  for name in store.shapes:
    is_expert = "/llm/" in name and "_1" in name
    if "PaliGemma" in name and not is_expert:
      short = name.replace("PaliGemma/", "").removesuffix("/value")
      arrays[short] = store.read(name, np.float32)[0]
  np.savez(scratch / "pt_224.npz", **arrays)

  config = dataclasses.replace(
    toy.CONFIG,
    vision=vit.Config(1, 16, 16, 8, 4, 2),
    language=dataclasses.replace(toy.CONFIG.language, key_heads=1),
  )
  rng = np.random.default_rng(0)
  weights = safetensors_numpy.save(
    {
      name: 0.2 * rng.standard_normal(shape, np.float32)
      for name, shape in torch_weights.layout_of(config).shapes.items()
    }
  )
  statistics = {
    f"{feature}.{name}": np.full(width, value)
    for feature, width in [("action", 7), ("observation.state", 8)]
    for name, value in {"mean": 0.1, "std": 0.4, "q01": -1, "q99": 2}.items()
  }

  def from_lerobot(mode, statistics, cameras):
    settings = {
      "type": "pi05",
      "chunk_size": 50,
      "n_action_steps": 50,
      "max_state_dim": 32,
      "input_features": _cameras(*cameras),
    }
    modes = {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode}
    return processors(modes, statistics) | {
      "config.json": _json(settings),
      "train_config.json": _json({"policy": settings}),
      "model.safetensors": weights,
    }

  cameras = ("image", "image2", "empty_camera_0")
  fine_tuned = from_lerobot("MEAN_STD", statistics, cameras)
  return {
    f"{OPENPI}/pi05_libero": libero,
    f"{OPENPI}/pi05_base": base,
    "gs://big_vision": {"paligemma_tokenizer.model": tokenizer},
    "gs://vertex-model-garden-paligemma-us/paligemma": {
      "pt_224.npz": (scratch / "pt_224.npz").read_bytes()
    },
    "lerobot/pi05_libero_finetuned": fine_tuned,
    "lerobot/pi05_libero_finetuned_v044": fine_tuned,
    "lerobot/pi05_libero_finetuned_quantiles_v044": from_lerobot(
      "QUANTILES", statistics, cameras
    ),
    "lerobot/pi05_base": from_lerobot(
      "QUANTILES", {}, ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
    ),
  }


def _openvla(scratch):
  oft = _read(families.write_oft(scratch / "oft", step="150000"))
  (bounds,) = json.loads(oft.pop("dataset_statistics.json")).values()
  # A fine-tune's config keeps the statistics of the base model's data sets.
  oft["config.json"] = _json(
    json.loads(oft["config.json"])
    | {"llm_backbone_id": "llama2-7b-pure"}
    | {"norm_stats": dict.fromkeys(["bridge_orig", "taco_play"], bounds)}
  )
  oft |= {"tokenizer.json": b"{}", "modeling_prismatic.py": b"raise SystemExit"}
  base = {name: oft[name] for name in oft if not name.endswith(".pt")}
  oft["lora_adapter/adapter_config.json"] = _json({"r": 32, "lora_alpha": 16})
  oft["lora_adapter/adapter_model.safetensors"] = b"It is merged already."

  def statistics(*suites):
    by_key = {}
    for suite in suites:  # Each suite's reach differs.
      action = bounds["action"] | {"q99": [1 + SUITES.index(suite)] * 7}
      by_key[f"libero_{suite}_no_noops"] = bounds | {"action": action}
    return {"dataset_statistics.json": _json(by_key)}

  oft_name = "moojink/openvla-7b-oft-finetuned-libero"
  found = {
    "openvla/openvla-7b": base,
    f"{oft_name}-spatial-object-goal-10": oft | statistics(*SUITES),
  }
  for suite in SUITES:
    own = statistics(suite)
    found[f"openvla/openvla-7b-finetuned-libero-{suite}"] = base | own
    found[f"{oft_name}-{suite}"] = oft | own

  # Prismatic kept its towers frozen, and so did not save them.
  tensors = safetensors_numpy.load_file(scratch / "oft" / _SHARD)
  projector = {}
  for layer in range(3):
    projector |= _renamed(
      tensors, f"projector.fc{layer + 1}", f"projector.{2 * layer}"
    )
  language = _renamed(tensors, "language_model.", "llm.")
  torch_files.save(
    {"model": {"llm_backbone": language, "projector": projector}},
    scratch / "prismatic.pt",
  )
  found["TRI-ML/prismatic-vlms"] = {}
  for run in ("prism-dinosiglip-224px+7b", "prism-dinosiglip+7b"):
    found["TRI-ML/prismatic-vlms"] |= {
      f"{run}/config.json": _json(
        {"model": {"llm_backbone_id": "llama2-7b-pure"}}
      ),
      f"{run}/checkpoints/latest-checkpoint.pt": (
        scratch / "prismatic.pt"
      ).read_bytes(),
    }
  for repository, tower in [
    ("timm/vit_large_patch14_reg4_dinov2.lvd142m", "featurizer"),
    ("timm/vit_so400m_patch14_siglip_224.webli", "fused_featurizer"),
  ]:
    weights = _renamed(tensors, f"vision_backbone.{tower}.")
    found[repository] = {"model.safetensors": safetensors_numpy.save(weights)}
  return found


def _smolvla(scratch):
  written = _read(families.write_smolvla(scratch / "smolvla"))
  backbone = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
  settings = json.loads(written["config.json"]) | {
    "vlm_model_name": backbone,
    "chunk_size": 50,
    "n_action_steps": 50,
  }
  numbered = _cameras("camera1", "camera2", "camera3")
  renamed = dict(zip(_cameras("image", "image2"), numbered, strict=False))

  def from_lerobot(statistics, rename_map, **changes):
    rename = {"rename_map": rename_map}
    files = processors(
      {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"},
      {
        f"{feature}.{name}": np.full(width, 0.5)
        for feature, width in statistics.items()
        for name in ("mean", "std")
      },
      {"registry_name": "rename_observations_processor", "config": rename},
      {"registry_name": "smolvla_new_line_processor"},
    )
    config = _json(settings | changes)
    return files | {"config.json": config, "model.safetensors": written[_SHARD]}

  tensors = safetensors_numpy.load_file(scratch / "smolvla" / _SHARD)
  libero = {"observation.state": 8, "action": 7}
  return {
    "HuggingFaceVLA/smolvla_libero": from_lerobot(libero, {}, n_action_steps=1),
    "lerobot/smolvla_libero": from_lerobot(
      libero, renamed, input_features=numbered
    ),
    "lerobot/smolvla_base": from_lerobot(
      {"so100.buffer.action": 6}, {}, input_features=numbered
    ),
    backbone: {
      "config.json": written["vlm/config.json"],
      "tokenizer.json": written["vlm/tokenizer.json"],
      "model.safetensors": safetensors_numpy.save(
        _renamed(tensors, "model.vlm_with_expert.vlm.")
      ),
    },
  }


def _xvla(scratch):
  written = _read(families.write_xvla(scratch / "xvla"))
  tokenizer = {"tokenizer.json": written["tokenizer.json"]}
  weights = {"model.safetensors": written[_SHARD]}
  settings = json.loads(written["config.json"]) | {
    "normalization_mapping": {"STATE": "IDENTITY", "ACTION": "MEAN_STD"},
    "input_features": _cameras("image", "image2", "empty_camera_0"),
    "empty_cameras": 1,
  }

  def from_lerobot(domain):
    step = {
      "registry_name": "xvla_add_domain_id",
      "config": {"domain_id": domain},
    }
    files = processors(settings["normalization_mapping"], {}, step)
    return files | weights | {"config.json": _json(settings)}

  kept = "florence_config depth num_heads num_domains len_soft_prompts dim_time"
  config = {name: settings[name] for name in (*kept.split(), "use_proprio")}
  config |= {"model_type": "xvla", "num_actions": 4, "action_mode": "ee6d"}
  from_authors = weights | tokenizer | {"config.json": _json(config)}
  tensors = safetensors_numpy.load_file(scratch / "xvla" / _SHARD)
  florence = {
    name: tensor
    for name, tensor in tensors.items()
    if not name.startswith("transformer.")
  }
  return {
    "lerobot/xvla-libero": from_lerobot(domain=3),
    "lerobot/xvla-base": from_lerobot(domain=0),
    **{
      f"2toINF/X-VLA-{name}": from_authors
      for name in ("Libero", "Calvin-ABC_D", "WidowX", "RoboTwin2", "Pt")
    },
    "facebook/bart-large": tokenizer,
    "microsoft/Florence-2-large": {
      **tokenizer,
      "config.json": _json(
        {"model_type": "florence2", **settings["florence_config"]}
      ),
      "model.safetensors": safetensors_numpy.save(florence),
      "pytorch_model.bin": b"A pickle that must not be opened.",
    },
  }
