"""Every error that hogwild raises, and the code under which each crosses the wire."""


class HogwildError(Exception):
    """The base of all hogwild errors."""

    code = "failed"


class ProtocolError(HogwildError):
    """The sender of a message broke the protocol."""

    code = "malformed"


class RejectedError(HogwildError):
    """Values were refused whole, as a NaN gradient is. The shared model is unchanged."""

    code = "rejected"


class MismatchError(HogwildError):
    """This worker's model, rule or shards differ from the registered ones."""

    code = "mismatch"


class LimitError(HogwildError):
    """A stated limit, or the shared memory available, would be exceeded."""

    code = "limit"


class InUseError(HogwildError):
    """Another process is using the model, folder or address."""

    code = "used"


class UnreachableError(HogwildError):
    """The server gave no answer in time."""


class AuthenticationError(HogwildError):
    """The secret is missing, unusable, not the server's, or may only read."""

    code = "denied"


class CheckpointError(HogwildError):
    """A checkpoint could not be written or read."""

    code = "checkpoint"


class AbsentError(HogwildError):
    """The server has no model of that name."""

    code = "absent"


class ExpiredError(HogwildError):
    """The server does not know this worker id, and applied nothing."""

    code = "expired"


class RestoredError(HogwildError):
    """The model came back from a checkpoint since the worker's last request, which was not applied."""

    code = "restored"


class DetachedError(HogwildError):
    """The worker's shared buffer is gone; it must attach again."""

    code = "detached"


class ReplacedError(HogwildError):
    """The weights have been replaced since the rounding that a push carries. It must be sent again without that."""

    code = "replaced"


class RevokedError(HogwildError):
    """A push's batches may have gone to another worker. It must ask for them again."""

    code = "revoked"


class BusyError(HogwildError):
    """Backpressure: send the same request again shortly."""

    code = "busy"


class HogwildWarning(UserWarning):
    """The result is right, but may be a surprise."""


_BY_CODE = {kind.code: kind for kind in HogwildError.__subclasses__() if "code" in vars(kind)}


def from_code(code: str, message: str) -> HogwildError:
    return _BY_CODE.get(code, HogwildError)(message)
