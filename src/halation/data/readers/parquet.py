"""Parquet files, through the optional pyarrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halation.data.readers.text import Unusable
from halation.errors import first_line, require_extra


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`."""
    require_extra("pyarrow", "parquet")
    import pyarrow
    import pyarrow.parquet

    if not path.is_file():
        raise Unusable("is missing, or is not a regular file")
    try:
        with path.open("rb") as content, pyarrow.parquet.ParquetFile(content) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unusable(f"is not a Parquet file, or is cut off or damaged: {first_line(error)}") from error
