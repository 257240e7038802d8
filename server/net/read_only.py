"""What a client with a read-only secret may ask."""

from hogwild.protocol import messages as m
from hogwild.protocol.errors import AuthenticationError

# A request with no `worker` can neither report, nor give an id a row.
_READS = m.Status, m.Describe, m.Read, m.Pull, m.Fetch, m.Inspect, m.TopK, m.ListRows, m.FindRows


def check_only_reads(message: m.Message) -> None:
    if type(message) not in _READS or (isinstance(message, m.ModelRequest) and message.worker):
        raise AuthenticationError(
            f"a read-only secret does not allow `{type(message).__name__.lower()}`. To train or change a model, use the"
            " secret that the server has"
        )
