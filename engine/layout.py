"""The arena's memory layout, who writes what, and in which order. Everything is in 64-bit words.

A model is a folder of mapped files:

    table        the catalog: names, shapes and where each array lies; replaced whole, by the server alone
    control      a header; `WORKERS` push counts, records and labels; a word for each shard; each worker's figures
    segment-N    weights, optimizer state, and each tensor's own words and marks; never moved or resized
    journal-N    how far the open push of the worker in slot N has got
    push-N       the push copy: the last push of the `journaled` worker in slot N, which the server can finish
    buffer-N     gradients and replies of a `shm` worker; `buffer-view-N` is the view of an int8 worker
    redo-N       the store or edit that the server is applying for the worker in slot N; see `server/redo.py`
    final-edit   an edit that waits for the last worker to leave; see `server/final_edit.py`
    loads        the hashes of recent loads; replaced whole, by the server alone
    batches*     the batches of `share` that have been taken and committed; see `batches.py`
    holders      the rest of what the server knows of those; replaced whole, by the server alone
    keyed-T-*    the keyed table T: its `header`, `index-ORDER`, and arrays such as `ids`, which grow in place
    waiting-T-*  likewise, its ids that have yet to be seen `min_count` times. Only the server maps these
    pins         for each slot and lane, the keyed rows that it is updating; only in a model with a keyed table
    new-ids-N    the socket from which the worker in slot N asks for new ids' rows; see `new_ids.py`
    init-T       while table T is being initialized, a byte for each extent of its rows: whether that is done
    pacing       what `staleness="auto"` has measured; only in a model that has had that policy
    board        counters, metrics and notes; replaced whole, by the server alone
    outline      how the module's names differ from the catalog's, if they do; replaced whole, by the server alone

Every pusher writes weights and optimizer state at once, with no lock. Counters that several writers share are added
to atomically.

Moving anything here, or changing its meaning, changes `FORMAT`. Adding does not, if zero means "as before".
"""

from hogwild.protocol.limits import SHARDS, WORKERS

FORMAT = 5
CATALOG_FILE = "table"

# The file `control` begins with this header.
EPOCH, REVISION, CLOSED, STOPPED, POLICY, POLICY_LIMIT, ORIGIN, EXACT, SLOTS_USED, JOINS = range(10)
PUBLISHED = 10  # set once weights have been stored in this epoch. No worker's older copy may then replace them
HELD = 11  # while this is above zero, `journaled` workers begin no push
TICKS = 12  # rises twice a second while a server is running
REMAPS = 13  # rises when a keyed table outgrows its mappings, before it gains another row
INITIALIZING = 14  # set while a fixed table may have rows with no memory, until the server has seen their ids
WORKERS_PRESENT = 15  # how many have a session
ALL_REJECTED, ALL_DROPPED, ALL_PARTIAL, ALL_STALENESS = range(16, 20)
WRITES = 20  # rises with each store and edit, which leave the version as it is
FREED = 21  # set before a stopping server takes the arrays' memory back. What is read from then on is zeros
REPLACEMENT = 22  # drawn afresh whenever trained weights are replaced, as by a load
ROLLBACK = 23  # the id of the last rollback, which is the same on all of a model's shards
SMALL_PUSH_LOCK = 24  # held during a small push that has a journal. Others wait for it, but only briefly
UNLIKE = 25  # set by a push whose worker DIFFERS. The server clears it once no such worker is being kept level
UNPAIRED = 26  # one plus the slot whose sketch is waiting for another worker's push, or zero
RESTORED_AT = 27  # the version of the checkpoint that this epoch began from. Tables do not move forward from it
TABLES_BEHIND = 28  # the pushes that the version counts, but that tables have lost with a machine
HISTOGRAM, BUCKETS = 32, 16  # bucket b counts pushes of staleness below 2**b; the last takes the rest
PUSHES = 64
RECORDS = PUSHES + WORKERS
RECORD_WORDS = 16
LABELS = RECORDS + WORKERS * RECORD_WORDS
LABEL_WORDS = 8
REACHED = LABELS + WORKERS * LABEL_WORDS  # for each shard: its version plus its WRITES, as a worker last knew them
WORKER_FIGURES, FIGURE_WORDS = REACHED + SHARDS, 25
CONTROL_WORDS = WORKER_FIGURES + WORKERS * FIGURE_WORDS

# A slot, and its journal
# -----------------------
# Each worker has a slot: a push count, a record, and usually a journal. A slot has one writer at a time, which is the
# server thread that applies its push, or else a `direct` or `journaled` worker itself.
#
#   control    | header | PUSHES: a word a slot | RECORDS: 16 words a slot | LABELS | REACHED | WORKER_FIGURES |
#   journal-N  | lane 0 | lane 1 | lane 2 | lane 3 | claims: for each tensor, the step count that this push uses |
#   a lane     | POSITION, BLOCK_* | the open block's old weights | old state 0 | old state 1 | old state 2 |
#   push copy  | two counts, the clipping | entries | groups | each entry's ids and values | the lookups' rows |
#
# A worker numbers its requests, and has one in flight. Its record's STATE holds that of the last one to change
# anything, with a phase. So a push is applied once, however often it is sent:
#
#   its number    phase      what `kernels/push.py` does
#   is higher     any        starts at 1, below. If the phase was OPEN, the earlier push is counted as partly applied
#   is the same   OPEN       resumes at 5, from each lane's POSITION
#   is the same   DONE       only reads the reply
#   is the same   DROPPED    only reads the reply, which says that the push was too stale
#
# A push writes in this order, with fences, so that a kill leaves a prefix of it:
#
#   1. Nothing, while all of its values are validated. A `journaled` worker fills its push copy in the same pass.
#   2. PUSHES_AFTER, LANES, RATE_FACTOR and its pace; zero to each POSITION; each tensor's expected claim and its
#      MOMENT_BOUND. After a kill, a retry starts again.
#   3. STATE, as OPEN. A worker that applies its own push then checks CLOSED and HELD, and undoes this if it must wait.
#   4. Each tensor's STEP, by an atomic add whose result is the claim. A repair raises STEP to the claim.
#   5. For each block, in each lane:
#        a. BLOCK_*, and the block's old values.
#        b. POSITION, now odd.
#        c. From the lowest address up, a cache line of state and then that line of weights.
#        d. POSITION, now even.
#      If a kill leaves POSITION odd, the block is done as far as its last weight that differs from the old one.
#      `repair.py` restores the state beyond there, and makes POSITION even. It never restores a weight.
#   6. The model's buffers, and the marks of all that it has changed. Both are safe to write again.
#   7. PUSHES_AFTER to the slot's push count. This one store commits the push, since the model's version is ORIGIN plus
#      all the push counts.
#   8. STATE, as DONE.
#
# The server repairs the pushes that it was applying when it restarts, and the workers' retries finish them. If a
# `journaled` worker dies, the server repairs its push and finishes it from the push copy. `direct` has no journal.

# A record.
ID = 0  # the worker's; zero in a free slot
STATE = 1  # sequence number * 4 + phase
PUSHES_AFTER = 2  # the slot's push count once the open push commits
PUSHES_BEFORE = 3  # the slot's push count when this worker joined
RATE_FACTOR = 4  # a float: what the open push's learning rate is multiplied by
LANES = 5  # how many lanes the open push is split into
PRESENT, TRANSPORT, NUMBER, CLOCK_BASE, TOKEN = range(6, 11)
STALENESS, STALENESS_SUM, STALENESS_MAX, REJECTED, DROPPED = range(11, 16)

ABSENT, IN_SESSION, MAY_RETURN = range(3)  # for PRESENT. The last has no session, but is not known to be gone
PHASE_DONE, PHASE_OPEN, PHASE_DROPPED = range(3)
TRANSPORTS = ("wire", "shm", "direct", "journaled")
DIRECT, JOURNALED = 2, 3

# A worker's figures. Its pusher writes the estimates, and any mix of old and new ones is safe.
MEASURED = 0  # how many pushes it has begun
MEAN_SQUARES = 1  # a float: a moving mean of its gradients' squared norm
EVIDENCE = 2  # a float: that its gradients differ from the others'
DIFFERS = 3  # set while there is enough
SKETCH_STATE = 4  # whether SKETCH is of one of its gradients, or of that less the next push of another worker
SKETCH_NONE, SKETCH_OWN, SKETCH_PAIRED = range(3)
# The server writes these four.
EXEMPT = 5  # set if it neither waits for other workers nor is waited for
ROUND_STEPS = 6  # under `LocalSteps`, its `every`
STEPS_SKEW = 7  # its local steps, less those that its pushes would have if all were whole rounds
STEPS_EXCUSED = 8  # the steps that it need not make up, to be level with the others
SKETCH, SKETCH_SIZE = 9, 128  # so many int8. The other worker's pusher writes it too

# A lane of a journal.
POSITION = 0  # gradient elements done * 2, plus one while a block is open
BLOCK_TENSOR, BLOCK_OFFSET, BLOCK_LENGTH = 1, 2, 3  # the offset is in bytes, and the length in elements
BLOCK_ARRAYS = 5  # a bit for the weights and for each state array, if the block changes it
UNCHECKED = 6  # in the first lane: how many steps a `journaled` worker may take before it looks for dead ones
MAX_LANES = 4
BLOCK_BYTES = 512  # small enough that saving one block overlaps with computing the one before
LANE_HEADER_BYTES = 64
LANE_BYTES = LANE_HEADER_BYTES + 4 * BLOCK_BYTES
CLAIMS_AT = MAX_LANES * LANE_BYTES

# A push copy.
COPY_ENTRY_COUNT, COPY_GROUP_COUNT, COPY_CLIPPING = range(3)  # the clipping is three floats
COPY_ENTRIES_AT = 64  # in bytes

# The arena's lock file shows who is alive. A `journaled` worker locks the byte at its id, and the server this one.
LOCK_FILE, SERVING = "lock", 0

# Tensors
# -------
# A tensor's own words.
STEP = 0
# A float. For Adam, the most that m²/v can be in a serial run, or negative if that is unknown. SGD has another use.
MOMENT_BOUND = 1
LAST_PUSHED = 2  # under pacing, the version that its last gradient made
PUSH_INTERVAL = 3  # a float: the mean number of other pushes between two of its gradients
WHOLE_MARK, ROWS_MARK = 4, 5
TENSOR_WORDS = 8

# Marks say what has changed, for readers and saves. A tensor with many rows has a byte for each, and one for each block
# of rows. A writer sets a row's mark after writing the row, then its block's, and then the tensor's ROWS_MARK. For any
# other change it sets WHOLE_MARK. The server clears marks in the opposite order, and reads the rows only after that.
MARK_BLOCK_BITS = 9

# A keyed table's header. The server alone writes it, and `kernels/index.py` says how others read the table meanwhile.
KEYED_ROWS, INDEX_ORDER = range(2)  # so many slots of each array have a row or are free; the index has 2**order cells
VICTIM = 2  # the slot that is about to be given to another id, plus one
NEWCOMER = 3  # that id, or FREE_ID
REPLACING = 4  # set once the eviction can no longer be abandoned
INDEX_MOVES = 5  # rises whenever a cell of the index is moved
EVICTED, USES_FLOOR = 6, 7  # how many rows have been evicted, and the highest count of uses among them
ROW_LIMIT = 8
SEED, STD, FIRST_SUM = range(9, 12)  # a new row's initial values. The last two are floats
ACCUMULATORS = 12  # a bit for each state array that starts at FIRST_SUM
BY_ROW = 13  # a bit for each state array that has one value a row
REASSIGNED = 14  # rises before a slot is given to another id, or freed
HAS_FREE = 15  # set once any slot has been freed
LOOKED_UP, UNKNOWN = 32, 33  # counts of ids. Every reader adds to them, so they have a cache line to themselves
PINS_FILE, PIN_BYTES = "pins", 128  # for each lane

# A tensor's *descriptor* says where it lies in one process, so it is not shared. A missing state array is zero.
WEIGHTS_AT, STATE_0, STATE_1, STATE_2, WORDS_AT, ITEMSIZE, REFUSES, ROW_LENGTH, FIRST_ROW, ROW_COUNT = range(10)
HEADER_AT, IDS_AT, USES_AT, INDEX_AT, ORDER, PINS_AT = range(10, 16)  # of a keyed table. Only one that evicts has uses
LAST_USED_AT = 16  # under `steps_to_live`: for each row, the low 32 bits of the table's STEP at its last use
MARKS_AT, BLOCK_MARKS_AT = 17, 18  # zero if its rows have no marks
ADDRESS_COLUMNS = 19

# Pacing
# ------
# Every pusher writes this file, with no lock. It holds only estimates, and any mix of old and new ones is safe.
PACING_FILE = "pacing"
OTHERS = 0  # a float: how many workers are pushing, less one
RATE_CUT = 1  # a float: the fraction by which the last push's learning rate was reduced
# Two sets of floats begin here, for dense gradients and for rows. Each is about the samples of those gradients:
DENSE_MEANS, ROW_MEANS = 2, 9
SHARED, ENERGY = range(2)  # moving means of a sample's product with the one before, and with itself
RECENT_SIZE, USUAL_SIZE = 2, 3  # a short and a long mean of the log of that energy
SAMPLED = 4  # a count
OSCILLATION = 5  # a moving mean of a sample's cosine with a snapshot, negated
BACKOFF = 6  # the log of what the rate is divided by
SNAPSHOT_DUE, SNAPSHOTS_TAKEN = 16, 17  # the version at which to take the next, as a float; a count
# For each slot, the measures in its open push's `Pace`. Only that slot's pusher writes them.
PACES, PACE_WORDS = 24, 6
# Hash tables of gradients' elements: a key, and the value as a float. The first has the latest, and the rest snapshots.
SAMPLES, SAMPLE_SLOTS, SNAPSHOTS = PACES + WORKERS * PACE_WORDS, 1 << 12, 4
# A hash table of the rows pushed lately.
HOT_ROWS, HOT_ROW_SLOTS, HOT_ROW_WORDS = SAMPLES + 2 * SAMPLE_SLOTS * (1 + SNAPSHOTS), 1 << 13, 4
ROW_KEY = 0
ROW_PUSHED = 1  # the version that its last gradient made
ROW_FREQUENCY, ROW_WORKERS = 2, 3  # floats: its pushes in a round; the workers that its last push contended with
PACING_WORDS = HOT_ROWS + HOT_ROW_SLOTS * HOT_ROW_WORDS
