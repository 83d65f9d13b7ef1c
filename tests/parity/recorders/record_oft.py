"""Records a case of OpenVLA-OFT on LIBERO. Put its checkout on PYTHONPATH."""

import types
from unittest import mock

import cases
from experiments.robot import openvla_utils
from experiments.robot import robot_utils
import llama_case
import numpy as np
from prismatic.models import action_heads
from prismatic.models import projectors


def filled(module, flags, name):
  file = openvla_utils.find_checkpoint_file(flags.checkpoint, name)
  module.load_state_dict(openvla_utils.load_component_state_dict(file))
  return module.eval()


def main():
  flags = llama_case.parse(__doc__).parse_args()
  home = cases.folder(flags, "openvla_oft")
  raw, state = cases.observation(flags)
  model, processor = llama_case.load(flags), llama_case.Processor(flags)
  model.vision_backbone.set_num_images_in_input(len(raw))
  width = model.llm_dim
  head = action_heads.L1RegressionActionHead(width, width)
  projector = projectors.ProprioProjector(width, len(state))
  head = filled(head, flags, "action_head")
  projector = filled(projector, flags, "proprio_projector")
  settings = types.SimpleNamespace(
    num_images_in_input=len(raw),
    center_crop=True,
    use_proprio=True,
    unnorm_key=flags.unnorm_key,
  )
  turned = raw[:, ::-1, ::-1]
  stages = llama_case.picture_stages(
    lambda it: openvla_utils.resize_image_for_policy(it, 224), turned[0]
  )

  def act():
    processor.images.clear()
    seen = {"full_image": turned[0], "wrist_image": turned[-1], "state": state}
    with mock.patch.object(
      model, "_unnormalize_actions", wraps=model._unnormalize_actions
    ) as unnormalize:
      actions = openvla_utils.get_vla_action(
        settings, model, processor, seen, flags.prompt, head, projector
      )
    return {
      "actions": np.stack(actions),
      "actions_normalized": unnormalize.call_args.args[0],
      "actions_env": robot_utils.invert_gripper_action(
        robot_utils.normalize_gripper_action(np.stack(actions))
      ),
      "state_normalized": seen["state"],  # The original replaces it.
    }

  fields = llama_case.record(flags, model, processor, act, proprio=True)
  if not fields["base_mask"].all():
    raise SystemExit(
      "Attention is causal here. Install the fork of `transformers` that OFT "
      "asks for."
    )
  cases.write(
    home, {"images_raw": raw, "state": state, **stages, **fields}, flags
  )


if __name__ == "__main__":
  main()
