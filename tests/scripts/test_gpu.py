"""The scripts on a real GPU. These tests need neither ViZDoom, mpe2 nor MinAtar."""

import copy

import pytest
import torch
from helpers import (
    ATARI,
    BREAKOUT,
    RECIPES,
    append_line,
    apply_recipe,
    are_weights_equal,
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    flatten_weights,
    get_test_id,
    import_patched_script,
    load_run,
    load_tensors,
    macro_ddqn_vizdoom,
    make_args,
    make_random_replay,
    needs_cuda,
    rainbow_atari,
    read_evaluation,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling

from dqn_extras import minimal_dqn_atari

pytestmark = needs_cuda

GPU = {"cuda": True, "compile": True, "num_envs": 8, "batch_size": 32}
AFTER_UPDATE = "self.training_graph(*batch)\n"
AFTER_OPTIMIZER = "make_optimizer(self.q_network, args, self.device)\n"
FLATTEN = "            nn.Flatten(),\n"
HIDDEN_LAYER = "            WideLinear(3136, 512),\n"

# The edits, the flags, and the largest distance from the eager weights, as a fraction of the distance that those moved
EDITS = {
    "none": ([], {}, 0.005),
    "rmsprop": ([], {"optimizer": "rmsprop"}, 0.005),
    "bf16": ([], {"precision": "bf16"}, 0.1),
    "assigned lr": ([append_line(AFTER_UPDATE, '        self.optimizer.param_groups[0]["lr"] *= 0.9')], {}, 0.005),
    "StepLR": (
        [
            append_line(AFTER_OPTIMIZER, "        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 9)"),
            append_line(AFTER_UPDATE, "        self.schedule.step()"),
        ],
        {},
        0.005,
    ),
    "frozen layer": (
        [append_line(AFTER_OPTIMIZER, "        self.q_network.network[0].requires_grad_(False)")],
        {},
        0.05,
    ),
    "BatchNorm": ([(FLATTEN, f"            nn.BatchNorm2d(64),\n{FLATTEN}")], {}, 0.1),
    "LayerNorm": ([append_line(HIDDEN_LAYER, "            nn.LayerNorm(512),")], {}, 0.1),
    "dropout": ([append_line(HIDDEN_LAYER, "            nn.Dropout(0.1),")], {}, 0.6),  # compiled masks differ
}


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)


def compute_weight_change(script, **changes):
    """Of 30 updates on fixed data, so that rounding changes neither the actions nor the priorities."""
    args = make_args(script, **GPU | {"precision": "fp32"} | changes)
    agent = script.Agent(args)
    replay = make_random_replay(script, args, agent.num_actions)
    initial_weights = flatten_weights(agent.q_network)

    for index in range(30):
        agent.step = args.learning_starts + index
        agent.update_network(replay)
        if not hasattr(script, "compute_spr_loss"):  # that recipe does not prefetch
            agent.prefetch_batches(replay)
        if index % 10 == 9:
            getattr(agent, "reset_head", agent.update_target_network)()
    return flatten_weights(agent.q_network) - initial_weights


def assert_compiled_matches_eager(script, tolerance, **changes):
    eager = compute_weight_change(script, compile=False, **changes)
    compiled = compute_weight_change(script, **changes)
    distance = ((compiled - eager).norm() / eager.norm()).item()
    print(f"relative distance: {distance:.4f}")
    assert distance < tolerance
    assert torch.equal(compiled, compute_weight_change(script, **changes))


@pytest.mark.parametrize("name", EDITS)
def test_gpu_edited_copy_matches_eager(name):
    edits, changes, tolerance = EDITS[name]
    assert_compiled_matches_eager(import_patched_script(double_dqn_atari, *edits), tolerance, **changes)


@pytest.mark.parametrize("title", RECIPES)
def test_gpu_recipe_matches_eager(title):
    tolerance = 0.6 if title == "Random shifts" else 0.2  # compiled random numbers differ
    assert_compiled_matches_eager(apply_recipe(title), tolerance)


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (dueling, {}),
        (rainbow_atari, {"network": "nature", "noisy_std": 0, "end_lr_fraction": 0.1}),
        (ddqn_vizdoom, {}),
        (ddqn_vizdoom, {"network": "inception"}),
        (macro_ddqn_vizdoom, {}),
    ],
    ids=get_test_id,
)
@pytest.mark.usefixtures("fake_games")
def test_gpu_script_matches_eager(script, changes):
    assert_compiled_matches_eager(script, 0.2, **changes)


def test_gpu_without_triton_captures_eager_update(monkeypatch):
    eager = compute_weight_change(double_dqn_atari, compile=False)
    monkeypatch.setattr(double_dqn_atari.util, "find_spec", lambda name: None)
    monkeypatch.delattr(torch, "compile")
    assert torch.equal(compute_weight_change(double_dqn_atari), eager)


@pytest.mark.parametrize("script", [*ATARI[1:], cartpole_ddqn], ids=get_test_id)
def test_gpu_seed_determines_weights_across_resume(script):
    changes = {"cuda": True} if script is cartpole_ddqn else GPU | BREAKOUT
    for step_count in 300, 400:
        first = train(script, run_dir="first", total_timesteps=step_count, **changes)
        second = train(script, run_dir="second", total_timesteps=step_count, eval_frequency=40, **changes)
    assert read_evaluation(first)["step"] == 400
    assert are_weights_equal(load_tensors(first), load_tensors(second))


def test_gpu_run_resumes_across_devices():
    script = import_patched_script(
        dueling,
        append_line(AFTER_OPTIMIZER, "        self.totals, self.last = [torch.zeros((), device=self.device)], None"),
        append_line(
            " td_errors.clone()))\n",
            "        self.totals[0] += 1\n        self.last = {'x': td_errors + (self.last['x'] if self.last else 0)}",
        ),
    )
    for step_count, cuda in (240, True), (280, False), (320, True):
        train(script, total_timesteps=step_count, **GPU | {"cuda": cuda})

    agent, _ = load_run(script, total_timesteps=320, **GPU)
    assert {state["step"].item() for state in agent.optimizer.state.values()} == {30}
    assert agent.totals[0].item() == 30 and agent.totals[0].is_cuda and agent.last["x"].is_cuda


def test_gpu_captured_evaluation_equals_eager_evaluation():
    changes = GPU | {"total_timesteps": 2, "eval_episodes": 4, "eval_epsilon": 0.5, "eval_max_frames": 2000}
    changes |= BREAKOUT | {"precision": "fp32", "gamma": 0.5}
    captured = read_evaluation(train(double_dqn_atari, **changes))
    eager = read_evaluation(train(double_dqn_atari, run_dir="eager", **changes | {"compile": False}))
    assert captured == eager | {"predicted_value": pytest.approx(eager["predicted_value"], abs=1e-5)}


def test_gpu_update_never_synchronizes():
    args = make_args(dueling, **GPU)
    agent = dueling.Agent(args)
    replay = make_random_replay(dueling, args, agent.num_actions)
    for index in range(8):
        torch.cuda.set_sync_debug_mode("error" if index > 3 else "default")
        try:
            agent.update_network(replay)
            agent.update_network(replay)
            agent.prefetch_batches(replay)
        finally:
            torch.cuda.set_sync_debug_mode("default")

        obs = torch.from_numpy(replay.sample(2).obs)
        torch.testing.assert_close(agent.acting_graph(obs), copy.deepcopy(agent.q_network)(obs.cuda()))
        first, second = agent.td_errors
        assert not any(
            map(torch.equal, first, second, strict=True)
        )  # each output was copied before the next replay overwrote it
        agent.update_priorities(replay)


def test_gpu_minimal_script_is_unchanged_by_capture():
    flags = {"total_timesteps": 400, "learning_starts": 200, "num_envs": 8, "target_network_frequency": 40}
    eager, captured = (minimal_dqn_atari.train(minimal_dqn_atari.Args(compile=on, **flags)) for on in (False, True))
    assert are_weights_equal(load_tensors(eager), load_tensors(captured))
