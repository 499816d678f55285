"""How large a table may be. Each check comes before the memory that it guards is asked for."""

from pathlib import Path

from ..errors import DataError

MAX_FILE_BYTES = 4_000_000_000
MAX_ROWS, MAX_COLUMNS, MAX_ID_LENGTH = 100_000_000, 5_000, 200
MAX_EMPTY_CELLS = 500_000_000  # in the arrays of a `Data`, where every subject is as long as the longest
MAX_REPEATS = 1_000_000


def read_file(path: Path, most: int) -> bytes:
    """A file's content, if it has at most this many bytes."""
    try:
        size = path.stat().st_size
        if path.is_file() and size <= most:
            return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    except ValueError:
        raise DataError(f"{str(path)!r} is not the name of a file") from None
    if not path.is_file():  # a device or a pipe may never end
        raise DataError(f"{path}: this is {'a folder, ' * path.is_dir()}not a file")
    raise DataError(f"{path}: it has {size:,} bytes; the limit is {most:,}")


def check_shape(place: object, rows: int, columns: int = 1) -> None:
    for count, most, what in ((rows, MAX_ROWS, "rows"), (columns, MAX_COLUMNS, "columns")):
        if count > most:
            raise DataError(f"{place}: it has {count:,} {what}; the limit is {most:,}")
