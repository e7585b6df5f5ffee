"""For the tests of the scripts: small networks, fake games, and less overhead in each run."""

import gc
import os
from contextlib import nullcontext
from functools import cache
from importlib.metadata import PathDistribution

import gymnasium as gym
import pytest
from helpers import DOOM, SmallNetwork, ddqn_vizdoom, double_dqn_atari, dqn_atari, dueling_ddqn_per_atari
from tensorboard.summary.writer import event_file_writer
from toy_envs import FakeGame

# TensorBoard sorts the event files of one second and process by this counter, as text.
event_file_writer._global_uid._value = 10**6
# Each run records the version of every installed package. Parse their metadata once.
read_metadata = PathDistribution.metadata.fget
read_cached_metadata = cache(lambda path: read_metadata(PathDistribution(path)))
PathDistribution.metadata = property(lambda distribution: read_cached_metadata(distribution._path))


@pytest.fixture(autouse=True)
def freeze_existing_objects():
    gc.freeze()  # each graph capture calls gc.collect, which would traverse every imported module
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    """No test cuts the power. The tests of a full disk install an fsync of their own."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def small_networks(monkeypatch):
    """For tests that do not depend on the architecture."""
    for script in dqn_atari, double_dqn_atari, dueling_ddqn_per_atari, ddqn_vizdoom:
        monkeypatch.setattr(script, "QNetwork", SmallNetwork)


@pytest.fixture
def fake_games(monkeypatch):
    """Give the ViZDoom agents one of toy_envs.py in place of a game process. Return the games that they start."""
    games = []

    def make_game(env_id):
        return FakeGame(gym.make("toy_envs:Drift-v0" if env_id.startswith("Vizdoom") else env_id))

    def start_game(env_id):
        games.append(make_game(env_id))
        return nullcontext(games[-1])

    for script in DOOM:
        monkeypatch.setattr(script, "check_scenario", lambda env_id: int(make_game(env_id).env.action_space.n))
        monkeypatch.setattr(script, "start_game_process", start_game)
    return games
