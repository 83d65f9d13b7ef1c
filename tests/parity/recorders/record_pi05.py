"""Records a case of π0.5 from an Orbax step folder. Run it with openpi."""

import collections
import dataclasses
import shutil
from unittest import mock

import cases
from flax import linen
import jax
import numpy as np
from openpi.models import gemma
from openpi.models import model as model_lib
from openpi.models import pi0
from openpi.policies import policy_config
from openpi.shared import download
from openpi.training import config as config_lib
from openpi_client import image_tools

TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"


def load(config, checkpoint):
  """Returns openpi's policy, in float32 where it would serve in bfloat16."""
  model = dataclasses.replace(config.model, dtype="float32")
  restore = model_lib.restore_params
  with mock.patch.object(
    model_lib, "restore_params", lambda it, dtype: restore(it, dtype="float32")
  ):
    return policy_config.create_trained_policy(
      dataclasses.replace(config, model=model), checkpoint
    )


def watch(policy, observation, noise, blocked=None):
  """Returns the actions, and everything that passed certain points."""
  seen = collections.defaultdict(list)
  softmax, embed = jax.nn.softmax, pi0.Pi0.embed_suffix

  def note(name, value):
    jax.debug.callback(
      lambda it: seen[name].append(np.array(it)), value[0], ordered=True
    )

  def intercept(method, arguments, options, context):
    module, called = context.module, context.method_name == "__call__"
    if called and isinstance(module, gemma.Module):
      queries, keys = options["mask"].shape[1:]
      note("mask", options["mask"])
      note("positions", options["positions"])
      if blocked is not None:
        options["mask"] &= ~blocked[keys - queries : keys, :keys]
    result = method(*arguments, **options)
    if called and isinstance(module, gemma.RMSNorm):
      stack = "expert" if module.name.endswith("_1") else "prefix"
      if "ffw" not in module.name:
        note(stack, arguments[0])
      if "final" in module.name:
        note(f"{stack}_final", result[0])
    return result

  def weights(logits, **options):
    result = softmax(logits, **options)
    if logits.ndim == 5 and logits.shape[3] == len(noise):
      note("attention", result.mean((1, 2)))
    return result

  def suffix(model, inputs, noisy, time):
    result = embed(model, inputs, noisy, time)
    note("flow_x", noisy)
    note("flow_times", time)
    if result[-1] is not None:  # π0 has none.
      note("time_cond", result[-1])
    return result

  jax.clear_caches()
  finish = mock.Mock(wraps=policy._output_transform)
  with (
    jax.default_matmul_precision("highest"),
    linen.intercept_methods(intercept),
    mock.patch.object(jax.nn, "softmax", weights),
    mock.patch.object(pi0.Pi0, "embed_suffix", suffix),
    mock.patch.object(policy, "_output_transform", finish),
  ):
    actions = policy.infer(observation, noise=noise)["actions"]
  jax.effects_barrier()
  normalized = finish.call_args.args[0]["actions"]
  return {"actions": actions, "actions_normalized": normalized}, seen


def main():
  parser = cases.parser(__doc__)
  parser.add_argument("--openpi_config", required=True)
  flags = parser.parse_args()
  home = cases.folder(flags, "pi05_openpi")
  config = config_lib.get_config(flags.openpi_config)
  policy = load(config, flags.checkpoint)
  tokenizer = download.maybe_download(TOKENIZER, gs={"token": "anon"})
  shutil.copyfile(tokenizer, home / "tokenizer.model")

  raw, state = cases.observation(flags)
  images = image_tools.resize_with_pad(raw[:, ::-1, ::-1].copy(), 224, 224)
  observation = {
    "observation/image": images[0],
    "observation/wrist_image": images[1],
    "observation/state": state,
    "prompt": flags.prompt,
  }
  shape = (config.model.action_horizon, config.model.action_dim)
  noise = np.random.default_rng(0).standard_normal(shape, np.float32)
  inputs = model_lib.Observation.from_dict(
    jax.tree.map(
      lambda it: np.asarray(it)[None], policy._input_transform({**observation})
    )
  )
  results, seen = watch(policy, observation, noise)

  ids, real = inputs.tokenized_prompt[0], inputs.tokenized_prompt_mask[0]
  cameras = np.concatenate([inputs.image_masks[it] for it in inputs.images])
  hidden, (prefix, suffix) = np.stack(seen["prefix"]), seen["mask"][:2]
  depth, size, steps = len(hidden) - 1, suffix.shape[1], len(seen["flow_x"])
  image = np.flatnonzero(cameras.repeat(256))
  text = 256 * len(cameras) + np.flatnonzero(real)
  action = np.arange(len(prefix), size)
  probe, final = cases.probes(image, text), seen["prefix_final"][0]
  attention = np.reshape(seen["attention"], (steps, depth, len(noise), size))
  spelled = "_discrete_state" if config.model.discrete_state_input else ""
  fields = {
    **{"prompt": flags.prompt, "state": state, "noise": noise},
    **{"images_raw": raw, "images": images, "image_mask": cameras},
    "pixel_values_sub": [it[0, ::8, ::8] for it in inputs.images.values()],
    **{f"token_ids{it}": ids for it in ("", spelled)},
    **{f"token_mask{it}": real for it in ("", spelled)},
    **{"idx_image": image, "idx_text": text, "idx_action": action},
    "idx_probe": probe,
    "base_mask": np.vstack([np.pad(prefix, [(0, 0), (0, len(noise))]), suffix]),
    "positions": np.concatenate(seen["positions"][:2]),
    "hidden_probe": hidden[:, probe],
    "final_probe": final[probe],
    "final_image_mean": final[image].mean(0, dtype=np.float64),
    "final_text_mean": final[text].mean(0, dtype=np.float64),
    **{name: seen[name] for name in ("flow_times", "flow_x", "time_cond")},
    "action_hidden_first_step": seen["expert"][: depth + 1],
    "action_final": seen["expert_final"],
    "attn_action_first_step": attention[0],
    "attn_action_last_step": attention[-1],
    "attn_action_mean": attention.mean(2),
    **cases.means(hidden, image, text),
    **results,
  }
  for name, pairs in {
    "gen_no_image_all": [(action, image)],
    "gen_no_text_all": [(action, text)],
    "prefill_no_vl_all": [(text, image), (image, text)],
  }.items():
    blocked = cases.edges(size, *pairs)
    results, seen = watch(policy, observation, noise, blocked)
    results |= cases.means(np.stack(seen["prefix"]), image, text)
    fields |= cases.knocked_out(name, depth, blocked, results)
  cases.write(home, fields, flags)


if __name__ == "__main__":
  main()
