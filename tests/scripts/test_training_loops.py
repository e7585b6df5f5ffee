"""What each script's loop stores, and when and with which values it acts, samples and updates."""

import math
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fake_cuda import install_fake_cuda
from helpers import (
    DISTINCT_LOOPS,
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    get_test_id,
    load_tensors,
    macro_ddqn_vizdoom,
    maddpg_per,
    make_args,
    rainbow_atari,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling
from toy_envs import CounterEnv

from dqn_replay import ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks", "fake_games")
PRIORITIZED_IMAGE_LOOPS = [dueling, rainbow_atari, ddqn_vizdoom]  # the macro agent has the last one's loop
IMAGE_LOOPS = [double_dqn_atari, *PRIORITIZED_IMAGE_LOOPS]


def record_call_steps(monkeypatch, owner, method_name):
    """Replace a method whose first or second argument is the agent."""
    steps = []

    def record_step(*args):
        steps.append(next(arg.step for arg in args if hasattr(arg, "q_network")))

    monkeypatch.setattr(owner, method_name, record_step)
    return steps


def record_calls(monkeypatch, owner, name):
    """Return a mock that receives each call. The function still runs."""
    calls, function = Mock(), getattr(owner, name)

    def record_call(*args, **options):
        calls(*args, **options)
        return function(*args, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("script", "num_envs"),
    [(double_dqn_atari, 1), (double_dqn_atari, 16), *((script, 3) for script in IMAGE_LOOPS), (cartpole_ddqn, 1)],
    ids=get_test_id,
)
def test_frequencies_are_independent_of_num_envs(script, num_envs, monkeypatch):
    updates = record_call_steps(monkeypatch, script.Agent, "update_network")
    target_updates = record_call_steps(monkeypatch, script.Agent, "update_target_network")
    saves = record_call_steps(monkeypatch, script.RunDirectory, "save_checkpoint")
    changes = {"total_timesteps": 141, "learning_starts": 20, "train_frequency": 4, "gradient_steps": 2}
    changes |= {"target_network_frequency": 10, "log_frequency": 20, "eval_frequency": 50, "checkpoint_frequency": 40}
    changes |= {} if script is cartpole_ddqn else {"num_envs": num_envs}
    logged = read_scalars(train(script, **changes))

    def get_iteration_ends(*steps):
        ends = [math.ceil(step / num_envs) * num_envs for step in steps]
        return [end for end in ends if end < 141]

    assert updates == sorted(2 * list(range(24, 141, 4)))
    assert target_updates == list(range(30, 141, 10))
    assert [step for step, _ in logged["charts/epsilon"]] == get_iteration_ends(*range(20, 141, 20))
    assert [step for step, _ in logged["eval/episodic_return"]] == [*get_iteration_ends(50, 100), 141]
    assert saves == [*get_iteration_ends(40, 80, 120), 141]


def test_maddpg_updates_target_after_each_gradient_step(monkeypatch):
    updates = record_call_steps(monkeypatch, maddpg_per.Agent, "update_network")
    target_updates = record_call_steps(monkeypatch, maddpg_per.Agent, "update_target_network")
    train(maddpg_per, learning_starts=10, total_timesteps=20, train_frequency=5, gradient_steps=2)
    assert updates == target_updates == [15, 15, 20, 20]


def test_target_per_episode(monkeypatch):
    target_updates = record_call_steps(monkeypatch, cartpole_ddqn.Agent, "update_target_network")
    logged = read_scalars(train(cartpole_ddqn, target_per_episode=True, learning_starts=0))
    assert target_updates == [step for step, _ in logged["charts/episodic_return"]]
    assert target_updates == np.cumsum([value for _, value in logged["charts/episodic_return"]]).tolist()


@pytest.mark.parametrize("script", [*IMAGE_LOOPS, cartpole_ddqn], ids=get_test_id)
def test_transitions_are_stored_and_returns_logged(script):
    """The env shows 10 times its step, pays its action plus 2, terminates on action 2 and is truncated at step 3."""
    reward_scale = 0.25 if hasattr(script.Args, "reward_scale") else 1
    changes = {"reward_scale": reward_scale} if reward_scale != 1 else {}
    directory = train(script, env_id="toy_envs:Counter-v0", total_timesteps=150, n_step=1, gamma=0.5, **changes)
    replay = ReplayBuffer.load(directory / "checkpoint-150.replay")
    batch = replay.get(replay.ids())

    intensities = [stacks.reshape(len(stacks), replay.stack, -1).mean(2) for stacks in (batch.obs, batch.next_obs)]
    stacks = [(0, 0, 0, 10), (0, 0, 10, 20), (0, 10, 20, 30), (10, 20, 30, 40)]
    stacks = [stack[-replay.stack :] for stack in stacks]
    assert {(tuple(obs), tuple(next_obs)) for obs, next_obs in zip(*intensities, strict=True)} == set(pairwise(stacks))
    assert batch.returns.tolist() == (reward_scale * (batch.actions + 2)).tolist()
    assert batch.discounts.tolist() == np.where(batch.actions == 2, 0, 0.5).tolist()

    logged = read_scalars(directory)
    episodes = zip(logged["charts/episodic_length"], logged["charts/episodic_return"], strict=True)
    returns_by_length = {1: {4}, 2: {6, 7}, 3: {6, 7, 8, 9, 10}}
    assert all(value in returns_by_length[length] for (_, length), (_, value) in episodes)


@pytest.mark.parametrize("script", DISTINCT_LOOPS, ids=get_test_id)
def test_replay_buffer_follows_flags(script):
    changes = {"buffer_size": 120, "n_step": 4, "gamma": 0.25}
    if not hasattr(script.Args, "prioritized_replay"):
        replay = script.make_replay_buffer(make_args(script, **changes))
        assert (replay.capacity, replay.n_step, replay.gamma, replay.alpha) == (120, 4, 0.25, 0)
        return

    for is_prioritized, alpha in (True, 0.75), (False, 0):
        args = make_args(script, prioritized_replay=is_prioritized, prioritized_replay_alpha=0.75, **changes)
        replay = script.make_replay_buffer(args)
        assert (replay.capacity, replay.n_step, replay.gamma, replay.alpha) == (120, 4, 0.25, alpha)


@pytest.mark.parametrize("script", [*IMAGE_LOOPS, cartpole_ddqn], ids=get_test_id)
def test_optimizer_follows_flags(script):
    (group,) = script.Agent(make_args(script, learning_rate=0.125, adam_eps=0.25)).optimizer.param_groups
    assert (group["lr"], group["eps"]) == (0.125, 0.25)


@pytest.mark.parametrize("script", [ddqn_vizdoom, cartpole_ddqn], ids=get_test_id)
def test_each_episode_has_new_seed(script, monkeypatch):
    calls = record_calls(monkeypatch, CounterEnv, "reset")
    train(script, env_id="toy_envs:Counter-v0", total_timesteps=40)
    seeds = [call.kwargs["seed"] for call in calls.call_args_list if call.kwargs["seed"]]  # checks use seed 0
    assert len(set(seeds)) == len(seeds) > 10


@pytest.mark.parametrize("script", [*IMAGE_LOOPS, macro_ddqn_vizdoom], ids=get_test_id)
def test_epsilon_follows_schedule_and_evaluation_flag(script, monkeypatch):
    calls = record_calls(monkeypatch, script, "sample_epsilon_greedy")
    changes = {"learning_starts": 2, "total_timesteps": 8, "train_frequency": 99, "n_step": 1, "eval_epsilon": 0.1}
    changes |= {"noisy_std": 0} if script is rainbow_atari else {}
    train(script, start_e=1, end_e=0.25, exploration_fraction=0.75, **changes)
    epsilons = [call.kwargs.get("epsilon") or call.args[1] for call in calls.call_args_list]
    assert epsilons[:3] == [0.75, 0.5, 0.25] and set(epsilons[3:]) == {0.1}


def test_cartpole_explores_with_epsilon():
    agent = cartpole_ddqn.Agent(make_args(cartpole_ddqn, learning_starts=1, end_e=0.2, exploration_fraction=0.5))
    agent.q_network.network[-1].bias.data[0] = 100
    for agent.step, epsilon in (0, 1), (75, 0.6), (300, 0.2):
        actions = [agent.select_action(np.zeros(4, np.float32)) for _ in range(1000)]
        assert np.mean(actions) == pytest.approx(epsilon / 2, abs=0.05)


@pytest.mark.parametrize(
    ("script", "is_prefetched"),
    [*((script, False) for script in [*PRIORITIZED_IMAGE_LOOPS, maddpg_per]), (dueling, True)],
    ids=get_test_id,
)
def test_beta_is_annealed(script, is_prefetched, monkeypatch):
    if is_prefetched:
        install_fake_cuda(monkeypatch, script)
    calls = record_calls(monkeypatch, ReplayBuffer, "sample")
    changes = {"learning_starts": 8, "total_timesteps": 32, "train_frequency": 8}
    train(script, prioritized_replay=True, prioritized_replay_beta=0.2, **changes)
    betas = [call.kwargs.get("beta") or call.args[2] for call in calls.call_args_list]
    assert betas == pytest.approx([0.6, 0.6, 0.8, 1] if is_prefetched else [0.6, 0.8, 1])


@pytest.mark.parametrize("script", PRIORITIZED_IMAGE_LOOPS, ids=get_test_id)
def test_priorities_are_stored_after_each_iteration(script, monkeypatch):
    expected, compute_td_loss = [], script.compute_td_loss

    def record_priorities(agent, batch):
        assert calls.call_count == len(expected)
        outputs = compute_td_loss(agent, batch)
        expected.append((batch.ids.tolist(), pytest.approx(outputs[2].numpy() + 0.5)))
        return outputs

    calls = record_calls(monkeypatch, ReplayBuffer, "update_priorities")
    monkeypatch.setattr(script, "compute_td_loss", record_priorities)
    train(script, prioritized_replay=True, prioritized_replay_eps=0.5, learning_starts=20, total_timesteps=32)
    assert len(expected) == 3
    assert [(call.args[1].tolist(), call.args[2].tolist()) for call in calls.call_args_list] == expected


@pytest.mark.parametrize("script", [*IMAGE_LOOPS, cartpole_ddqn, maddpg_per], ids=get_test_id)
def test_update_discards_previous_gradient(script, monkeypatch):
    update_network = script.Agent.update_network

    def update_after_nan_gradient(agent, replay):
        for parameter in agent.q_network.parameters():
            parameter.grad = torch.full_like(parameter, torch.nan)
        update_network(agent, replay)

    monkeypatch.setattr(script.Agent, "update_network", update_after_nan_gradient)
    state = load_tensors(train(script, train_frequency=4, learning_starts=16, total_timesteps=24), "checkpoint.pt")
    assert all(moments["step"] == 2 and moments["exp_avg"].isfinite().all() for moments in state["optimizer"].values())


def train_one_update(script, max_grad_norm):
    """Return the norm of the gradient that Adam received, and the logged one."""
    changes = {"learning_starts": 19, "train_frequency": 20, "log_frequency": 20, "total_timesteps": 21}
    directory = train(script, run_dir=str(max_grad_norm), max_grad_norm=max_grad_norm, **changes)
    moments = load_tensors(directory, "checkpoint.pt")["optimizer"].values()  # a tenth of the first gradient
    ((_, logged_norm),) = read_scalars(directory)["losses/grad_norm"]
    return 10 * np.linalg.norm([state["exp_avg"].norm() for state in moments]), logged_norm


@pytest.mark.parametrize("script", [*IMAGE_LOOPS, cartpole_ddqn], ids=get_test_id)
def test_gradient_is_clipped_and_logged_unclipped(script):
    norm, logged_norm = train_one_update(script, 0)
    assert logged_norm == pytest.approx(norm, rel=1e-3) and norm > 1e-3
    assert train_one_update(script, 1e-4) == pytest.approx((1e-4, norm), rel=1e-3)


def test_maddpg_clips_each_of_four_networks():
    assert train_one_update(maddpg_per, 1e-5)[0] == pytest.approx(2e-5, rel=0.05)
