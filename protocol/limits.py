"""The protocol's limits. Each is far above real use; docs/reliability.md lists them."""

HEADER_BYTES = 16 << 20
FRAME_BYTES = 2 * HEADER_BYTES  # past this the connection is dropped, with no reply
PART_BYTES = 1 << 20  # small enough to stay in cache, and for malloc to reuse without page faults
TENSORS = 65_536  # in a model
DIMENSIONS = 16
ELEMENTS = 1 << 40  # in a tensor
COLUMNS = 1 << 24  # of a table on the servers
KEYED_ROWS = 1 << 31  # of one table, on one shard
LOOKUP_BYTES = 8 << 30  # of the rows or bags that one request reads, or of the rows that its gradients update
TOP_SCORES = 1 << 27  # that one `topk` returns
GROUPS = TENSORS
ARRAYS = 4 * TENSORS  # also the longest list in a request
MODELS = 1024
WORKERS = 2048  # in a model
SHARDS = 256
TAG_LENGTH = 64
NAME_LENGTH = 512
REPORT_NAMES = 256  # counters, metrics and notes together, in a model
COUNT = 1 << 48  # what one report adds to a counter is below this
GROWING = 1 << 56  # a sequence number, step count or version is below this, so that it has room to grow
NOTE_LENGTH = 16_384
HYPERPARAMETER_LENGTH = 512
EXTRAS_BYTES = 8 << 20  # of a `state_dict()`, outside its shared tensors
BATCH_NUMBERS = 1 << 50  # that a run shares, in all of its epochs
EPOCH_BYTES = 1 << 20  # of the state of the generators that an epoch is shuffled with
KEEPALIVE_SECONDS = 30, 5  # before the first probe of a silent connection, and between probes
