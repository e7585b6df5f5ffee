"""The DRQN edit of docs/recipes.md."""

from pathlib import Path

import numpy as np
import pytest
import torch
from documents import read_python_blocks
from helpers import apply_recipe, are_weights_equal, cartpole_ddqn, load_tensors, make_args, read_evaluation, train

from dqn_replay import Sequences

CUE_TASK = {"env_id": "cue_env:Cue-v0"}


@pytest.fixture
def script():
    Path("cue_env.py").write_text(read_python_blocks("recipes.md")[0])
    return apply_recipe("A recurrent agent", cartpole_ddqn)


def test_memory_task_is_learned(script):
    changes = {"learning_starts": 100, "total_timesteps": 500, "batch_size": 32, "learning_rate": 0.01}
    changes |= {"end_lr_fraction": 1, "target_network_frequency": 20, "eval_episodes": 100}
    assert read_evaluation(train(script, **CUE_TASK | changes))["mean_return"] == 1


def test_loss_of_first_steps_matches_acting(script):
    """An episode of three steps, sampled at its second: three of the burn-in's four steps are padding."""
    agent = script.Agent(make_args(script, gamma=0.5, **CUE_TASK))
    replay = script.make_replay_buffer(agent.args)
    observations = np.float32([[1, 0], [0, 0], [0, 1], [0, 0]])
    for index, obs in enumerate(observations):
        replay.add(obs[None], [1], [index], [index == 3], [index == 0])

    state, q_values = None, []
    for obs in observations:
        values, state = script.compute_q_values(agent.q_network, obs, state, agent.device)
        q_values.append(values)
    errors = [2 + 0.5 * q_values[2].max() - q_values[1][1], 3 - q_values[2][1]]
    sequences = Sequences(*map(torch.from_numpy, replay.get_sequences([2], 4, burn_in=4)))
    assert script.compute_sequence_loss(agent, sequences)[0].item() == pytest.approx(np.mean(np.square(errors)))


def test_state_is_reset_between_episodes(script, monkeypatch):
    calls, compute_q_values = [], script.compute_q_values

    def record_call(network, obs, state, device):
        calls.append((network.training, obs[0] != 0, state is None))
        return compute_q_values(network, obs, state, device)

    monkeypatch.setattr(script, "compute_q_values", record_call)
    train(script, total_timesteps=60, eval_frequency=7, eval_episodes=20, **CUE_TASK)
    assert set(calls) == {(is_training, is_first, is_first) for is_training in (0, 1) for is_first in (0, 1)}


def test_state_resumes_mid_episode(script):
    changes = {"learning_starts": 10, "start_e": 0, "end_e": 0, "end_lr_fraction": 1}
    for step_count in 45, 120:
        train(script, total_timesteps=step_count, **changes)
    expected = train(script, run_dir="uninterrupted", total_timesteps=120, **changes)
    assert are_weights_equal(load_tensors("run"), load_tensors(expected))
