"""Builds the dqn_replay extension as csrc/setup.py specifies. The package metadata is in pyproject.toml."""

import runpy

runpy.run_path("csrc/setup.py")
