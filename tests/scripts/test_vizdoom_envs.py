"""The scripts' view of the real ViZDoom, and the lifetime of its game processes."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import psutil
import pytest
from helpers import load_tensors, posix_only, read_evaluation, train
from processes import build_command, start_command, wait_until

from dqn_extras import ddqn_vizdoom as script
from dqn_replay import ReplayBuffer

pytestmark = posix_only


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("env_id", "episode_actions", "expected_terminated"),
    [("VizdoomBasic-v1", [[0, 2], [1, 3], [1, 3]], {False, True}), ("VizdoomHealthGathering-v1", [[1, 2]], {True})],
)
def test_rewards_and_endings_match_plain_env(env_id, episode_actions, expected_terminated):
    options = {"frame_skip": 4, "screen_format": "RGB24", "screen_resolution": "RES_160X120"}
    with script.start_game_process(env_id) as game, gym.make(env_id, **options) as plain:
        env, rng, endings = script.DoomEnv(game, 0), np.random.default_rng(0), set()
        for seed, actions in enumerate(episode_actions):
            env.reset(seed)
            plain.reset(seed=seed)
            while not env.done:
                env.step(action := int(rng.choice(actions)))
                _, reward, terminated, truncated, _ = plain.step(action)
                assert (env.reward, env.done, env.terminated) == (reward, terminated, terminated and not truncated)
            endings.add(env.terminated)
    assert endings == expected_terminated


def test_time_limit_bootstraps_from_real_frame():
    replay, observations = ReplayBuffer(100, (60, 80), stack=4, gamma=0.5), []
    with script.start_game_process("VizdoomBasic-v1") as game:
        game.game.set_episode_timeout(22)
        env = script.DoomEnv(game, 0)
        for _ in range(8):
            script.add_to_replay(replay, [env], reward_scale=0.5)
            observations.append(env.obs)
            env.reset(1) if env.done else env.step(2)
    batch = replay.get(replay.ids())
    assert batch.returns.tolist() == [-2] * 5 + [-1] and batch.discounts.tolist() == [0.5] * 6
    assert np.array_equal(batch.obs, observations[:6]) and np.array_equal(batch.next_obs, observations[1:7])
    assert observations[6][-1, 2:].std() > 5 and not observations[7][:3].any()
    assert (observations[6][-1, :2] == 100).all()  # 50 bullets


def test_resize_frame():
    screen = np.uint8([[255, 255, 0, 10], [255, 251, 20, 30]])[..., None]
    assert script.resize_frame(screen).tolist() == [[254, 15]]


def test_video_has_every_tic(monkeypatch):
    children = psutil.Process().children()
    monkeypatch.setattr(script, "make_eval_policy", lambda *_: lambda obs: [(0, 0.0)])
    changes = {"total_timesteps": 1, "num_envs": 1, "network": "inception", "eval_episodes": 2, "eval_max_steps": 3}
    directory = train(script, capture_video=True, **changes)
    with imageio.get_reader(directory / "video.mp4") as reader:
        frames, fps = np.array(list(reader.iter_data())), reader.get_meta_data()["fps"]
    assert (frames.shape, fps) == ((12, 240, 320, 3), 35) and read_evaluation(directory)["returns"] == [-12, -12]
    assert np.ptp(frames[0].astype(int), axis=-1).max() > 30
    assert os.listdir() == ["run"] and psutil.Process().children() == children


def test_video_stops_at_episode_end():
    with script.start_game_process("VizdoomBasic-v1") as game:
        env, rng = script.DoomEnv(game, 0), np.random.default_rng(0)
        while not env.terminated:
            env.reset(env.seed + 1) if len(env.actions) == 10 else env.step(int(rng.choice([1, 3])))
    frame_count = sum(1 for _ in script.render_frames(script.Args(), env.seed, [*env.actions, 0, 0]))
    assert 4 * (len(env.actions) - 1) < frame_count <= 4 * len(env.actions)


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, "killpg"), (getattr(signal, "SIGKILL", 9), "kill")])
def test_signal_leaves_checkpoint_and_no_game_process(number, send, tmp_path):
    changes = {"total_timesteps": 10**6, "learning_starts": 8, "checkpoint_frequency": 16, "eval_episodes": 1}
    changes |= {"network": "inception", "exploration": "shifted-multinomial", "eval_max_steps": 2}
    (temporary := tmp_path / "run" / "tmp").mkdir(parents=True)
    process = start_command(build_command(script, **changes), "run/errors.log", TMPDIR=str(temporary))
    try:
        wait_until(Path("run/checkpoint.pt").exists)
        children = psutil.Process(process.pid).children()
        games, watchdogs = ([child for child in children if child.name() == name] for name in ("vizdoom", "sh"))
        shared_memory = [path for sh in watchdogs for path in Path("/dev/shm").glob(f"*{sh.cmdline()[-1]}")]
    finally:
        getattr(os, send)(process.pid, number)  # a terminal sends Ctrl-C to the whole process group
        process.join()
    output = Path("run/errors.log").read_text(encoding="utf-8")
    wait_until(lambda: not any(map(is_alive, children)))
    assert len(games) == len(watchdogs) == 2 and not any(path.exists() for path in shared_memory)
    assert os.listdir() == ["run"] and not list(temporary.glob("tmp*"))
    state = load_tensors("run", "checkpoint.pt")
    assert state["usual_minimum"] != 0
    if number == signal.SIGINT:
        assert process.exitcode == 130 and f"Stopped at step {state['step']}." in output
    resumed = train(script, **changes | {"total_timesteps": state["step"] + 2})
    assert read_evaluation(resumed)["step"] == state["step"] + 2
