"""Every DQN agent learns a tiny task with its own network. test_maddpg.py and test_minimal_script.py have theirs."""

import pytest
from helpers import (
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    dqn_atari,
    dueling_ddqn_per_atari,
    get_test_id,
    macro_ddqn_vizdoom,
    rainbow_atari,
    read_evaluation,
    train,
)

TASK = {"env_id": "toy_envs:DelayedReward-v0", "n_step": 1, "gamma": 0.9, "eval_episodes": 12, "eval_epsilon": 0}
TASK |= {"learning_starts": 60, "total_timesteps": 100, "train_frequency": 1, "target_network_frequency": 5}
TASK |= {"batch_size": 8, "learning_rate": 3e-4, "end_e": 1}
FP32 = {"precision": "fp32"}  # so that the result does not depend on the CPU
ATARI_FLAGS = FP32 | {"eval_max_frames": 400}


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (dqn_atari, ATARI_FLAGS),
        (double_dqn_atari, ATARI_FLAGS),
        (dueling_ddqn_per_atari, ATARI_FLAGS),
        (rainbow_atari, ATARI_FLAGS | {"learning_rate": 3e-3, "v_min": 0, "v_max": 1, "n_atoms": 11}),
        (cartpole_ddqn, {"hidden_sizes": (32,), "learning_rate": 1e-3, "batch_size": 32, "total_timesteps": 400}),
        (ddqn_vizdoom, FP32 | {"reward_scale": 1}),
        (macro_ddqn_vizdoom, FP32 | {"reward_scale": 1}),
    ],
    ids=get_test_id,
)
@pytest.mark.usefixtures("fake_games")
def test_delayed_reward_is_learned(script, changes):
    """A random policy returns 0.5. The optimal values of an episode's two states are 0.9 and 1."""
    report = read_evaluation(train(script, **TASK | changes))
    assert report["mean_return"] == 1
    assert report["predicted_value"] == pytest.approx(0.95, abs=0.3)


def test_cartpole_is_learned():
    changes = {"hidden_sizes": (64, 64), "batch_size": 128, "buffer_size": 10_000, "total_timesteps": 8000}
    assert read_evaluation(train(cartpole_ddqn, **changes))["mean_return"] > 150  # a random policy returns 22
