from contextlib import contextmanager
from unittest import mock

from fastrnn.backends.gpu import catalog, choice


@contextmanager
def only(design):
    """Make `design` the one design of the GPU back ends, unchecked and untimed."""
    chooser = choice.Chooser(catalog.MODULES, careful=False)
    with (
        mock.patch.object(catalog, "load", lambda module: [design]),
        mock.patch.multiple(choice, _on_cards=chooser, _interpreted=chooser),
    ):
        yield
