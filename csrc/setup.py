"""Builds the dqn_replay extension, for the pyproject.toml in the working directory: this one's, or the repository's."""

import os
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

SOURCE_DIRECTORY = Path(__file__).parent


def find_sources(pattern: str) -> list[str]:
    return sorted(os.path.relpath(path) for path in SOURCE_DIRECTORY.glob(pattern))


compile_args = []
if sys.platform != "win32" and "-O" not in os.environ.get("CXXFLAGS", ""):
    compile_args.append("-O3")  # some Pythons build extensions with -O2
if sys.platform == "darwin":
    compile_args.append("-mmacosx-version-min=11.0")  # for std::filesystem
thread_args = [] if sys.platform == "win32" else ["-pthread"]

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "dqn_replay",
            find_sources("*/*.cpp"),
            depends=find_sources("*/*.hpp"),
            include_dirs=[str(SOURCE_DIRECTORY)],
            cxx_std=17,
            extra_compile_args=compile_args + thread_args,
            extra_link_args=thread_args,
        )
    ]
)
