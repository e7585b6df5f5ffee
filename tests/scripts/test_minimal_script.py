"""extras/minimal_dqn_atari.py, by itself and with the tools."""

import csv
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import (
    BREAKOUT,
    double_dqn_atari,
    load_tensors,
    make_args,
    read_all_files,
    read_evaluation,
    read_scalars,
    train,
)
from processes import run_command

from dqn_extras import minimal_dqn_atari as minimal
from dqn_replay import Batch, ReplayBuffer
from dqn_tools import scripts
from dqn_tools.compare import command as compare
from dqn_tools.compare import plots
from dqn_tools.sweep import plan, preflight

SHORT = {"run_dir": "minimal", "num_envs": 2, "learning_starts": 20, "total_timesteps": 32, "cuda": False}


def test_updates_equal_those_of_full_script_which_evaluates_model(monkeypatch):
    batches, compute_td_loss = [], minimal.compute_td_loss

    def record_batch(q_network, target_network, batch):
        batches.append(batch._replace(returns=torch.arange(32.0)))  # the first steps have no reward
        return compute_td_loss(q_network, target_network, batches[-1])

    monkeypatch.setattr(minimal, "compute_td_loss", record_batch)
    minimal.train(minimal.Args(target_network_frequency=28, **SHORT))

    agent = double_dqn_atari.Agent(make_args(double_dqn_atari, precision="fp32"))
    for step, batch in zip([24, 28, 32], batches, strict=True):
        agent.train_on_batch(double_dqn_atari.compute_td_loss, agent.optimizer.step, *batch)
        if step == 28:
            agent.update_target_network()
    weights = load_tensors("minimal")
    distance = sum((weights[name] - weight).abs().sum() for name, weight in agent.q_network.state_dict().items())
    assert distance < 0.01  # each update moves them by about 50

    changes = {"load_model": "minimal/model.pt", "eval_only": True, "gamma": 0.1, "precision": "fp32"} | BREAKOUT
    expected = agent.q_network(batches[0].obs).amax(1).mean().item()
    assert read_evaluation(train(double_dqn_atari, **changes))["predicted_value"] == pytest.approx(expected, rel=0.1)


def test_target_is_double():
    batch = Batch(None, None, *map(torch.tensor, ([1], [1.0], [0.5], [1.0], [0])))
    loss = minimal.compute_td_loss(lambda _: torch.tensor([[2.0, 1]]), lambda _: torch.tensor([[4.0, 6]]), batch)
    assert loss == (1 + 0.5 * 4 - 1) ** 2


class SideEnvs:
    """Replaces ALE's vector env. An action earns 1 if it names the bright half of the frame. Episodes have 8 steps."""

    single_action_space = SimpleNamespace(n=2)

    def __init__(self, game, num_envs, **options):
        self.rng, self.num_envs, self.time = np.random.default_rng(0), num_envs, 0

    def observe(self):
        self.sides = self.rng.integers(2, size=self.num_envs)
        if self.time == 0:
            self.obs = np.zeros((self.num_envs, 4, 84, 84), np.uint8)
        frames = np.uint8(255) * (np.arange(84) // 42 == self.sides[:, None, None, None]).repeat(84, 2)
        self.obs = np.concatenate([self.obs[:, 1:], frames], 1)
        return self.obs

    def reset(self, seed):
        return self.observe(), {"lives": np.zeros(self.num_envs)}

    def send(self, actions):
        self.time = (self.time + 1) % 9
        self.rewards = (actions == self.sides) * (self.time > 0) * 1

    def recv(self):
        terminated = np.full(self.num_envs, self.time == 8)
        return self.observe(), self.rewards, terminated, terminated & False, {"lives": np.zeros(self.num_envs)}

    def close(self):
        pass


def test_task_is_learned(monkeypatch):
    monkeypatch.setattr(minimal.ale_py, "AtariVectorEnv", SideEnvs)
    changes = {"num_envs": 4, "total_timesteps": 432, "learning_starts": 100, "batch_size": 16, "gamma": 0.1}
    changes |= {"learning_rate": 3e-4, "end_e": 0, "exploration_fraction": 0.8}
    returns = read_scalars(minimal.train(minimal.Args(**SHORT | changes)))["charts/episodic_return"]
    assert [value for _, value in returns[-8:]] == [8] * 8 and np.mean([value for _, value in returns[:8]]) < 6


def test_warm_up_is_random_whatever_epsilon(monkeypatch):
    actions = []
    monkeypatch.setattr(minimal.ale_py, "AtariVectorEnv", SideEnvs)
    monkeypatch.setattr(minimal.QNetwork, "forward", lambda _, obs: torch.tensor([[1.0, 0]] * len(obs)))
    monkeypatch.setattr(ReplayBuffer, "add", lambda _, frames, step_actions, *rest, first: actions.extend(step_actions))
    minimal.train(minimal.Args(start_e=0, end_e=0, **SHORT))
    assert set(actions[2:22]) == {0, 1} and set(actions[22:]) == {0}


def test_rewards_are_clipped_and_lost_life_is_terminal(monkeypatch):
    # reward, terminated, truncated, lives
    steps = [(7, 0, 0, 2), (-4, 0, 0, 1), (0, 0, 0, 0), (3, 1, 0, 0), (0, 0, 0, 2), (5, 0, 1, 2)]
    obs = np.zeros((1, 4, 84, 84), np.uint8)
    envs = Mock(single_action_space=SimpleNamespace(n=2))
    envs.reset.return_value = obs, {"lives": np.array([2])}
    envs.recv.side_effect = [
        (obs, np.array([reward]), np.bool_([terminated]), np.bool_([truncated]), {"lives": np.array([lives])})
        for reward, terminated, truncated, lives in steps
    ]
    replay = ReplayBuffer(9, stack=4, gamma=0.5)
    monkeypatch.setattr(minimal.ale_py, "AtariVectorEnv", lambda *_, **__: envs)
    monkeypatch.setattr(minimal, "ReplayBuffer", lambda *_, **__: replay)

    directory = minimal.train(minimal.Args(**SHORT | {"num_envs": 1, "total_timesteps": 6}))
    batch = replay.get(replay.ids())
    assert (batch.returns.tolist(), batch.discounts.tolist()) == ([1, -1, 0, 1, 1], [0.5, 0, 0.5, 0, 0.5])
    assert read_scalars(directory)["charts/episodic_return"] == [(4, 6), (6, 5)]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "BreakotNoFrameskip-v4", "ALE/Pong-v9"])
def test_other_env_is_rejected(env_id):
    with pytest.raises(ValueError, match=f"--env-id must be an ALE game, .* got '{env_id}'"):
        minimal.train(minimal.Args(env_id=env_id))
    assert not list(Path().iterdir())


def test_run_is_never_overwritten():
    args = minimal.Args(**SHORT | {"total_timesteps": 2})
    before = read_all_files(minimal.train(args))
    with pytest.raises(FileExistsError, match="--run-dir minimal already contains"):
        minimal.train(args)
    assert read_all_files("minimal") == before


def test_edited_copy_is_swept_and_compared_separately(monkeypatch):
    scripts.main(scripts.Args("minimal_dqn_atari"))
    flags = ["--num-envs", "1", "--total-timesteps", "400", "--no-cuda"]
    (run,) = plan.plan_runs(plan.Args(("minimal_dqn_atari.py",), ("ALE/Breakout-v5",), (1,)), flags)
    (run.parsed_args,) = preflight.validate_flag_lists(run.script, [run.command[1:]])
    run.run_dir.mkdir(parents=True)
    monkeypatch.setattr("dqn_tools.sweep.run.subprocess", Mock(Popen=lambda command, **_: run_command(command[1:])))
    run.start_process({})
    run.save_exit_code(0)
    assert (run.get_status(), run.requested_steps) == ("finished", 400)

    path = Path("minimal_dqn_atari.py")
    path.write_text(path.read_text().replace("F.mse_loss", "F.huber_loss"))
    monkeypatch.setattr(minimal, "__file__", str(path))
    minimal.train(minimal.Args(env_id="ALE/Breakout-v5", seed=2, num_envs=1, total_timesteps=400, cuda=False))

    monkeypatch.setattr(plots, "save_figure", lambda *_: None)
    compare.main(compare.Args((Path("runs"),)))
    rows = list(csv.DictReader(Path("comparison/scores.csv").read_text("utf-8-sig").splitlines()))
    assert sorted(row["seed"] for row in rows) == ["1", "2"] and len({row["label"] for row in rows}) == 2
