"""Has a script validate its flags once, instead of in every job. The sweep runs this in a subprocess.

Standard input is a JSON object with `flag_lists` and `module_files`. The result file gets the parsed arguments for each
flag list, the current hash of each of those modules, and the numbers of cores and GPUs.
"""

import json
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from dqn_tools.console import exit_with_error, run_command
from dqn_tools.runs.source_hashes import UNKNOWN, hash_module


def validate_flag_lists(script: Path, flag_lists: list[list[str]]) -> list[dict[str, Any]]:
    """Return the parsed arguments, which are empty for a script without `Args` and `check`."""
    spec = spec_from_file_location("swept_script", script)
    if not (spec and spec.loader):
        exit_with_error(f"--scripts: {str(script)!r} is not a Python file")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    if not (hasattr(module, "Args") and hasattr(module, "check")):
        return [{} for _ in flag_lists]
    parsed = []
    for flags in tqdm(flag_lists, f"Validating the flags of {script.name}", delay=5, leave=False, mininterval=1):
        args = tyro.cli(module.Args, args=flags, prog=script.name)
        module.check(args)
        parsed.append(vars(args))
    return parsed


def hash_importable_module(snapshot_name: str) -> str:
    try:
        spec = find_spec(snapshot_name.removesuffix(".py"))
    except ImportError, ValueError:
        return UNKNOWN
    return hash_module(Path(spec.origin)) if spec and spec.origin else UNKNOWN


def main(script: Path, result_path: Path) -> None:
    request = json.load(sys.stdin)
    parsed = validate_flag_lists(script, request["flag_lists"])
    import joblib  # after the script, which may set environment variables for NumPy and PyTorch
    import torch

    result = {
        "args": parsed,
        "module_hashes": {name: hash_importable_module(name) for name in request["module_files"]},
        "cores": min(torch.get_num_threads(), joblib.cpu_count()),
        "gpus": torch.cuda.device_count(),
    }
    result_path.write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    run_command(lambda: main(*map(Path, sys.argv[1:])))
