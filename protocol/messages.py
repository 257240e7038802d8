"""The typed headers of every message. docs/protocol.md specifies them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hogwild.protocol import limits
from hogwild.protocol.batches import Commit, Epoch, Number, Numbers, Opaque, Wanted
from hogwild.protocol.model import Count, Keyed, ModelSpec, Name, Record
from hogwild.protocol.outline import Outline
from hogwild.protocol.rules import Options

VERSION = 2

Growing = Annotated[int, Meta(ge=0, lt=limits.GROWING)]
Transport = Literal["wire", "shm", "direct", "journaled"]
Groups = Annotated[tuple[Options, ...], Meta(max_length=limits.GROUPS)]
Versions = Annotated[tuple[Count, ...], Meta(max_length=limits.SHARDS)]
# Each is a tensor's index, and "weights" or a state array's name.
Arrays = Annotated[tuple[tuple[Count, Name], ...], Meta(max_length=limits.ARRAYS)]
_ArrayNames = Annotated[tuple[Name, ...], Meta(max_length=4)]  # of one tensor


REPLACED = "replaced"  # the tag of the model that `fresh=True` last replaced, even if that had overflowed


def check_tag(tag: object) -> None:
    fits = isinstance(tag, str) and 0 < len(tag) <= limits.TAG_LENGTH and tag.isprintable()
    if not (fits and str(tag).strip() == tag and not str(tag).isdecimal()):
        raise ValueError(
            f"a tag must be 1 to {limits.TAG_LENGTH} printable characters, with no space at either end, and must not be"
            f" a number, which names a checkpoint already; got {tag!r:.80}"
        )


class Message(
    msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag=str.lower, tag_field="type"
):
    v: int = 0  # the codec fills it in
    id: Count = 0  # chosen by the client, echoed by the server
    size: Count = 0  # bytes of payload, in this message and the parts that follow it


class Part(Message, kw_only=True):
    offset: Count


# Requests that anyone may send.


class Ping(Message, kw_only=True):
    pass


class Status(Message, kw_only=True):
    pass


class Checkpoint(Message, kw_only=True):
    tag: Name | None = None  # pruning keeps this checkpoint until the same model uses the tag again
    model: Name | None = None
    group: Count = 0

    def __post_init__(self) -> None:
        if self.tag is not None:
            check_tag(self.tag)


class Group(Message, kw_only=True):
    """With no `group`, asks for a new one, for the checkpoints that shards are to make together. Else it ends that."""

    group: Count = 0
    is_whole: bool = False  # every shard has saved its part


class Delete(Message, kw_only=True):
    model: Name
    unless_started_by: Name | None = None  # so that the workers of one job start it afresh only once
    only_prepare: bool = False  # only check that it can be deleted, and save it under any `tag`
    tag: Name | None = None
    group: Count = 0

    def __post_init__(self) -> None:
        if self.tag is not None:
            check_tag(self.tag)


_Texts = Annotated[
    dict[Name, Annotated[str, Meta(max_length=limits.HYPERPARAMETER_LENGTH)]], Meta(max_length=limits.REPORT_NAMES)
]


class Claim(Message, kw_only=True):
    """A launched job's worker is about to train this model, or still does. It lasts as long as its connection."""

    model: Name
    job: Name
    rank: Count = 0
    workers: Count = 1
    hyperparameters: _Texts = msgspec.field(default_factory=dict)
    versions: _Texts = msgspec.field(default_factory=dict)
    repeated: bool = False  # this worker's claim has been accepted before


class Arrive(Message, kw_only=True):
    """A job's worker has come so far through a series of barriers. An empty `place` only asks about the others."""

    job: Annotated[str, Meta(max_length=limits.NAME_LENGTH)] = ""
    barrier: Name
    rank: Annotated[int, Meta(ge=0, lt=limits.WORKERS)] = 0
    place: Annotated[tuple[Count, ...], Meta(max_length=8)] = ()


class OfValue(Message, kw_only=True):
    """About a value that a worker keeps on the server, for the rest of its job or for its own restart."""

    job: Annotated[str, Meta(max_length=limits.NAME_LENGTH)] = ""
    rank: Annotated[int, Meta(ge=0, lt=limits.WORKERS)] = 0
    name: Annotated[str, Meta(max_length=limits.NAME_LENGTH)] = ""


class SetValue(OfValue, kw_only=True):
    at: Count = 0  # its payload replaces the value's bytes from there on


class GetValue(OfValue, kw_only=True):
    room: Count = 0  # the value is sent only if it fits in so many bytes


class Read(Message, kw_only=True):
    """Asks for a page of the weights that have changed. A reader that is not up to date on the rest gets only that."""

    model: Name
    reader: Count = 0  # random. With a `label`, it is shown in the status
    label: Annotated[str, Meta(max_length=64)] = ""
    checkpoint: Name | None = None  # a tag or a number, in place of the running model
    group: Count = 0  # of the tag's checkpoints, if the shards differ on the newest
    history: Count = 0
    arrangement: Count = 0
    since: Count = 0  # the `time` of the first page of its last refresh
    tensors: Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)] = ()
    start: tuple[Count, Count] | None = None  # the `rest` of the page before
    room: Annotated[int, Meta(ge=0, le=limits.PAGE_BYTES)] = 0


class Describe(Message, kw_only=True):
    model: Name


class Attendance(Message, kw_only=True):
    """Asks which workers are connected. After a restart, the answer waits until that is known."""

    model: Name


class Register(Message, kw_only=True):
    model: Name
    spec: ModelSpec
    first: Count = 0  # the payload holds the tensors from this index on
    temporary: bool = False  # forget the model when its last worker leaves
    heir_of: Count = 0  # the epoch of the lost model that this one replaces


class Configure(Message, kw_only=True):
    """Gives a keyed table other options, unless workers are training it."""

    model: Name
    tensor: Count
    keyed: Keyed
    std: Annotated[float, Meta(ge=0, le=1e12)]  # of the rows that it has yet to make
    limit: Annotated[int, Meta(ge=0, le=limits.KEYED_ROWS)]  # this shard's part of `max_rows`


class Offer(Message, kw_only=True):
    """A worker's copy of the weights, for a model that has been restored to an older version."""

    model: Name
    epoch: Count
    version: Growing
    published: bool = False  # its worker changed the weights at that version, other than by a push
    started_by: str = ""
    tensors: Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)]


class Loss(Record, frozen=True):
    """A shard's tables have gone back to a checkpoint."""

    shard: Count
    epoch: Count  # that the restore began, which tells one loss from another
    version: Count


class Join(Message, kw_only=True):
    model: Name
    token: Annotated[int, Meta(gt=0, lt=1 << 60)]  # random, so that a repeated join gets the same id
    label: Annotated[str, Meta(max_length=64)] = ""
    staleness: Name | None = None
    has_lost_rows: bool = False  # the checkpoint that this shard has restored lacks pushes to its tables


# Requests about one model. Those that only read may leave out the worker.


class ModelRequest(Message, kw_only=True):
    model: Name
    worker: Count = 0
    epoch: Count = 0
    seq: Growing = 0
    reached: Versions = ()  # with shards: each one's `version` plus `writes`, as of its last reply to this worker


class Leave(ModelRequest, kw_only=True):
    is_last: bool = False  # to any shard but the first: that one has answered `alone`


class Attach(ModelRequest, kw_only=True):
    transport: Transport
    bytes: Count = 0
    lookups: bool = False  # it reaches tables only by lookups, so it need not wait until they are initialized


class LookedUp(Record, frozen=True, array_like=True):
    """The sizes of a `lookups.Lookup`."""

    tensor: Count
    kind: Literal[0, 1, 2]
    pooling: Literal[0, 1, 2]
    ids: Count
    bags: Count
    weighted: bool


class Pull(ModelRequest, kw_only=True):
    table: bytes
    buffer: Count = 0
    bfloat16: bool = False
    int8: bool = False
    view: Count = 0  # with `int8`, the id of the view that the worker holds
    lookups: Annotated[tuple[LookedUp, ...], Meta(max_length=limits.ARRAYS)] = ()


class Push(Pull, kw_only=True):
    groups: Groups
    based_on: Count = 0
    look_ahead: bool = False  # the reply's weights are to be followed by each dense gradient's look-ahead offsets
    replacement: Count = 0  # if the gradients carry earlier rounding: the `replacement` of the reply that it dates from
    commit: Commit | None = None


class Prepare(ModelRequest, kw_only=True):
    table: bytes
    groups: Groups


class Fetch(ModelRequest, kw_only=True):
    arrays: Arrays
    final: bool = False  # as they would be after any final edit that is held


class TopK(ModelRequest, kw_only=True):
    tensor: Count
    queries: Count
    k: Count


class ListRows(ModelRequest, kw_only=True):
    """Asks for the ids in some of a keyed table's slots. With none, it only counts the rows and slots."""

    tensor: Count
    start: Count = 0
    count: Annotated[int, Meta(ge=0, le=limits.LISTED_SLOTS)] = 0


class FindRows(ModelRequest, kw_only=True):
    tensor: Count
    ids: Count
    arrays: _ArrayNames = ()


class RowsWritten(Record, frozen=True):
    """The sizes of a `rows.RowWrite`."""

    tensor: Count
    method: Annotated[int, Meta(ge=0, le=3)]
    ids: Count
    arrays: _ArrayNames = ()
    limit: Annotated[int, Meta(ge=0, le=limits.KEYED_ROWS)] = 0


class Store(ModelRequest, kw_only=True):
    arrays: Arrays
    rows: Annotated[tuple[RowsWritten, ...], Meta(max_length=limits.TENSORS)] = ()  # they follow the arrays
    # Each is a tensor's index and its step count. That tensor's state is reset, except for what is sent.
    steps: Annotated[tuple[tuple[Count, Growing], ...], Meta(max_length=limits.ARRAYS)] = ()
    initial: bool = False  # only if nothing has been pushed yet
    load: Count = 0  # a hash of what the script loaded
    based_on: Count | None = None  # if set, it is skipped if another worker has made that load since this version
    # The tensors whose loaded Adam moments are beyond what a serial run could reach, so that no bound applies.
    unbounded: Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)] = ()


class Edited(Record, frozen=True):
    tensor: Count
    rows: Annotated[int, Meta(ge=-1, lt=1 << 60)]  # how many are named, or -1 for all
    elements: Count  # how many change
    method: Annotated[int, Meta(ge=0, le=2)] = 0  # see `edits`
    rounding: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Edit(ModelRequest, kw_only=True):
    edits: Annotated[tuple[Edited, ...], Meta(max_length=limits.TENSORS)]
    based_on: Count = 0
    load: Count = 0  # a hash of what the script loaded, so that several workers' same load counts once
    final: bool = False  # apply it when the last worker leaves, unless anyone pushes first


class Arrange(ModelRequest, kw_only=True):
    outline: Outline = Outline()
    initial: bool = False  # only add what the model's outline lacks


class Inspect(ModelRequest, kw_only=True):
    extras: bool = False


class Census(ModelRequest, kw_only=True):
    made: Count = 0  # this worker's local steps, including those that it is about to push
    every: Count = 0  # its local steps in a round. With zero, the request only asks, and records nothing
    since: Count = 0  # the `clock` of the last reply that it used


class Rank(Record, frozen=True):
    """Which of several workers this is, and how the job's epochs are to wait for it."""

    number: Count
    workers: Count
    lead: Count | None = None  # no epoch begins more than so many ahead of its loop. None, if none waits for it
    evaluates: bool = False  # so it is waited for even if it seems to have hung
    is_supervised: bool = False  # its launcher restarts it if it is killed


class Share(ModelRequest, kw_only=True):
    """Says where a worker's loop is, and all that it holds. Any other batch of its own is given back."""

    number: Count  # of the epoch: how many loops it has made before this one
    length: Number
    is_inside: bool = False  # the loop
    epoch_id: Count = 0  # if it has been told of the epoch
    start: Opaque | None = None  # begins the epoch, if no worker has
    digest: Count = 0
    holding: Numbers = ()  # in the order that it will commit them
    parked: Count = 0  # how many of those it has used, and will push only after the loop
    finished: Numbers = ()  # the script has passed over these, with no step
    again: Numbers = ()  # a shard that was lost may have dropped their push
    wanted: Wanted = Wanted()
    per_step: Annotated[int, Meta(ge=0, le=limits.ARRAYS)] = 0  # the batches in its last step, if it has made one
    waits: bool = False  # the reply may be held for a moment, until there is news
    reaches_back: bool = False  # it can also load the batches of the epoch before
    rank: Rank | None = None
    has_schedulers: bool = False
    cadence: Opaque | None = None
    is_rolled_back: bool = False  # so it may not skip any epoch
    lost: Annotated[tuple[Count, ...], Meta(max_length=limits.SHARDS)] = ()  # the shards that it has seen lose rows
    losses: Annotated[tuple[Loss, ...], Meta(max_length=limits.SHARDS * limits.LOSSES)] = ()  # as its joins gave them
    has_ended_last: bool = False  # its loop over the epoch before ran to the end
    until: Number | None = None  # it takes only the epoch's first so many batches, and waits only for those
    lets_another_start: bool = False  # it takes none until another worker has

    def __post_init__(self) -> None:
        if len(set(self.holding)) < len(self.holding):
            raise ValueError("field 'holding' has a batch twice")


class Loops(ModelRequest, kw_only=True):
    """Records what a script had done when it had `made` so many shared loops. The reply has all such records."""

    made: Count = 0
    weights: Count = 0  # the hash of those that it had then, and may have saved
    is_new_phase: bool = False  # it then made another optimizer
    evaluates: bool = False  # as in `Rank`, since its next `share` comes only after that


class Level(ModelRequest, kw_only=True):
    """Is answered once this worker is no longer ahead of the others."""

    exempt: bool = False  # it is neither to wait nor to be waited for
    made: Growing = 0  # under `LocalSteps`, which asks after a push: its local steps. Others ask before one


class Rank0(Record, frozen=True):
    """Ends a job's wait for rank 0's first weights: that has come to the model, or the others have given up."""

    job: Annotated[str, Meta(max_length=limits.NAME_LENGTH)]
    role: Literal["trains", "reads", "absent", "differs"]  # the last, if it came too late with other weights


class Report(ModelRequest, kw_only=True):
    counts: dict[Name, Annotated[int, Meta(ge=0, lt=limits.COUNT)]] = msgspec.field(default_factory=dict)
    metrics: dict[Name, Annotated[list[float], Meta(max_length=limits.ARRAYS)]] = msgspec.field(default_factory=dict)
    notes: dict[Name, Annotated[str, Meta(max_length=limits.NOTE_LENGTH)]] = msgspec.field(default_factory=dict)
    stop: bool = False
    rejected: bool = False  # the worker refused a gradient of its own
    rank_0: Rank0 | None = None


# Replies.


class Error(Message, kw_only=True):
    code: str
    message: str


class Wait(Message, kw_only=True):
    pass


class Resend(Message, kw_only=True):
    pass


class Info(Message, kw_only=True):
    info: dict[str, Any]


class Arrived(Message, kw_only=True):
    places: dict[Count, tuple[Count, ...]] = msgspec.field(default_factory=dict)  # the furthest, by rank


class Changed(Record, frozen=True):
    """Some of a tensor's weights: `elements` from `first` on, or else so many `rows`, after their numbers."""

    tensor: Count
    first: Count = 0
    elements: Count = 0
    rows: Count = 0
    slots: Count = 0  # that a keyed table has. Its rows' ids come after their numbers


class Described(Record, frozen=True):
    server: str
    spec: ModelSpec
    outline: Outline
    live: tuple[Count, ...] = ()


class Page(Message, kw_only=True):
    history: Count  # changes whenever a reader must start again
    arrangement: Count = 0  # changes with the spec and the outline
    version: Count = 0
    writes: Count = 0
    reached: Versions = ()
    rollback: Count = 0
    group: Count = 0
    described: Described | None = None
    time: Count = 0
    changed: tuple[Changed, ...] = ()
    rest: tuple[Count, Count] | None = None  # where the next page starts: a place in `tensors`, and an element


class Value(Message, kw_only=True):
    length: Count = 0


class Description(Message, kw_only=True):
    server: str
    spec: ModelSpec | None = None
    live: tuple[Count, ...] = ()  # the tensors that pushes change
    states: Arrays = ()  # the state arrays that exist
    revision: Count = 0
    epoch: Count = 0
    origin: Count = 0  # the version at which this epoch began
    restored_at: Count = 0  # the version of its checkpoint, before it moved forward to any worker's copy
    exact: bool = False  # whether it began from a clean stop
    version: Count = 0
    writes: Count = 0
    reached: Versions = ()  # as a worker last gave them
    rollback: Count = 0  # the id of its last rollback, which is the same on every shard
    rewritten: tuple[Count, ...] = ()  # the tensors that were changed while they were not live
    offered: tuple[tuple[Count, tuple[Count, ...]], ...] = ()  # workers, with the tensors of their initial stores
    in_use: bool = False  # a worker is connected, or may be about to return
    lacks_first_weights: bool = False  # it has been trained without those of its rank 0
    joins: Count = 0


class Joined(Message, kw_only=True):
    worker: Count
    epoch: Count
    number: Count = 0  # how many joined before
    staleness: str = "plain"
    losses: tuple[Loss, ...] = ()  # a later shard's last few, for the first to hear of


class Attached(Message, kw_only=True):
    path: str = ""
    buffer: Count = 0
    slot: Count = 0


class Done(Message, kw_only=True):
    version: Count = 0
    revision: Count = 0  # rises when weights or the tensor list change other than by a push
    stopped: bool = False
    dropped: bool = False  # a push that was too stale, or an initial store or final edit that came too late
    repeated: bool = False  # another worker has made the load of that initial store, or of that edit with no edits
    look_ahead: bool = False  # three or more workers are under "auto", so the next push should ask for offsets
    unlike: bool = False  # the workers' gradients differ, so each is to send `level` with every push
    steps: Annotated[tuple[Count, ...], Meta(max_length=limits.TENSORS)] = ()
    int8: bool = False  # the payload is packed, and is to be added to the worker's view
    view: Count = 0  # the id of the view that results
    replacement: Count = 0  # of an `int8` reply: it changes whenever trained weights are replaced
    writes: Count = 0  # of a shard: how many stores and edits it has had
    alone: bool = False  # for a `census` or a `leave`: no other worker may still train
    unread: bool = False  # the reads among a push's lookups were not answered, and must be sent again
    rows: Count = 0  # how many a `listrows` counted, or a `topk` found for each query
    slots: Count = 0  # of the table of a `listrows`
    batches: Numbers | None = None  # the worker's next. For a push, None says that it may not have committed its own


class Shared(Done, kw_only=True):
    generation: Count = 0
    is_kept: bool = False  # it still has what it was holding. Otherwise it has none of it
    is_known: bool = False  # the server has the epoch
    epoch: Epoch | None = None  # unless the request had its id
    has_ended: bool = False
    may_take: bool = False  # more batches, with a push or from shared memory
    per_step: Count = 0  # the most that any worker has told of
    cadence: Opaque | None = None
    cut_at: Count | None = None
    reached_epoch: Count | None = None  # a later one that the job has trained on
    are_in: bool = False  # all of the batches before `until` are done
    held: Count = 0  # batches that any worker holds, if the request had `until`


class Tally(Record, frozen=True, array_like=True):
    worker: Count
    made: Count
    every: Count  # zero if this server has had no census from it
    present: bool


class Counted(Done, kw_only=True):
    clock: Count = 0
    others: tuple[Tally, ...] = ()


class Looped(Done, kw_only=True):
    made_by_weights: dict[Count, Count] = msgspec.field(default_factory=dict)
    phases: tuple[Count, ...] = ()


class Outlined(Message, kw_only=True):
    outline: Outline


class Metric(msgspec.Struct):
    last: float
    mean: float
    count: int


class Progress(Done, kw_only=True):
    counters: dict[str, int] = msgspec.field(default_factory=dict)
    metrics: dict[str, Metric] = msgspec.field(default_factory=dict)
    notes: dict[str, str] = msgspec.field(default_factory=dict)


REQUESTS = (
    Part, Ping, Status, Checkpoint, Describe, Register, Join, Leave, Attach, Pull, Push, Prepare, Fetch,
    Store, Edit, Arrange, Inspect, Report, Delete, Offer, Census, TopK, Group, Claim, Share, Level, Loops,
    ListRows, FindRows, Configure, Attendance, Arrive, SetValue, GetValue, Read,
)  # fmt: skip
REPLIES = (
    Part, Error, Wait, Resend, Info, Description, Joined, Attached, Done, Outlined, Progress, Counted, Shared, Looped,
    Arrived, Value, Page,
)  # fmt: skip
