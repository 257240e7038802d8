"""`kernels.fingerprints`, which find the tensors that have changed."""

from hogwild.engine.calls.cache import Unit
from hogwild.engine.calls.loader import on_first_use

UNIT = Unit("fingerprints")
__getattr__ = on_first_use(__name__, UNIT)

# A watched tensor's row. The rows come as an address, since unpacking an array would cost as much as the work.
# It has a SHADOW, which is a copy of it, or else a sample of one line every STRIDE bytes.
# PRINTS is the address of four words. FOLLOWED is zero for a tensor at rest, which no step overwrites.
ADDRESS, SIZE, SHADOW, PRINTS, FOLLOWED, CHANGED, COLUMNS = range(7)
STRIDE, SAMPLE, WHOLE, WHOLE_IS_KNOWN = range(4)
AT_REST, SAMPLED, ALWAYS_WHOLE = range(3)
