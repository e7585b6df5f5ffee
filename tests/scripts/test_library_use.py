"""train() as a library function, and the source that a run records."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from documents import read_python_blocks
from helpers import (
    SCRIPTS,
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    load_tensors,
    make_args,
    make_flags,
    read_config,
    read_evaluation,
    read_evaluations,
    train,
)
from processes import run_command
from pydantic import ValidationError

from dqn_extras import next_frame_vizdoom


def test_callback_gets_each_report():
    reports = []
    cartpole_ddqn.train(make_args(cartpole_ddqn, eval_frequency=120), reports.append)
    assert [report["step"] for report in reports] == [120, 240, 300] and reports == read_evaluations("run")


def test_documented_study_prunes_and_survives_divergence():
    source = read_python_blocks("changing-a-script.md")[0]
    trials = "".join(f"study.enqueue_trial({{'learning_rate': {rate}}})\n" for rate in (2e-3, 1e5, 3e-3, 1e-5))
    source = source.replace("study.optimize", f"{trials}study.optimize").replace("n_trials=20", "n_trials=4")
    source = source.replace(
        "20_000, eval_frequency=5000", "1600, eval_frequency=1200, eval_episodes=10, learning_starts=200"
    )
    exec(source, names := {})

    study = names["study"]
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "COMPLETE", "PRUNED"]
    assert study.best_value == max(
        read_evaluations(path)[-1]["mean_return"] for path in sorted(Path("runs").iterdir())[::2]
    )


def test_train_runs_in_worker_thread():
    with ThreadPoolExecutor() as executor:
        assert read_evaluation(executor.submit(train, cartpole_ddqn).result())["step"] == 300


@pytest.mark.parametrize("script", [*SCRIPTS, next_frame_vizdoom], ids=get_test_id)
@pytest.mark.parametrize(("name", "value"), [("lr", 3), ("learning_rate", -1)])
def test_invalid_assignment_is_rejected(script, name, value):
    with pytest.raises(ValidationError, match=name):
        setattr(script.Args(), name, value)


def test_second_interrupt_stops_hung_update(monkeypatch):
    signal_counts = []

    def hang(agent, replay):
        for index in range(3):
            signal_counts.append(index + 1)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(cartpole_ddqn.Agent, "update_network", hang)
    with pytest.raises(KeyboardInterrupt):
        train(cartpole_ddqn)
    assert signal_counts == [1, 2] and load_tensors("run", "checkpoint.pt")["step"] == 202


def test_first_line_says_whether_run_is_new(capsys):
    for step_count, expected in (10, "Starting a new run in run,"), (20, "Resuming from step 10 in run,"):
        train(cartpole_ddqn, total_timesteps=step_count)
        assert capsys.readouterr().err.startswith(expected)


LAUNCHER = """
import json, multiprocessing, pathlib, sys
sys.path.append("libraries")
import config, mine
generated = sys.modules["torch.generated"] = type(sys)("torch.generated")  # as torch.compile creates them
generated.__file__ = __file__
for name in "mine.py", "my_losses.py", "my_constants.py":
    pathlib.Path(name).write_text("edited = True")
mine.train(mine.Args(**json.loads(sys.argv[1])))
"""


def test_snapshot_is_imported_source_without_launcher_and_libraries():
    Path("libraries/mylibrary-1.0.dist-info").mkdir(parents=True)
    Path("libraries/mylibrary-1.0.dist-info/METADATA").write_text("Name: mylibrary\nVersion: 1.0")
    Path("libraries/mylibrary.py").touch()
    Path("config.py").touch()
    Path("launch.py").write_text(LAUNCHER)
    sources = {
        "mine.py": Path(cartpole_ddqn.__file__).read_text().replace("import copy", "import copy, mylibrary, my_losses"),
        "my_losses.py": "from my_constants import WEIGHT",
        "my_constants.py": "WEIGHT = 2\nimport importlib\nimportlib.import_module('my_envs:Mine'.split(':')[0])",
        "my_envs.py": "",
    }
    for name, source in sources.items():
        Path(name).write_text(source)

    run_command(["launch.py", json.dumps(make_flags(cartpole_ddqn))])
    assert {path.name: path.read_text() for path in Path("run").glob("*.py")} == sources
    assert read_config()["code"][0]["modules"] == ["my_losses.py", "my_constants.py", "my_envs.py"]


def test_model_runs_in_plain_env():
    train(double_dqn_atari, run_dir="runs/NAME", total_timesteps=2)
    exec(read_python_blocks("changing-a-script.md")[1], names := {})
    assert are_weights_equal(names["network"].state_dict(), load_tensors("runs/NAME"))
    assert names["terminated"] and names["info"]["lives"] == 0
