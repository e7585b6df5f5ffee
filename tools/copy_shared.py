"""Make definitions of the same name identical in all scripts of this checkout.

A definition is a top-level function, a constant, a method, or the part of a class above its first method. A script
takes each one from the nearest base script that has it, or else from the first script that does, unless `SCRIPTS`
lists it as the script's own. So edit double_dqn_atari.py, or the script that owns the definition, and run:

    python tools/copy_shared.py
"""

import ast
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Script(NamedTuple):
    base: str | None
    own_names: str  # separated by spaces; a class name covers its methods, and `Class.` only the part above them


SCRIPTS = {
    "double_dqn_atari.py": Script(None, ""),
    "dqn_atari.py": Script("double_dqn_atari.py", "compute_td_loss"),
    "dueling_ddqn_per_atari.py": Script(
        "double_dqn_atari.py",
        """Hyperparameters QNetwork compute_td_loss run_training_loop copy_network make_replay_buffer
        Agent. Agent.__init__ Agent.prefetch_batches Agent.update_network Agent.train_on_batch""",
    ),
    "extras/rainbow_atari.py": Script(
        "dueling_ddqn_per_atari.py",
        """Hyperparameters Args QNetwork compute_td_loss make_optimizer load_model check
        Agent.__init__ Agent.get_epsilon Agent.update_network Agent.train_on_batch""",
    ),
    "cartpole_ddqn.py": Script(
        "double_dqn_atari.py",
        """Hyperparameters Args QNetwork compute_td_loss run_training_loop make_replay_buffer
        Agent. Agent.__init__ Agent.is_due Agent.update_network inspect_env make_env validate_env
        evaluate_policy copy_network record_video PROTOCOL_ARGS read_stored_args Run. check train""",
    ),
    "extras/ddqn_vizdoom.py": Script(
        "dueling_ddqn_per_atari.py",
        """Hyperparameters Args QNetwork compute_td_loss run_training_loop copy_network make_optimizer
        Agent.__init__ Agent.select_actions Agent.train_on_batch get_eval_frequency run_episode evaluate_policy
        record_video PROTOCOL_ARGS read_stored_args check train""",
    ),
    "extras/macro_ddqn_vizdoom.py": Script(
        "extras/ddqn_vizdoom.py",
        """Hyperparameters QNetwork compute_td_loss make_eval_policy sample_batch
        Agent. Agent.__init__ Agent.capture_graphs Agent.select_actions""",
    ),
    "extras/maddpg_per.py": Script(
        "cartpole_ddqn.py",
        """Hyperparameters Args run_training_loop make_replay_buffer make_env validate_env Episode restore_episode
        Agent. Agent.__init__ Agent.select_action Agent.record_episode Agent.update_network Agent.update_target_network
        run_episode evaluate_policy record_video PROTOCOL_ARGS Run. check train""",
    ),
    "extras/next_frame_vizdoom.py": Script("extras/ddqn_vizdoom.py", "Args check train main"),
}


def find_definitions(source: str) -> dict[str, slice]:
    """Return the line range of each definition, with its decorators, in source order."""

    def get_start(node: ast.stmt) -> int:
        return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1

    definitions = {}
    for node in ast.parse(source).body:
        match node:
            case ast.ClassDef(name=name, body=body):
                methods = [member for member in body if isinstance(member, ast.FunctionDef)]
                definitions[f"{name}."] = slice(get_start(node), get_start(methods[0]) if methods else node.end_lineno)
                definitions |= {f"{name}.{part.name}": slice(get_start(part), part.end_lineno) for part in methods}
            case ast.FunctionDef(name=name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                definitions[name] = slice(get_start(node), node.end_lineno)
            case ast.If():
                definitions["__main__"] = slice(get_start(node), node.end_lineno)
    return definitions


def copy_definitions(sources: dict[str, str], scripts: dict[str, Script]) -> dict[str, str]:
    """Return the sources with their shared definitions replaced. `scripts` lists each base before its dependents."""
    results: dict[str, str] = {}
    definitions: dict[str, dict[str, list[str]]] = {}  # the lines, by script and name
    for path, script in scripts.items():
        bases, base = [], script.base
        while base:
            bases.append(base)
            base = scripts[base].base
        lines, own_names = sources[path].splitlines(keepends=True), script.own_names.split()
        definitions[path] = {}
        for name, line_range in reversed(find_definitions(sources[path]).items()):
            originals = [definitions[other][name] for other in [*bases, *results] if name in definitions[other]]
            is_own = name in own_names or name.partition(".")[0] in own_names
            definitions[path][name] = lines[line_range] if is_own or not originals else originals[0]
            lines[line_range] = definitions[path][name]
        results[path] = "".join(lines)
    return results


def read_scripts() -> dict[str, str]:
    return {path: (ROOT / path).read_text(encoding="utf-8") for path in SCRIPTS}


def main() -> None:
    sources = read_scripts()
    for path, source in copy_definitions(sources, SCRIPTS).items():
        if source != sources[path]:
            (ROOT / path).write_text(source, encoding="utf-8", newline="\n")
            print(f"Updated {path}")


if __name__ == "__main__":
    main()
