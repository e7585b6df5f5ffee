"""AtariEnvs, on real emulators and on a scripted env."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import double_dqn_atari as script
from helpers import read_evaluation, train

from dqn_replay import ReplayBuffer


def make_envs(num_envs=1, seed=0, max_frames=108_000, **changes):
    script.check(args := script.Args(**changes))
    return script.AtariEnvs(args, num_envs, np.random.default_rng(seed), max_frames=max_frames)


def step_envs(envs, actions):
    envs.send(np.array(actions))
    envs.recv()
    return envs.rewards, envs.terminated


@pytest.mark.parametrize(("env_id", "max_frames"), [("BreakoutNoFrameskip-v4", 108_000), ("ALE/SpaceInvaders-v5", 602)])
def test_sampled_stacks_match_emulator(env_id, max_frames):
    envs, rng = make_envs(3, env_id=env_id, max_frames=max_frames), np.random.default_rng(0)
    replay = ReplayBuffer(900, stack=4, num_envs=3, alpha=1, seed=0)
    replay.add(envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start)
    history = [(envs.obs, envs.actions, envs.episode_start)]
    for _ in range(400):
        rewards, terminated = step_envs(envs, rng.integers(4, size=3))
        replay.add(envs.obs[:, -1], envs.actions, rewards, terminated, envs.episode_start)
        history.append((envs.obs, envs.actions, envs.episode_start))
    obs, actions, first = map(np.concatenate, zip(*history, strict=True))
    batch = replay.sample(len(replay))
    assert first[-900:].sum() >= 3 and not first[batch.ids].any()
    assert np.array_equal(batch.obs, obs[batch.ids - 3])
    assert np.array_equal(batch.next_obs, obs[batch.ids])
    assert np.array_equal(batch.actions, actions[batch.ids])


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5", "Breakout-v4"])
def test_step_is_four_frames(env_id):
    envs = make_envs(env_id=env_id)
    before = envs.info["episode_frame_number"]
    for _ in range(10):
        step_envs(envs, [0])
    assert envs.info["episode_frame_number"] - before == 40


@pytest.mark.parametrize(
    ("changes", "sticky"),
    [
        ({}, False),
        ({"sticky_actions": 0.25}, True),
        ({"env_id": "ALE/Breakout-v5"}, True),
        ({"env_id": "ALE/Breakout-v5", "sticky_actions": 0}, False),
    ],
)
def test_sticky_actions_default_to_env_id(changes, sticky, monkeypatch):
    monkeypatch.setattr(script.ale_py, "AtariVectorEnv", partial(script.ale_py.AtariVectorEnv, noop_max=0))
    envs = script.make_vector_env(script.Args(**changes), 2)
    envs.reset(seed=np.array([1, 2]))
    screens = [envs.step(np.full(2, action))[0] for action in np.random.default_rng(0).integers(4, size=50)]
    assert any((one != other).any() for one, other in screens) == sticky


@pytest.mark.parametrize(("life_loss", "expected"), [(True, [4, 3, 2, 1, 0]), (False, [0])])
def test_life_loss_and_fire(life_loss, expected):
    envs, lives_at_ends, fired = make_envs(life_loss=life_loss), [], 0
    for _ in range(400):
        if step_envs(envs, [0])[1]:
            lives_at_ends.append(envs.info["lives"].item())
        fired += envs.actions.item()
        if envs.done:
            break
    assert (lives_at_ends, fired) == (expected, 5)
    step_envs(envs, [0])
    assert envs.episode_start and envs.info["lives"] == 5


def test_action_is_kept_without_fire():
    envs = make_envs(env_id="FreewayNoFrameskip-v4")
    step_envs(envs, [2])
    assert envs.actions == 2


def test_adjacent_seeds_share_no_env(monkeypatch):
    vector_env = Mock(**{"reset.return_value": (None, {})})
    monkeypatch.setattr(script, "make_vector_env", lambda *_: vector_env)
    for seed in 1, 2:
        script.AtariEnvs(script.Args(), 4, script.Agent(script.Args(seed=seed, cuda=False)).rng)
    assert len({seed for call in vector_env.reset.call_args_list for seed in call.kwargs["seed"]}) == 8


def test_returns_are_unclipped_and_reset():
    # reward, terminated, truncated, lives
    transitions = [
        (7, 0, 0, 2),
        (-4, 0, 0, 1),
        (10, 1, 0, 0),
        (0, 0, 0, 3),
        (7, 0, 0, 2),
        (2, 0, 1, 2),
        (0, 0, 0, 3),
    ]
    steps = iter(
        (None, np.array([reward]), np.bool_([end]), np.bool_([limit]), {"lives": np.array([lives])})
        for reward, end, limit, lives in transitions
    )
    envs = make_envs()
    envs.vector_env, envs.info = SimpleNamespace(send=lambda _: None, recv=steps.__next__), {"lives": np.array([3])}
    history = [np.ravel([*step_envs(envs, [0]), envs.episode_start, envs.done, envs.returns]) for _ in transitions]
    rewards, terminated, first, done, returns = np.transpose(history).tolist()
    assert rewards == [1, -1, 1, 0, 1, 1, 0]
    assert terminated == [1, 1, 1, 0, 1, 0, 0]
    assert (first, done) == ([0, 0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 1, 0])
    assert returns == [7, 3, 13, 0, 7, 9, 0]


@pytest.mark.parametrize(("changes", "pressed"), [({"env_id": "ALE/Backgammon-v5"}, 0), ({}, 1), ({"fire": False}, 2)])
def test_fire_action_index(changes, pressed):
    envs = make_envs(**changes)
    step_envs(envs, [2])
    assert envs.actions == pressed


@pytest.mark.usefixtures("small_networks")
def test_game_without_noop_trains():
    assert read_evaluation(train(script, env_id="ALE/Backgammon-v5", learning_starts=4, total_timesteps=8))["step"] == 8


def test_zero_lives_is_not_terminal_on_ale():
    """Q*bert shows 0 lives for some frames before its episode ends."""
    envs = make_envs()
    result = None, np.zeros(1), np.bool_([False]), np.bool_([False]), {"lives": np.array([0])}
    envs.vector_env = SimpleNamespace(send=lambda _: None, recv=lambda: result)
    assert not step_envs(envs, [0])[1]
