"""Whether the host's float64 can settle what a device's float32 left open."""

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import costs, hosting, memory
from jaxcheck._verify import plan
from jaxcheck._verify.driver import Examination

# The host takes a check over only if that is likely to end within this time.
MOST_SECONDS = 300.0


def is_taken(examination: Examination) -> bool:
    """Whether the host should check again. If it cannot, the examination gets a note."""
    if not examination.is_open.any():
        return False
    if not (obstacle := _obstacle(examination)):
        return True
    examination.notes.append(f"The host could not repeat the check in float64: {obstacle}.")
    return False


def _obstacle(examination: Examination) -> str:
    program = examination.problem.program
    if not isinstance(program, TracedProgram):
        return ""
    if obstacle := hosting.obstacle(program.trace.pullback):
        return obstacle
    cost = costs.cost(program.trace.function, program.trace.dependence, costs.HOST)
    coordinates = sum(leaf.coordinates for leaf in program.leaves)
    # The intermediate values double in size.
    if need := memory.lack_on_host(memory.GATHERED * coordinates + 2 * cost.bytes):
        return f"that {need}"
    seconds = plan.SEARCH_EVALUATIONS * cost.seconds
    return f"that would take about {seconds / 60:,.0f} minutes" if seconds > MOST_SECONDS else ""
