"""Every check, in one table."""

from collections.abc import Callable, Iterable
from dataclasses import asdict

lazy from matplotlib.axes import Axes

from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.theory.core.arguments import whole_number
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
from attnfield.validation import budgets, circuits, closures, contexts, kernels, rollouts, scores
from attnfield.validation.check import Check
from attnfield.validation.particles import particle_checks
lazy from attnfield.figures.checks import plot_checks

type Group = Callable[[int], Iterable[Check] | Check]
"""From a seed to some checks."""

GROUPS: tuple[Group, ...] = (
    kernels.exact_kernel_checks,
    kernels.sampled_kernel_checks,
    kernels.long_context_checks,
    kernels.fluctuation_checks,
    kernels.estimation_checks,
    contexts.recovery_checks,
    contexts.split_checks,
    contexts.induction_checks,
    circuits.linear_checks,
    circuits.slope_checks,
    rollouts.one_step_checks,
    rollouts.ensemble_checks,
    closures.markov_closure_checks,
    closures.topic_closure_checks,
    budgets.budget_checks,
    scores.corrected_cosine_checks,
    particle_checks,
)
"""The library's own checks. Each is a function from a seed to some `Check`s."""


class Validation(Result):
    """Rows of `check`, `predicted`, `measured`, `tolerance` and `passed`."""

    @property
    def passed(self) -> bool:
        """Whether every check did."""
        return all(row["passed"] for row in self.rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each check against its tolerance.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_checks(self.to_frame(), ax)


@entry_point
def validate(seed: int = 0, *, checks: Group | Iterable[Group] | None = None) -> Validation:
    """Check the estimator and the particle dynamics against the closed forms.

    Args:
        seed: fixes every model and every text.
        checks: your own, in place of the library's: functions that take a seed and give `Check`s.
            `[*GROUPS, yours]` runs both.

    Examples:
        >>> from attnfield.validation import planted_kernel_check
        >>> af.validate(checks=planted_kernel_check).passed
        True
    """
    seed = whole_number("seed", seed, low=0)
    groups = GROUPS if checks is None else [checks] if callable(checks) else list(checks)
    if not groups:
        raise AttnfieldError("checks is empty")
    rows = [
        asdict(check) | {"passed": check.passed}
        for group in track(groups, "Checking theory against simulation")
        for check in _run(group, seed)
    ]
    failed = sum(not row["passed"] for row in rows)
    return Validation({"seed": seed, "checks": len(rows), "failed": failed}, rows)


def _run(group: Group, seed: int) -> list[Check]:
    """A group that checks nothing would pass, so it is refused."""
    given = group(seed) if callable(group) else None
    found = list(given) if isinstance(given, Iterable) else [given]
    checks = [check for check in found if isinstance(check, Check)]
    if not found or len(checks) < len(found):
        raise AttnfieldError(
            f"{getattr(group, '__name__', group)} must be a function that takes a seed and gives "
            "one Check or more, as worst_entry, mean_check and rate_check make"
        )
    return [
        Check(str(c.check), float(c.predicted), float(c.measured), float(c.tolerance))
        for c in checks
    ]
