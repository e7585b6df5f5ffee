"""Which runs dqn-compare finds, which it aggregates, and how it labels them."""

import os
from pathlib import Path

import pytest
from fake_runs import PONG, write_cleanrl_run, write_native_run

from dqn_tools.runs.groups import group_runs
from dqn_tools.runs.search import find_runs
from dqn_tools.runs.source_hashes import hash_source

A, B = hash_source(b"a"), hash_source(b"b")


def count_runs(env="Pong", pooled_flags=()):
    return {label: len(runs) for label, runs in group_runs(find_runs([Path("runs")]), pooled_flags)[env].items()}


def test_runs_are_aggregated_only_if_settings_and_source_match():
    write_native_run(1, 0)
    write_native_run(2, 0, seed=2, log_frequency=20, sources=[(0, "loss = (1)  # the same")])
    write_native_run(3, 0, seed=3, gamma=0.9)
    assert count_runs() == {"dqn, gamma=0.9": 1, "dqn, gamma=0.99": 2}
    write_native_run(4, 0, seed=4, sources=[(0, "loss = 1\n# ---- Shared\ntau = 0")])
    assert sorted(count_runs().values()) == [1, 1, 2]


def test_imported_modules_are_part_of_source():
    for seed, source in enumerate(["width = 1", "width = (1)  # the same", "width = 2"]):
        write_native_run(seed, 0, seed=seed, modules={"mynets.py": source, "package.py": ""})
    assert sorted(count_runs().values()) == [1, 2]
    Path("runs/0/mynets.py").unlink()
    assert sorted("source=unknown" in label for label in count_runs()) == [False, False, True]


def test_env_module_separates_runs_only_on_its_env():
    write_native_run("pong", 0)
    write_native_run(1, 0, env_id="mine:A-v0", modules={"mine.py": "reward = 1"})
    assert count_runs() == count_runs("mine:A-v0") == {"dqn": 1}
    write_native_run(2, 0, seed=2, env_id="mine:A-v0", modules={"mine.py": "reward = 100"})
    assert [label[:-6] for label in count_runs("mine:A-v0")] == ["dqn, env_source="] * 2
    assert count_runs("mine:A-v0", ["source"]) == {"dqn": 2}


def test_mixed_or_missing_source_is_labeled_and_separated():
    write_native_run(1, 0, sources=[(0, "a"), (90, "b")])
    mixed = f"dqn, source={A} then {B} from step 90"
    assert count_runs() == {mixed: 1}
    write_native_run(2, 0, seed=2, sources=[(0, "a")])
    write_native_run(3, 0, seed=3, sources=[(0, "b")])
    assert count_runs() == {mixed: 1, f"dqn, source={A}": 1, f"dqn, source={B}": 1}
    for seed in 2, 3:
        Path(f"runs/{seed}/script.py").unlink()
    assert [label[:19] for label in count_runs()] == [mixed[:19], "dqn, source=unknown", "dqn, source=unknown"]


def test_cleanrl_runs_are_separate_from_native_runs():
    write_cleanrl_run("a", 1)
    write_cleanrl_run("b", 2)
    write_native_run("c", 7, exp_name="dqn_atari", sources=[(0, "a")])
    assert count_runs() == {"dqn_atari, CleanRL": 2, f"dqn_atari, source={A}": 1}


@pytest.mark.parametrize(("flag", "values"), [("precision", ["fp32", "bf16"]), ("compile", [True, False])])
def test_grid_over_any_flag_gives_separate_groups(flag, values):
    for seed in 1, 2:
        for value in values:
            write_native_run(f"{seed}-{value}", 0, seed=seed, **{flag: value})
    assert count_runs() == {f"dqn, {flag}={value}": 2 for value in values}


def test_ids_of_one_game_are_one_env(capsys):
    write_native_run(1, 0, env_id=PONG)
    write_native_run(2, 0, env_id="Pong-v4")
    write_native_run(3, 0, env_id="ALE/Pong-v5", seed=2, sticky_actions=0.0)
    assert count_runs() == {"dqn": 2}
    assert "repeats the env, settings and seed" in capsys.readouterr().err
    write_native_run(4, 0, env_id="ALE/Pong-v5", seed=3)
    assert count_runs() == {"dqn, sticky_actions=0.0": 2, "dqn, sticky_actions=0.25": 1}


def test_pool_aggregates_across_flag():
    for index, seed in enumerate([1, 2, 2]):
        write_native_run(index, 0, seed=seed, load_model=f"{index}.pt")
    assert len(count_runs()) == 3
    assert count_runs(pooled_flags=["load-model"]) == {"dqn": 3}
    with pytest.raises(SystemExit, match="--pool: 'gama' is not one of the runs' settings: gamma, load_model"):
        count_runs(pooled_flags=["gama"])


@pytest.mark.skipif(os.name != "posix", reason="needs symlinks")
def test_symlinks_are_followed_once(capsys):
    write_native_run(1, 0)
    write_native_run(2, 0, seed=2).rename("elsewhere")
    for name, target in {"link": "../elsewhere", "duplicate": "1", "cycle": ".", "broken": "absent"}.items():
        Path("runs", name).symlink_to(target)
    assert count_runs() == {"dqn": 2}
    assert capsys.readouterr().err == "Skipped runs/broken, which is a broken symlink\n"
