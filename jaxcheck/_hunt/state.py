"""What the parts of one hunt share."""

import functools
from collections.abc import Collection

from jaxcheck._hunt.account import Account
from jaxcheck._hunt.coverage import Coverage
from jaxcheck._hunt.ledger import Ledger
from jaxcheck._hunt.roles import Roles, roles_of
from jaxcheck._hunt.subject import Subject
from jaxcheck._hunt.triage import Triage
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.batch import most_at_once
from jaxcheck._numerics.arrays import Flags
from jaxcheck._verify import plan

# By default a hunt tries this many values, or as many as take about this long and fit in memory.
MOST_POINTS, FEWEST_POINTS, HUNT_SECONDS = 512, 16, 30.0


class Hunt:
    """The user's own call as a `subject`, and all that has been learnt of it."""

    def __init__(self, subject: Subject, vary: Collection[str]) -> None:
        self.subject, self.vary = subject, vary
        self.triage = Triage(subject.problem, self._loses_fractions)
        self.ledger, self.coverage, self.account = Ledger(), Coverage(), Account()

    @functools.cached_property
    def roles(self) -> Roles:
        program = self.subject.program
        return roles_of(self.subject.example, program.trace if program else None)

    @property
    def affordable_points(self) -> int:
        program, options = self.subject.problem.program, self.subject.options
        seconds = max(sum(plan.evaluations(program, options)) * program.seconds, 1e-9)
        by_time = int(min(max(HUNT_SECONDS / seconds, FEWEST_POINTS), MOST_POINTS))
        return min(by_time, max(2, most_at_once(self.subject.example, None)))

    def points_within_memory(self, wanted: int) -> int:
        """A hunt keeps every point, so that the report of any one can be asked for."""
        fitting = most_at_once(self.subject.example, self.subject.options.max_memory)
        if wanted > (most := max(fitting, self.affordable_points)):
            self.account.remarks.append(
                f"A hunt keeps every point, so it tried no more than the {most:,} values that fit "
                "in memory. Raise max_memory for more."
            )
        return min(wanted, most)

    def _loses_fractions(self, points: Points) -> Flags | None:
        return self.subject.observing(lambda observer: observer.loses_fractions(points))
