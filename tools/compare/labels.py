"""Renames, selects and orders the algorithms of a comparison."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from dqn_tools.console import exit_with_error


def select_labels(labels: Sequence[str], renames: Mapping[str, str], selection: Sequence[str]) -> dict[str, str]:
    """Map each selected label to its display name, in display order. `selection` may use either."""
    listing = "The labels are:" + "".join(f"\n  {label}" for label in labels)
    if duplicates := [label for label, count in Counter(labels).items() if count > 1]:
        exit_with_error(f"the label {duplicates[0]!r} of published results is already in use; change it in the file")
    if unknown := [label for label in renames if label not in labels]:
        exit_with_error(f"--rename: no algorithm has the label {unknown[0]!r}. {listing}")
    names = {label: renames.get(label, label) for label in labels}
    if selection:
        label_by_name = {label: label for label in labels} | {name: label for label, name in renames.items()}
        if unknown := [name for name in selection if name not in label_by_name]:
            exit_with_error(f"--select: no algorithm has the label {unknown[0]!r}. {listing}")
        names = {label_by_name[name]: names[label_by_name[name]] for name in selection}
    for name, count in Counter([*names.values(), *(new for old, new in renames.items() if old not in names)]).items():
        if count > 1 or not name.strip():
            exit_with_error(f"--rename: {name!r} must be nonempty and unique; --pool aggregates runs that differ")
    return names


def apply_labels[T](by_env: Mapping[str, Mapping[str, T]], names: Mapping[str, str]) -> dict[str, dict[str, T]]:
    """Rename, filter and order the inner keys of `by_env`, and drop the envs that are then empty."""
    renamed = {env: {names[k]: by_label[k] for k in names if k in by_label} for env, by_label in by_env.items()}
    return {env: by_label for env, by_label in renamed.items() if by_label}


def select_common_envs(
    by_env: Mapping[str, Collection[str]], min_env_count: int, published: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the labels that have at least `min_env_count` envs, and the envs that they have in common.

    A label in `published` that lacks one of those envs is dropped, so that it never changes the runs' aggregates.
    """
    env_counts = Counter(label for labels in by_env.values() for label in labels)
    labels = [label for label, count in env_counts.items() if count >= min_env_count]
    deciding_labels = [label for label in labels if label not in published] or labels[:1]
    envs = [env for env, env_labels in by_env.items() if all(label in env_labels for label in deciding_labels)]
    if not labels or len(envs) < min_env_count:
        return [], []
    return [label for label in labels if all(label in by_env[env] for env in envs)], envs
