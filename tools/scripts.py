"""Copy one of the installed scripts into a file of your own, to read and change.

dqn-script double_dqn_atari my_dqn.py
"""

import pkgutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import tyro

import dqn_extras
from dqn_tools.console import exit_with_error, run_command

MAIN_SCRIPTS = "cartpole_ddqn", "double_dqn_atari", "dqn_atari", "dueling_ddqn_per_atari"


@dataclass
class Args:
    name: tyro.conf.Positional[str | None] = None  # of the script; None: list them
    to: tyro.conf.Positional[Path | None] = None  # the new file; None: NAME.py, in the current directory


def find_installed_scripts() -> dict[str, Path]:
    """Return each installed script's path by name, without importing any."""
    modules = [*MAIN_SCRIPTS, *(f"dqn_extras.{module.name}" for module in pkgutil.iter_modules(dqn_extras.__path__))]
    files = [Path(spec.origin) for spec in map(find_spec, modules) if spec and spec.origin]
    return {file.stem: file for file in files}


def find_script(script: str) -> Path:
    """`script` is a path, or an installed script's name. A missing NAME.py never resolves to the installed NAME."""
    if Path(script).is_file():
        return Path(script).resolve()
    scripts = find_installed_scripts()
    if script not in scripts:
        exit_with_error(f"{script!r} is neither a file nor one of the installed scripts: {', '.join(scripts)}")
    return scripts[script].resolve()


def main(args: Args) -> None:
    scripts = find_installed_scripts()
    if args.name is None:
        print(*scripts, sep="\n")
        return
    source = scripts.get(args.name.removesuffix(".py"))
    if source is None:
        exit_with_error(f"{args.name!r} is not one of the installed scripts: {', '.join(scripts)}")
    target = args.to or Path(source.name)
    if target.is_dir():
        target /= source.name
    if target.exists():
        exit_with_error(f"{str(target)!r} exists already; give another name after {args.name}")
    target.write_bytes(source.read_bytes())
    print(f"Wrote {target}")


def cli() -> None:
    run_command(lambda: main(tyro.cli(Args, description=__doc__)))


if __name__ == "__main__":
    cli()
