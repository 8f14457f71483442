"""Run the README's Python and the example scripts, as a reader would. They download models."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
scripts = sorted((ROOT / "examples").glob("*.py"))
assert blocks and scripts
for arguments in [["-c", "\n".join(blocks)], *([script] for script in scripts)]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True)
