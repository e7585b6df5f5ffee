"""MADDPG against known values, on a toy env and on mpe2."""

import itertools
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import (
    are_weights_equal,
    load_tensors,
    make_args,
    raises_run_error,
    read_evaluation,
    read_scalars,
    train,
)
from pettingzoo import ParallelEnv

from dqn_extras import maddpg_per as script
from dqn_replay import Batch, ReplayBuffer


class CompetitiveEnv(ParallelEnv):
    """Two agents of different sizes. The seller's reward is the sum of its actions, the buyer's is minus its own."""

    open_envs: ClassVar = []

    def __init__(self, steps=1, ending="terminated", is_exclusive=False):
        if is_exclusive and self.open_envs:
            raise OSError("the simulator is in use")
        self.possible_agents, self.steps, self.ending = ["seller", "buyer"], steps, ending
        self.open_envs.append(self)

    def close(self):
        self.open_envs.remove(self)

    def observation_space(self, agent):
        return OBSERVATION_SPACES[agent]

    def action_space(self, agent):
        return ACTION_SPACES[agent]

    def observe(self):
        return {"buyer": {"board": np.zeros((2, 2)), "turn": 1}, "seller": np.array([self.time])}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        assert self.agents and all(actions[agent] in self.action_space(agent) for agent in self.agents)
        self.time += 1
        if done := self.time == self.steps:
            self.agents = ["buyer"] if self.ending == "one leaves" else []
        flags = (dict.fromkeys(actions, done and self.ending == name) for name in ("terminated", "truncated"))
        return self.observe(), {"buyer": -actions["buyer"].sum(), "seller": actions["seller"].sum()}, *flags, {}


OBSERVATION_SPACES = {"seller": Box(0, 9, (1,)), "buyer": Dict(board=Box(0, 9, (2, 2)), turn=Discrete(2))}
ACTION_SPACES = {"seller": Box(0, 1, (2, 1)), "buyer": Box(-1, 3, (1,))}
SHORT = {"learning_starts": 8, "total_timesteps": 40, "log_frequency": 8}
BATCH = Batch(*map(torch.tensor, ([[[1.0, 2]]], [[[3.0, 4]]], [[1.0, -1]], [[10.0, -20]], [0.5], [0.25], [0])))
parallel_env = CompetitiveEnv


@pytest.fixture(autouse=True)
def assert_envs_closed():
    CompetitiveEnv.open_envs.clear()
    yield
    assert not CompetitiveEnv.open_envs


def make_env_flags(**env_kwargs):
    return {"env_id": __name__, "env_kwargs": json.dumps(env_kwargs)}


def make_agent(**changes):
    return script.Agent(make_args(script, precision="fp32", **make_env_flags() | changes))


def make_linear_team(actor_biases, critic_weights):
    """Two agents with scalar observations and actions. A critic's inputs are (o1, o2, a1, a2)."""
    team = script.MultiAgentActorCritic(script.Args(hidden_sizes=()), [1, 1], [1, 1], torch.float32)
    for actor, critic, bias, weights in zip(team.actors, team.critics, actor_biases, critic_weights, strict=True):
        actor.output.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([bias]).atanh()})
        critic.output.load_state_dict({"weight": torch.tensor([weights]), "bias": torch.zeros(1)})
    return team


def load_transitions(step):
    replay = ReplayBuffer.load(f"run/checkpoint-{step}.replay")
    return replay.get(replay.ids())


def test_observations_are_concatenated_and_actions_rescaled():
    episode = script.Episode(env := CompetitiveEnv(), 0)
    rewards, terminated = episode.step(np.array([-1, 0.5, 0]))
    env.close()
    assert (rewards.tolist(), terminated, episode.obs.tolist()) == ([0.75, -1], True, [1, 0, 0, 0, 0, 0, 1])


def test_critic_loss():
    team = make_linear_team([0.0, 0.0], [[1.0, 0, 2, 0], [0.0, 1, 0, 3]])  # values 3 and -1
    target_team = make_linear_team([0.5, -0.25], [[1.0, 0, 2, 8], [0.0, 1, 4, 0]])  # next values 2 and 6
    loss, q_values, errors = script.compute_critic_loss(SimpleNamespace(team=team, target_team=target_team), BATCH)
    assert q_values.tolist() == [[3, -1]]
    assert (loss.item(), errors.item()) == pytest.approx((0.25 * (8**2 + 16**2), 12))  # targets 11 and -17


def test_actor_loss():
    team = make_linear_team([0.5, 0.0], [[0.0, 0, 2, 7], [0.0, 0, 11, -3]])
    loss = script.compute_actor_loss(SimpleNamespace(team=team, args=script.Args(action_penalty=0.1)), BATCH)
    assert loss.item() == pytest.approx(-(2 * 0.5 - 7) - 11 + 0.1 * np.arctanh(0.5) ** 2)
    loss.backward()
    gradients = [-2 * (1 - 0.5**2) + 0.2 * np.arctanh(0.5), 3]
    assert [actor.output.bias.grad.item() for actor in team.actors] == pytest.approx(gradients)


def test_actor_inputs_and_initial_weights():
    team = make_agent(hidden_sizes=(400, 300)).team
    before, after = team.compute_actions(torch.zeros(7)), team.compute_actions(torch.eye(7)[0])
    assert (before != after).tolist() == [True, True, False]
    layers = [*team.critics[0].hidden, team.critics[0].output]
    assert [layer.weight.abs().max().item() for layer in layers] == pytest.approx([10**-0.5, 0.05, 3e-3], rel=0.02)
    assert not are_weights_equal(team.critics[0].state_dict(), team.critics[1].state_dict())


def test_update_sets_gradients_targets_and_priorities():
    agent = make_agent(tau=0.25, prioritized_replay_alpha=1, prioritized_replay_eps=1, batch_size=2)
    replay = script.make_replay_buffer(agent.args)
    for parameter in agent.team.critics.parameters():
        parameter.data.zero_()  # so that each TD error is its reward
    for parameter in agent.target_team.parameters():
        parameter.fill_(1)
    for rewards in [0, 0], [1, -3], [-1, 15]:
        replay.add(np.zeros((1, 7), np.float32), [[0, 0, 0]], [rewards], [True], [rewards == [0, 0]])
    agent.update_network(replay)
    agent.update_target_network()
    assert [critic.output.bias.grad.item() for critic in agent.team.critics] == [0, -12]  # none from the actor loss
    for target, online in zip(agent.target_team.parameters(), agent.team.parameters(), strict=True):
        torch.testing.assert_close(target, 0.75 + 0.25 * online)
    assert (replay.sample(1200).ids == 1).sum() == 300  # priorities 2 + 1 and 8 + 1


def test_actors_and_critics_have_own_learning_rates():
    changes = SHORT | make_env_flags() | {"total_timesteps": 16, "learning_rate": 0.01, "actor_learning_rate": 0.002}
    initial_weights = make_agent().team.state_dict()
    weights = load_tensors(train(script, precision="fp32", **changes))
    for name, rate in ("critics.0.output.bias", 0.01), ("actors.1.output.bias", 0.002):
        assert (weights[name] - initial_weights[name]).abs().item() == pytest.approx(rate, rel=0.01)  # one step of Adam


def test_warm_up_is_uniform_and_logs_mean_return_of_agents():
    returns = read_scalars(train(script, total_timesteps=100, **make_env_flags()))["charts/episodic_return"]
    batch = load_transitions(100)
    assert np.quantile(batch.actions, [0.25, 0.75]) == pytest.approx([-0.5, 0.5], abs=0.15)
    assert [value for _, value in returns] == pytest.approx(batch.returns.mean(1), abs=1e-6)


def test_ornstein_uhlenbeck_noise(monkeypatch):
    agent = make_agent(learning_starts=0, noise_theta=0.25, noise_sigma=0.2, end_noise=0, exploration_fraction=1)
    monkeypatch.setattr(script, "compute_action", lambda *_: np.array([0, 0.5, 0.9]))
    agent.rng = SimpleNamespace(standard_normal=lambda size: np.array([1, -2, 1]))
    assert agent.select_action(None) == pytest.approx([0.2, 0.1, 1])
    agent.step = 150
    assert agent.select_action(None) == pytest.approx([0.175, 0.15, 1])
    assert agent.noise == pytest.approx([0.35, -0.7, 0.35])


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.5), ("terminated", 0)])
def test_episode_end_sets_discount_and_resets_noise(ending, discount, monkeypatch):
    has_noise, select = [], script.Agent.select_action
    monkeypatch.setattr(script.Agent, "select_action", lambda a, obs: has_noise.append(any(a.noise)) or select(a, obs))
    train(script, gamma=0.5, learning_starts=0, total_timesteps=9, **make_env_flags(steps=3, ending=ending))
    batch = load_transitions(9)
    assert (batch.next_obs[:, 0, 0].tolist(), batch.discounts.tolist()) == ([1, 2, 3] * 3, [0.5, 0.5, discount] * 3)
    assert has_noise == [False, True, True] * 3


@pytest.mark.parametrize("prioritized", [True, False])
def test_each_agent_learns_from_own_reward(prioritized):
    changes = {"hidden_sizes": (32,), "batch_size": 32, "train_frequency": 1, "prioritized_replay": prioritized}
    changes |= {"learning_rate": 0.01, "actor_learning_rate": 0.01, "learning_starts": 50}
    result = read_evaluation(train(script, total_timesteps=200, **changes, **make_env_flags()))
    assert (result["return_of_seller"], result["return_of_buyer"]) == pytest.approx((2, 1), abs=0.1)
    assert (result["mean_return"], result["predicted_value"]) == pytest.approx((1.5, 1.5), abs=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (make_env_flags(steps=5, ending="one leaves"), r"fixed set of agents, got \['buyer'\] after 5 steps"),
        ({"env_kwargs": '{"continuous_actions": false}'}, "speaker_0 must be a bounded .* Box, got Discrete"),
        ({"env_kwargs": "{N: 3}"}, "--env-kwargs"),
        (make_env_flags(color=1), "unexpected keyword argument 'color'"),
        (make_env_flags() | {"capture_video": True}, "render_mode"),
    ],
)
def test_invalid_input_is_rejected_before_training(changes, message):
    with raises_run_error(message):
        train(script, **changes)
    assert not list(Path().iterdir())


def test_resume_from_mid_episode_is_exact_and_records_video(monkeypatch):
    changes = SHORT | {"env_id": "simple_spread_v4", "exploration_fraction": 0, "prioritized_replay_beta": 1}
    train(script, **changes | {"total_timesteps": 31})
    monkeypatch.setattr(sys, "argv", ["", "--run-dir", "run", "--total-timesteps", "56", "--capture-video"])
    runpy.run_path(script.__file__, run_name="__main__")  # the other arguments default to the stored ones
    expected = train(script, run_dir="uninterrupted", **changes | {"total_timesteps": 56})
    assert are_weights_equal(load_tensors("run"), load_tensors(expected))
    assert read_evaluation("run") == read_evaluation(expected)
    assert read_scalars("run")["charts/episodic_return"] == read_scalars(expected)["charts/episodic_return"]
    with imageio.get_reader("run/video.mp4") as reader:
        assert (reader.count_frames(), reader.get_meta_data()["fps"]) == (25, 10)
    evaluated = train(script, run_dir="evaluated", load_model="run/model.pt", eval_only=True, **changes)
    assert read_evaluation(evaluated) == read_evaluation(expected) | {"step": 0}


@pytest.mark.parametrize("has_checksum", [True, False])
def test_resume_starts_new_episode_if_env_ignores_seed(has_checksum, monkeypatch):
    reset, start_times = CompetitiveEnv.reset, itertools.count(100, 100)

    def reset_unseeded(env, seed):
        reset(env)
        env.time = next(start_times)
        env.steps = env.time + 9
        return env.observe(), {}

    monkeypatch.setattr(CompetitiveEnv, "reset", reset_unseeded)
    train(script, total_timesteps=5, **make_env_flags())
    if not has_checksum:  # as in releases 0.1 and 0.2
        state = load_tensors("run", "checkpoint.pt")
        del state["episode_checksum"]
        torch.save(state, "run/checkpoint.pt")
    train(script, total_timesteps=8, **make_env_flags())
    batch = load_transitions(8)
    assert (batch.obs[:, 0, 0] % 100).tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert (batch.next_obs[:, 0, 0] - batch.obs[:, 0, 0]).tolist() == [1] * 8


def test_env_exception_saves_and_propagates(monkeypatch):
    step, step_indices = CompetitiveEnv.step, itertools.count(-3)  # `check` runs one episode first

    def fail_after_20_steps(env, actions):
        if next(step_indices) == 20:
            raise BrokenPipeError("the simulator crashed")
        return step(env, actions)

    monkeypatch.setattr(CompetitiveEnv, "step", fail_after_20_steps)
    changes = SHORT | make_env_flags(steps=3)
    with pytest.raises(BrokenPipeError, match="the simulator crashed"):
        train(script, **changes)
    assert load_tensors("run", "checkpoint.pt")["step"] == 20
    train(script, **changes)
    assert load_transitions(40).obs[:, 0, 0].tolist() == [step % 3 for step in range(40)]  # it resumed in mid-episode
    assert are_weights_equal(load_tensors("run"), load_tensors(train(script, run_dir="uninterrupted", **changes)))


def test_single_instance_env_is_evaluated_at_end(capsys):
    train(script, eval_frequency=16, **SHORT, **make_env_flags(is_exclusive=True))
    assert [step for step, _ in read_scalars("run")["eval/episodic_return"]] == [40]
    assert capsys.readouterr().out.count("evaluation skipped") == 2


def test_warm_up_uses_loaded_policy():
    team = make_agent().team
    for actor in team.actors:
        actor.output.bias.data.fill_(20)
    torch.save(team.state_dict(), "model.pt")
    train(script, load_model="model.pt", noise_sigma=0, total_timesteps=5, **make_env_flags())
    assert load_transitions(5).actions.tolist() == [[1, 1, 1]] * 5
