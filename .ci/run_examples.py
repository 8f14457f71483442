"""Run the examples in the docstrings, each on the package's setup. They download a small model."""

import doctest
import sys
import tempfile
from contextlib import chdir

import attnfield as af
from attnfield.studies.simulate import Experiment

parser, runner = doctest.DocTestParser(), doctest.DocTestRunner()


def run(documented: object, names: dict[str, object]) -> dict[str, object]:
    """Run in an empty folder and on a copy of `names`, which is returned."""
    test = parser.get_doctest(documented.__doc__, names, documented.__name__, None, None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        runner.run(test, clear_globs=False)
    return test.globs


setup = run(af, {})
for documented in [*(getattr(af, name) for name in af.__all__), Experiment]:
    run(documented, setup)
sys.exit(runner.summarize().failed > 0)
