"""Where our own files go, and which files no output may replace."""

import os
from pathlib import Path

from ._errors import ConfigurationError

# How every line of a results file or a pool starts.
OPENING = b'{"index": '


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("MANYWAYS_CACHE_DIR") or platformdirs.user_cache_dir("manyways"))


def refuse_to_overwrite(path: Path, source: Path | None = None) -> None:
    """Raise if the path is the input, or holds work that was paid for."""
    if not path.is_file():
        return
    if source and source.exists() and path.samefile(source):
        raise ConfigurationError(f"{path} is the input. Name another file.")
    with path.open("rb") as file:
        first = file.readline()
    if first.startswith(b"SQLite format 3"):
        kind = "a cache or another database"
    elif first.startswith(OPENING) and b'"format": "pool-' in first:
        kind = "a pool file"
    elif first.startswith(OPENING) and b'"format": ' in first:
        kind = "a results file"
    elif (b"row_key" in first and b"checked" in first) or Path(f"{path}.audit").exists():
        kind = "a review sheet"
    else:
        return
    raise ConfigurationError(f"{path} is {kind}, which this would overwrite. Name another file.")


def write_report(path: str | os.PathLike[str], text: str) -> None:
    refuse_to_overwrite(Path(path))
    Path(path).write_text(text, "utf-8", "replace")
