"""Jobs on disk, one small file each, so that a restart picks them up."""

import hashlib
import json
import os
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..._errors import ConfigurationError
from ..._files import cache_folder

# Format 1 has no `account`.
FORMAT_VERSION = 2
# Providers keep a job's results for 29 days.
_KEPT_SECONDS = 29 * 86400


@dataclass(kw_only=True)
class JobRecord:
    """It is saved before the provider is asked to create the job, and again with the job's `id`."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)
    # The wire format's route, and each entry's id, which starts with a hash of its request.
    path: str
    entries: list[str]
    input_file: str | None = None
    id: str | None = None
    # A short hash of the API key that sent it.
    account: str | None = None


class JobFiles:
    def __init__(self, folder: bool | str | os.PathLike[str], model: str) -> None:
        if isinstance(folder, bool):
            folder = cache_folder() / "batches"
        self.folder = Path(folder).expanduser().absolute()
        self._prefix = hashlib.sha256(model.encode()).hexdigest()[:16]

    def load(self) -> list[JobRecord]:
        """This model's jobs, oldest first."""
        records = []
        for path in self.folder.glob(f"{self._prefix}-*.json"):
            try:
                data = json.loads(path.read_bytes())
                if data.pop("format") not in (1, FORMAT_VERSION):
                    raise ValueError("it was written by a newer release")
                record = JobRecord(**data)
            except FileNotFoundError:  # another process has finished with it
                continue
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise ConfigurationError(
                    f"Cannot read the record of a batch job, {path}: {error}. Delete it to send "
                    "its requests again."
                ) from None
            if record.created < time.time() - _KEPT_SECONDS:
                self.delete(record)
            else:
                records.append(record)
        return sorted(records, key=lambda record: record.created)

    def save(self, record: JobRecord) -> None:
        # Another process that has picked the job up may be saving it at the same time.
        partial = self.path(record).with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("w", encoding="utf-8") as file:
                json.dump({"format": FORMAT_VERSION, **asdict(record)}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path(record))
        except OSError as error:
            raise ConfigurationError(
                f"Cannot keep batch jobs in {self.folder}: {error.strerror}. Name another folder "
                "with batch_api=PATH."
            ) from None

    def delete(self, record: JobRecord) -> None:
        self.path(record).unlink(missing_ok=True)

    def path(self, record: JobRecord) -> Path:
        return self.folder / f"{self._prefix}-{record.name}.json"
