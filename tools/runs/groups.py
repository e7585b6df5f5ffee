"""Groups the runs that differ only in their seed, under a label that shows what distinguishes each group."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dqn_tools.console import exit_with_error, print_warning
from dqn_tools.human_scores import get_env_name
from dqn_tools.runs.logs import CLEANRL, IDENTITY_FLAGS, IGNORED_FLAGS, RunLog
from dqn_tools.runs.source_hashes import SCRIPT, UNKNOWN

Groups = dict[str, dict[str, list[RunLog]]]  # env name -> label -> one run per seed

ENV_SOURCE = "env_source"


def partition(runs: Iterable[RunLog], key: Callable[[RunLog], Hashable]) -> list[list[RunLog]]:
    partitions = defaultdict(list)
    for run in runs:
        partitions[key(run)].append(run)
    return list(partitions.values())


def get_group_key(run: RunLog) -> tuple:
    return run.name, *sorted(run.settings.items())


def get_source_files(run: RunLog) -> set[str]:
    return {name for hashes, _ in run.source_history for name in hashes}


def separate_env_sources(runs: list[RunLog]) -> None:
    """A module that a script imports for only some envs is part of those envs, and separates runs only there."""
    native_runs = [run for run in runs if run.source_history]
    for script_runs in partition(native_runs, lambda run: (run.name, run.source_history[0][0][SCRIPT])):
        by_env = partition(script_runs, lambda run: get_env_name(run.env_id))
        files_by_env = [set[str]().union(*map(get_source_files, env_runs)) for env_runs in by_env]
        env_modules = sorted(set.union(*files_by_env) - set.intersection(*files_by_env))
        for run in script_runs:
            run.settings["source"] = run.format_source(env_modules)
        for env_runs in partition(script_runs, lambda run: (get_env_name(run.env_id), run.settings["source"])):
            if len({run.format_source() for run in env_runs}) > 1:
                for run in env_runs:
                    run.settings[ENV_SOURCE] = run.format_source()


def remove_pooled_settings(runs: list[RunLog], pooled_names: Sequence[str]) -> dict[int, tuple]:
    """Return each run's values of the removed settings, by the run's `id`."""
    known = {name for run in runs for name in [*run.settings, *run.flags]} - IDENTITY_FLAGS
    if unknown := [name for name in pooled_names if name not in known]:
        exit_with_error(f"--pool: {unknown[0]!r} is not one of the runs' settings: {', '.join(sorted(known))}")
    implied = {"total_timesteps": "schedule_steps", "source": ENV_SOURCE}
    names = [*pooled_names, *(implied[name] for name in pooled_names if name in implied)]
    return {id(run): tuple(run.settings.pop(name, str(run.flags.get(name))) for name in names) for run in runs}


def separate_repeated_seeds(runs: list[RunLog], get_run_key: Callable[[RunLog], Hashable]) -> None:
    """If an ignored flag is all that distinguishes two runs of one seed, as in a grid over it, it becomes a setting."""
    names_by_experiment = defaultdict[str, set[str]](set)
    for repeats in partition(runs, lambda run: (get_group_key(run), get_run_key(run))):
        differing = {name for name in IGNORED_FLAGS if len({str(run.flags.get(name)) for run in repeats}) > 1}
        names_by_experiment[repeats[0].name] |= differing
    for run in runs:
        run.settings |= {
            name: str(run.flags[name]) for name in sorted(names_by_experiment[run.name] & run.flags.keys())
        }


def format_label(run: RunLog, same_name_runs: list[RunLog]) -> str:
    """The experiment's name, and the settings in which runs of that name differ."""
    keys, source = run.settings.keys() - {ENV_SOURCE}, run.settings.get("source", "")
    comparable = [other for other in same_name_runs if other.settings.keys() - {ENV_SOURCE} == keys]
    shown = {k: v for k, v in run.settings.items() if any(other.settings.get(k) != v for other in comparable)}
    if "total_timesteps" in shown and shown.get("schedule_steps") == shown["total_timesteps"]:
        del shown["schedule_steps"]
    has_other_flag_set = len(comparable) < len(same_name_runs)  # another script under the same name
    if source and (has_other_flag_set or " then " in source or UNKNOWN in source):
        shown["source"] = source
    parts = [value if (name, value) == ("source", CLEANRL) else f"{name}={value}" for name, value in shown.items()]
    return ", ".join([run.name, *parts])


def assign_labels(runs: list[RunLog]) -> dict[tuple, str]:
    examples = {get_group_key(run): run for run in runs}
    labels = {
        get_group_key(run): format_label(run, same_name_runs)
        for same_name_runs in partition(examples.values(), lambda run: run.name)
        for run in same_name_runs
    }
    if len(set(labels.values())) < len(labels):
        return {key: f"{label} #{number}" for number, (key, label) in enumerate(labels.items(), 1)}
    return labels


def group_runs(runs: list[RunLog], pooled_flags: Sequence[str] = ()) -> Groups:
    """Modifies the runs' `settings`. Runs that differ in one of `pooled_flags` are distinct even with the same seed."""
    separate_env_sources(runs)
    pooled_values = remove_pooled_settings(runs, [flag.replace("-", "_") for flag in pooled_flags])

    def get_run_key(run: RunLog) -> tuple:
        return get_env_name(run.env_id), len(run.seed), run.seed, pooled_values[id(run)]

    separate_repeated_seeds(runs, get_run_key)
    labels = assign_labels(runs)
    groups: Groups = {}
    for repeats in partition(sorted(runs, key=get_run_key), lambda run: (get_group_key(run), get_run_key(run))):
        kept, *skipped = sorted(repeats, key=lambda run: (not run.finished, bool(run.error), -run.steps))
        for run in skipped:
            print_warning(f"Skipped {run.run_dir}, which repeats the env, settings and seed of {kept.run_dir}")
        groups.setdefault(get_env_name(kept.env_id), {}).setdefault(labels[get_group_key(kept)], []).append(kept)
    return groups


def flatten_groups(groups: Groups) -> list[tuple[str, str, RunLog]]:
    """Return (env name, label, run) for each run."""
    return [(env, label, run) for env, by_label in groups.items() for label, runs in by_label.items() for run in runs]
