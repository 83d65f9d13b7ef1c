"""Records a case of OpenVLA. Put its checkout on PYTHONPATH."""

import cases
from experiments.robot import openvla_utils
from experiments.robot import robot_utils
from experiments.robot.libero import libero_utils
import llama_case
import numpy as np
import torch
import watching


def main():
  flags = llama_case.parse(__doc__).parse_args()
  home = cases.folder(flags, "openvla_hf")
  raw = cases.observation(flags)[0][:1]
  model, processor = llama_case.load(flags), llama_case.Processor(flags)
  stages = llama_case.picture_stages(
    lambda it: libero_utils.get_libero_image({"agentview_image": it}, 224),
    raw[0],
  )

  def act():
    processor.images.clear()
    observation = {"full_image": stages["image0_after_resize"]}
    with watching.calls(model.language_model.lm_head) as passes:
      actions = openvla_utils.get_vla_action(
        *(model, processor, flags.checkpoint, observation, flags.prompt),
        *(flags.unnorm_key, True),
      )
    logits = np.stack([result[-1] for _, result in passes])
    ids = logits.argmax(1)
    bins = np.clip(model.vocab_size - ids - 1, 0, len(model.bin_centers) - 1)
    return {
      "actions": actions,
      "actions_normalized": model.bin_centers[bins],
      "actions_env": robot_utils.invert_gripper_action(
        robot_utils.normalize_gripper_action(actions.copy())
      ),
      "action_token_ids": ids,
      "action_logits": logits[:, model.vocab_size - 256 : model.vocab_size],
      "logits_logsumexp": torch.from_numpy(logits).logsumexp(1).numpy(),
    }

  fields = llama_case.record(flags, model, processor, act, proprio=False)
  cases.write(home, {"images_raw": raw, **stages, **fields}, flags)


if __name__ == "__main__":
  main()
