"""The arena's memory layout, and who writes what. Everything is in 64-bit words.

A model is a folder of mapped files:

    table        the catalog: names, shapes and where each array lies; replaced whole, by the server alone
    control      a header, then `WORKERS` push counts, then as many records, then as many labels
    segment-N    weights, optimizer state, and three words a tensor; never moved or resized
    journal-N    the push in progress of the worker in slot N
    buffer-N     gradients and replies of a `shm` worker; `buffer-view-N` is the view of an int8 worker
    redo-N       the store or edit that the server is applying for the worker in slot N
    kept-N       a copy of the last push of the `journaled` worker in slot N, for the server to finish if it dies
    keyed-T-*    the keyed table T: its `header`, `ids`, `uses`, `index-ORDER`, weights and state. They grow in place
    waiting-T-*  likewise, its ids that have yet to be seen `min_count` times. Only the server maps these
    pins         for each slot and lane, the keyed rows that it is updating; only in a model that may evict rows
    undrawn-T    while table T is being drawn, a byte for each stretch of its rows: whether that has been
    pacing       what `staleness="auto"` has measured; only in a model that has had that policy
    board        counters, metrics and notes; replaced whole, by the server alone
    outline      how the module's names differ from the catalog's, if they do; replaced whole, by the server alone

Weights and optimizer state are written by every pusher at once, with no lock. A slot's count, record and
journal have one writer at a time: the server thread applying that worker's push, or a `direct` or
`journaled` worker itself. The model's version is the sum of the push counts, so committing a push is a single store.
Words that several writers add to are added to atomically.

Moving anything here, or changing its meaning, changes `FORMAT`. Adding does not, if zero means "as before".
"""

from hogwild.protocol.limits import WORKERS

FORMAT = 2
CATALOG_FILE = "table"

# The header.
EPOCH, REVISION, CLOSED, STOPPED, POLICY, POLICY_LIMIT, ORIGIN, EXACT, SLOTS_USED, JOINS = range(10)
PUBLISHED = 10  # since the epoch began, so no worker's older copy may move it forward
HELD = 11  # while this is above zero, `journaled` workers begin no push
TICKS = 12  # rises twice a second while a server tends the model
REMAPS = 13  # rises when a keyed table outgrows its mappings, before it gains another row
DRAWING = 14  # while set, a fixed table's rows may have no values, and no memory, until the server has seen their ids
WORKERS_PRESENT = 15  # how many have a session
ALL_REJECTED, ALL_DROPPED, ALL_PARTIAL, ALL_STALENESS = range(16, 20)
SMALL_PUSH_LOCK = 24  # set during a small push under a journal. Others give way to it, but only for a moment
HISTOGRAM, BUCKETS = 32, 16  # bucket b counts pushes of staleness below 2**b; the last takes the rest
PUSHES = 64
RECORDS = PUSHES + WORKERS
RECORD_WORDS = 16
LABELS = RECORDS + WORKERS * RECORD_WORDS
LABEL_WORDS = 8
CONTROL_WORDS = LABELS + WORKERS * LABEL_WORDS

# A worker's record.
ID = 0  # zero in a free slot
STATE = 1  # sequence number * 4 + phase, of its last request that changed anything
PUSHES_AFTER = 2  # the slot's push count once the open push commits
PUSHES_BEFORE = 3  # the slot's push count when this worker joined
RATE_FACTOR = 4  # a float: the open push's share of the learning rate
LANES = 5  # how many threads the open push is split over
PRESENT, TRANSPORT, NUMBER, CLOCK_BASE, TOKEN = range(6, 11)
STALENESS, STALENESS_SUM, STALENESS_MAX, REJECTED, DROPPED = range(11, 16)

PHASE_DONE, PHASE_OPEN, PHASE_DROPPED = range(3)
TRANSPORTS = ("wire", "shm", "direct", "journaled")
DIRECT, JOURNALED = 2, 3

# Bytes of the arena's `lock` file. A `journaled` worker locks the one at its id, and a server this one once it serves.
LOCK_FILE, SERVING = "lock", 0

# A kept push has these words, then its entries from `COPY_ENTRIES_AT`, its groups' scalars, and its values.
COPY_ENTRY_COUNT, COPY_GROUP_COUNT, COPY_CLIPPING = range(3)  # two counts, and the first of three floats
COPY_ENTRIES_AT = 64

# A tensor's own words.
STEP = 0
MOMENT_BOUND = (
    1  # a float: the most that Adam's m²/v can be in a serial run; negative if unknown. SGD has its own use for it
)
LAST_PUSHED = 2  # under pacing, the version that its last gradient made
PUSH_INTERVAL = 3  # a float: the mean rise of the version from one of its gradients to the next, less one
TENSOR_WORDS = 8

# The file `pacing`. Every pusher writes it, with no lock: it holds only estimates, and any mix of them is safe.
PACING_FILE = "pacing"
OTHERS = 0  # a float: how many workers are pushing, less one
RATE_CUT = 1  # a float: the share of the learning rate that the last push went without
DENSE_MEANS, ROW_MEANS = 2, 9  # each is these floats, about the samples of such gradients:
SHARED, ENERGY = range(2)  # moving means of a sample's product with the one before, and with itself
RECENT_SIZE, USUAL_SIZE, SAMPLED = range(2, 5)  # a short and a long mean of the log of that energy; a count
OSCILLATION, BACKOFF = range(
    5, 7
)  # a mean of its cosine with a snapshot, negated; the log of what the rate is divided by
SNAPSHOT_DUE, SNAPSHOTS_TAKEN = 16, 17  # a float: the version at which to take the next; a count
# For each slot, the floats of its open push's `Pace`. Only that slot's pusher writes them.
PACES, PACE_WORDS = 24, 6
# Hash tables of gradients' elements: a key, and the value as a float. The first has the latest, and the rest snapshots.
SAMPLES, SAMPLE_SLOTS, SNAPSHOTS = PACES + WORKERS * PACE_WORDS, 1 << 12, 4
# A hash table of the rows pushed lately.
HOT_ROWS, HOT_ROW_SLOTS, HOT_ROW_WORDS = SAMPLES + 2 * SAMPLE_SLOTS * (1 + SNAPSHOTS), 1 << 13, 4
ROW_KEY, ROW_PUSHED = range(2)  # the latter is the version that its last gradient made
ROW_FREQUENCY, ROW_WORKERS = range(2, 4)  # floats: its pushes in a round; the workers that its last push contended with
PACING_WORDS = HOT_ROWS + HOT_ROW_SLOTS * HOT_ROW_WORDS

# A journal holds `MAX_LANES` lanes, then the step count that the open push claimed for each tensor.
# A lane holds these words, then the open block's old weights and state.
POSITION = 0  # gradient elements done * 2 + whether a block is open
BLOCK_TENSOR, BLOCK_OFFSET, BLOCK_LENGTH, BLOCK_ARRAYS = 1, 2, 3, 5
UNCHECKED = 6  # in the first lane: how many steps a `journaled` worker may take before it looks for dead ones
MAX_LANES = 4
BLOCK_BYTES = 512  # small enough that saving one block overlaps with computing the one before
LANE_HEADER_BYTES = 64
LANE_BYTES = LANE_HEADER_BYTES + 4 * BLOCK_BYTES
CLAIMS_AT = MAX_LANES * LANE_BYTES

# A keyed table's header. The server alone writes it, and `kernels/index.py` says how others read the table meanwhile.
KEYED_ROWS, INDEX_ORDER = range(2)  # the rows fill the first slots of each array; the index has 2**order cells
VICTIM = 2  # the slot that is about to be given to another id, plus one
NEWCOMER, REPLACING = 3, 4  # that id; whether it is too late to go back
INDEX_MOVES = 5  # rises whenever a cell of the index is moved
EVICTED, USES_FLOOR = 6, 7  # how many rows have been; the uses of the most used among them
ROW_LIMIT = 8
SEED, STD, FIRST_SUM = range(9, 12)  # how a new row starts. The last two are floats
ACCUMULATORS, BY_ROW = 12, 13  # a bit for each state array that starts at that sum; for each with one value a row
HEADER_WORDS = 16
PINS_FILE, PIN_BYTES = "pins", 128  # a lane's

# Not shared: each process's own addresses, a row for each tensor. A missing state array is zero.
WEIGHTS_AT, STATE_0, STATE_1, STATE_2, WORDS_AT, ITEMSIZE, REFUSES, ROW_LENGTH, FIRST_ROW, ROW_COUNT = range(10)
HEADER_AT, IDS_AT, USES_AT, INDEX_AT, ORDER, PINS_AT = range(10, 16)  # of a keyed table. Only one that evicts has uses
ADDRESS_COLUMNS = 16
