"""What a researcher's edited copy can rely on."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    append_line,
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    import_patched_script,
    load_run,
    load_tensors,
    make_args,
    raises_run_error,
    read_evaluation,
    read_scalars,
    train,
)

SHORT = {"learning_starts": 40, "total_timesteps": 56, "num_envs": 4, "eval_max_frames": 40}
BATCH_NORM = "            nn.Flatten(),\n", "            nn.BatchNorm2d(64),\n            nn.Flatten(),\n"
RANDOM = "torch.rand(()) + np.random.rand() + random.random()"


def add_attributes(*lines, each_update="pass", transient=()):
    return import_patched_script(
        cartpole_ddqn,
        append_line("eps=args.adam_eps, fused=True\n        )\n", "\n".join(f"        {line}" for line in lines)),
        ("transient = (", f"transient = (*{transient}, "),
        append_line("        self.optimizer.step()\n", f"        {each_update}"),
    )


def test_batch_norm_statistics_reach_target_and_survive_evaluation():
    script = import_patched_script(double_dqn_atari, BATCH_NORM)
    state = load_tensors(train(script, target_network_frequency=56, **SHORT), "checkpoint.pt")
    for name in "running_mean", "running_var", "num_batches_tracked", "weight":
        assert torch.equal(state["target_network"][f"network.6.{name}"], state["q_network"][f"network.6.{name}"])
    assert state["q_network"]["network.6.num_batches_tracked"] == 4 * 3  # acting, and two passes in each update
    evaluated = train(script, run_dir="evaluated", target_network_frequency=56, eval_frequency=10, **SHORT)
    assert are_weights_equal(load_tensors(evaluated), load_tensors("run"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hard_update_is_exact(precision):
    script = import_patched_script(double_dqn_atari, BATCH_NORM)
    agent = script.Agent(make_args(script, precision=precision))
    for tensor in agent.q_network.state_dict().values():
        tensor.add_((torch.rand(tensor.shape) / 100).to(tensor.dtype))
    agent.update_target_network()
    obs = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    assert torch.equal(agent.target_network(obs), agent.q_network.eval()(obs))


def test_soft_update_averages_buffers():
    target, online = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1, momentum=1)
    online(torch.tensor([[7.0], [9.0]]))
    agent = SimpleNamespace(q_network=online, target_network=target, args=SimpleNamespace(tau=0.25))
    double_dqn_atari.Agent.update_target_network(agent)
    assert (target.running_mean, target.num_batches_tracked) == (2, 1)


def test_evaluation_uses_eval_mode():
    old = "        return self.network(obs)\n"
    script = import_patched_script(cartpole_ddqn, (old, "        return self.network(obs) + 1000 * self.training\n"))
    directory = train(script, eval_frequency=250, learning_rate=1e-9)
    assert abs(read_evaluation(directory)["predicted_value"]) < 10
    assert read_scalars(directory)["losses/q_values"][-1] == (300, pytest.approx(1000, abs=10))


@pytest.mark.parametrize("interruption", ["evaluation", "resume"])
def test_network_randomness_is_reproducible(interruption):
    old = "        return self.network(obs)\n"
    script = import_patched_script(cartpole_ddqn, (old, f"        return self.network(obs) * ({RANDOM})\n"))
    constant = {"exploration_fraction": 0, "end_lr_fraction": 1}
    uninterrupted = load_tensors(train(script, run_dir="uninterrupted", eval_frequency=0, **constant))
    if interruption == "resume":
        train(script, total_timesteps=250, **constant)
    assert are_weights_equal(load_tensors(train(script, eval_frequency=20, **constant)), uninterrupted)


def test_added_attributes_resume():
    script = add_attributes(
        "self.extra = nn.Linear(1, 1, bias=False)",
        "self.weights = list(self.extra.parameters())",
        "self.rates = {'mine': torch.tensor(1.0)}",
        "self.rate = self.rates['mine'][None]",
        "self.scheduled = torch.optim.SGD(self.extra.parameters(), 1.0)",
        "self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.scheduled, 0.9)",
        "self.generator = np.random.default_rng(0)",
        "self.samples, self.counts, self.best = [], np.zeros(2), 0.0",
        each_update="self.weights[0].data += self.rates['mine']; self.rate *= 0.5;"
        " self.scheduled.step(); self.scheduler.step(); self.samples.append(self.generator.random());"
        " self.counts += [1, 2]; self.best += np.float32(1); self.lazy = getattr(self, 'lazy', 0) + 1",
    )
    initial_weight = script.Agent(make_args(script)).extra.weight.item()
    train(script, total_timesteps=204)
    train(script, total_timesteps=208)
    agent, _ = load_run(script, total_timesteps=208)
    assert agent.extra.weight.item() == pytest.approx(initial_weight + 1 + 0.5 + 0.25 + 0.125)
    assert agent.scheduled.param_groups[0]["lr"] == pytest.approx(0.9**4)
    assert agent.samples == np.random.default_rng(0).random(4).tolist()
    assert (agent.counts.tolist(), agent.best, agent.lazy) == ([4, 8], 4, 4)


@pytest.mark.parametrize(
    "value", ["gym.wrappers.utils.RunningMeanStd()", "torch.Generator()", "[nn.ReLU()]", "lambda: 0"]
)
def test_unsavable_attribute_fails_at_step_0(value):
    with raises_run_error(r"cannot save Agent\.extra; .* `transient`"):
        train(add_attributes(f"self.extra = {value}"))
    assert not Path("run").exists()
    assert "extra" not in load_tensors(
        train(add_attributes(f"self.extra = {value}", transient=("extra",))), "checkpoint.pt"
    )


def test_batch_attribute_is_checkpointed():
    script = add_attributes(each_update="self.probe = getattr(self, 'probe', None) or replay.sample(256)")
    train(script)
    agent, _ = load_run(script)
    assert agent.step == 300 and agent.probe.obs.shape == (256, 1, 4) and agent.probe.ids.max() < 250


@pytest.mark.parametrize("value", ["Path()", "lambda: 0"])
def test_attribute_that_becomes_unsavable_loses_nothing_else(value):
    script = add_attributes("self.best = None", each_update=f"self.best = {value}")
    with pytest.warns(UserWarning, match=r"cannot save Agent\.best"):
        train(script)
    agent, replay = load_run(script, total_timesteps=400)
    assert (agent.step, agent.best) == (300, None) and len(replay) > 290
    assert are_weights_equal(agent.q_network.state_dict(), load_tensors("run"))


def test_nan_diagnostic_is_logged():
    script = import_patched_script(
        cartpole_ddqn, ('"losses/q_values":', '"mine": loss.detach() * torch.nan, "losses/q_values":')
    )
    directory = train(script, total_timesteps=214, log_frequency=4)
    assert [step for step, value in read_scalars(directory)["mine"] if np.isnan(value)] == [204, 208, 212]
    assert read_evaluation(directory)["step"] == 214


@pytest.mark.parametrize("assignment", ["pass", "self.target_network = self.q_network"])
def test_target_network_deleted_or_aliased(assignment):
    train(double_dqn_atari, run_dir="first", total_timesteps=2)
    script = import_patched_script(
        double_dqn_atari,
        ("self.target_network = copy_network(self)", assignment),
        ("agent.target_network(batch", "agent.q_network(batch"),
        ("agent.update_target_network()", "pass"),
    )
    weights = load_tensors(
        train(script, load_model="first/model.pt", precision="bf16", **SHORT | {"total_timesteps": 44})
    )
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    change = (weights["network.7.weight"] - load_tensors("first")["network.7.weight"]).abs().max()
    assert change == pytest.approx(1e-4, rel=0.01)  # one step of Adam


@pytest.mark.parametrize("script", [double_dqn_atari, cartpole_ddqn], ids=get_test_id)
@pytest.mark.usefixtures("small_networks")
def test_hidden_state_is_not_changed_by_evaluation(script, monkeypatch):
    forward = script.QNetwork.forward

    def forward_with_memory(network, obs):
        network.call_count = getattr(network, "call_count", 0) + 1
        return forward(network, obs) + network.call_count / 100

    monkeypatch.setattr(script.QNetwork, "forward", forward_with_memory)
    changes = SHORT if script is double_dqn_atari else {}
    evaluated = train(script, eval_frequency=50, **changes)
    plain = train(script, run_dir="plain", eval_frequency=0, **changes)
    assert are_weights_equal(load_tensors(evaluated), load_tensors(plain))


def test_new_flag_and_attribute_resume():
    train(cartpole_ddqn)
    script = import_patched_script(
        cartpole_ddqn,
        ("    gamma: Unit", "    new_flag: tuple[int, ...] = (1, 2)\n    gamma: Unit"),
        ("        self.step = 0\n", "        self.step = 0\n        self.extra = nn.Identity()\n"),
    )
    with raises_run_error(r"new_flag=\(1, 2\)"):
        train(script, total_timesteps=310, new_flag=(3,))
    assert read_evaluation(train(script, total_timesteps=310))["step"] == 310


def test_mismatched_checkpoint_is_rejected():
    train(cartpole_ddqn)
    with raises_run_error(r"cannot resume from .*size mismatch"):
        train(
            import_patched_script(cartpole_ddqn, ("sizes[-1], num_actions", "sizes[-1], 2 * num_actions")),
            total_timesteps=310,
        )
