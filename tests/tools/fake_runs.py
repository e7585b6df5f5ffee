"""Run directories with known contents, written without PyTorch, for the tests of the tools."""

import json
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

PONG, BREAKOUT = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"
RETURN, EVALUATION = "charts/episodic_return", "eval/episodic_return"


def write_events(run_dir, points, first_step=None, flags=None):
    """Add an event file of (tag, step, value). It starts a day after the previous one, and a step takes an hour."""
    run_dir.mkdir(parents=True, exist_ok=True)
    day = len(list(run_dir.glob("events.*")))
    start_time = 2e9 + 86_400 * day
    events = [Event(wall_time=start_time, file_version="brain.Event:2")]
    if first_step:
        events.append(Event(wall_time=start_time, step=first_step, session_log=SessionLog(status=SessionLog.START)))
    if flags:
        table = "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{value}|" for name, value in flags.items())
        text = Summary.Value(tag="hyperparameters/text_summary", tensor=make_tensor_proto([table.encode()]))
        events.append(Event(wall_time=start_time, summary=Summary(value=[text])))
    for tag, step, value in points:
        time = start_time + 3600 * (step + 1 - (first_step or 1))
        events.append(Event(wall_time=time, step=step, summary=Summary(value=[{"tag": tag, "simple_value": value}])))
    with open(path := run_dir / f"events.out.tfevents.{day}", "wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


def update_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def write_native_run(name, score, steps=100, sources=((0, "loss = 1"),), modules=None, log_events=True, **flags):
    """Its training return rises linearly to `score` at step 100, and it was last evaluated at `steps`."""
    (run_dir := Path("runs", str(name))).mkdir(parents=True)
    args = {"exp_name": "dqn", "env_id": PONG, "seed": 1, "total_timesteps": 100, "gamma": 0.99, "log_frequency": 10}
    entries = []
    for index, (step, source) in enumerate(sources):
        script = Path(f"code-{index}" if index else "", "script.py")
        (run_dir / script).parent.mkdir(exist_ok=True)
        for file_name, text in {script.name: source, **(modules or {})}.items():
            (run_dir / script.parent / file_name).write_text(text)
        entries.append({"file": script.as_posix(), "from_step": step} | ({"modules": list(modules)} if modules else {}))
    config = {"args": args | flags, "schedule_steps": 100, "device": "cpu", "dtype": "fp32"}
    (run_dir / "config.json").write_text(json.dumps(config | {"step": steps, "code": entries}))
    if steps:
        (run_dir / "evaluation.json").write_text(json.dumps({"step": steps, "mean_return": score}))
    if log_events:
        points = [(RETURN, step, score * step / 100) for step in range(10, steps + 1, 10)]
        write_events(run_dir, points + [(EVALUATION, steps, score)] * (steps > 0), first_step=1)
    return run_dir


def write_cleanrl_run(name, seed, returns=()):
    flags = {"exp_name": "dqn_atari", "seed": seed, "env_id": PONG, "total_timesteps": 1000, "gamma": 0.99}
    points = [(RETURN, 100, -21), (RETURN, 950, 3), (RETURN, 995, 5)]
    points += [(EVALUATION, index, value) for index, value in enumerate(returns)]
    return write_events(Path("runs", name), points, flags=flags)
