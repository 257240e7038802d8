"""What `kernels.validation` refuses, and how it says so."""

from hogwild.protocol.errors import RejectedError
from hogwild.protocol.model import TensorSpec

# A kernel reports a fault as 4 * the offending entry + one of these, and no fault as -1.
BAD_GRADIENT, BAD_ROWS, BAD_BUFFER = range(3)
_REASONS = {
    BAD_GRADIENT: "its gradient holds a NaN, an infinity, or a value whose square overflows",
    BAD_ROWS: "its row ids must be in range, in increasing order, and not repeated",
    BAD_BUFFER: "the buffer would become NaN or infinite",
}
NOTHING, NAN, NOT_FINITE = range(3)  # the values that a buffer refuses


def refusal(name: str, reason: int) -> RejectedError:
    return RejectedError(f"tensor {name!r}: {_REASONS[reason]}; nothing was applied")


def refused_in(buffer: TensorSpec) -> int:
    return NOTHING if buffer.stored.kind != "f" else NOT_FINITE if buffer.is_statistic else NAN
