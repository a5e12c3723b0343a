from contextlib import contextmanager
from unittest import mock

from fastrnn.backends.gpu import catalog
from fastrnn.ops import dispatch


@contextmanager
def only(kernel):
    """Make `kernel` the one kernel of the GPU back ends."""
    with (
        mock.patch.object(catalog, "load", lambda backend: [kernel]),
        mock.patch.object(dispatch, "_decided", {}),
    ):
        yield
