"""The errors that Tilewise raises on purpose."""


class TilewiseError(Exception):
    """Base of every error that Tilewise raises on purpose."""


class UnsupportedError(TilewiseError):
    """The request makes sense, but Tilewise does not implement it."""


class BadTypeError(TilewiseError, TypeError):
    """A wrong dtype, or a wrong kind of object."""


class BadValueError(TilewiseError, ValueError):
    """A wrong shape, value or file."""
