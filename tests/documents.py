"""The checkout's root directory, and the code that its manual shows."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_python_blocks(name):
    return re.findall(r"```python\n(.*?)```", read_page(name), re.DOTALL)
