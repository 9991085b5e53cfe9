"""Writes a checkpoint of an adapter, and its next step: python tests/golden/adapter_run.py FOLDER

It needs `pulse_rl` on the path. Run it once for each new format, into a new folder.
"""

import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from pulse_rl._rl.checkpoints import Checkpoints
from pulse_rl._rl.learner import Learner
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.rollouts import Rollout, ScoredGroup
from pulse_rl._rl.settings import GrpoSettings, LoraSettings, ModelSettings
from pulse_rl._rl.tasks import Score

ROLLOUTS = Rollout((5, 6), (-3.0, -3.0)), Rollout((7, 0), (-3.0, -3.0))
BATCH = [ScoredGroup((3, 4), ROLLOUTS, (Score(1, True), Score(0, False)))]


def make_learner(model):
    lora = LoraSettings(2, 4.0, ("q_proj", "down_proj"))
    policy = Policy(model, ModelSettings(weights="fp32", device="cpu"), lora=lora)
    return Learner(policy, GrpoSettings(lr=1e-2, clip_low=0.99, clip_high=100), temperature=1)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.chdir(Path(__file__).parent)  # The checkpoint names its model's path.
    learner = make_learner("v1-rl/model")
    for _ in range(2):
        learner.step(BATCH)
    Checkpoints(folder).save(2, learner, {})
    learner.step(BATCH)
    save_file(learner.policy.working.model.layers.state_dict(), folder / "step-3.safetensors")
