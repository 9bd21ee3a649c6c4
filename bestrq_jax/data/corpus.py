"""A list of utterances that stays quick and small at tens of millions of rows."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from bestrq_jax.audio.reading import SAMPLE_RATE, read_audio, read_blocks
from bestrq_jax.data.files import atomic
from bestrq_jax.data.origin import Origin, recognise
from bestrq_jax.errors import UserError

FORMAT_VERSION = 1
_SAMPLED_FILES = 32
_NUMBERS = ("samples", "start", "window", "to_end", "source")


class LeftOut(NamedTuple):
    path: Path
    reason: str


@dataclass(frozen=True)
class Utterance:
    id: str
    path: Path
    # Length at 16 kHz.
    samples: int
    # Counts the windows of a file that was split, which share its `id`.
    window: int = 0
    # A manifest's other columns, such as `spk_id` and `wrd`, without its empty cells.
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    # Where in the file it begins, at 16 kHz, and whether it ends with the file.
    start: int = 0
    to_end: bool = True

    def read(self, channel: int | None = None) -> np.ndarray:
        """Exactly `samples` samples, or `BadAudio`."""
        return read_audio(
            self.path, channel=channel, start=self.start, samples=self.samples, to_end=self.to_end
        )

    def blocks(self, channel: int | None = None) -> Iterator[np.ndarray]:
        """The same audio as `read`, in bounded memory."""
        return read_blocks(
            self.path, channel=channel, start=self.start, samples=self.samples, to_end=self.to_end
        )


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Rows of numbers that point into one table of text, so that selecting rows copies no text."""

    # `ID`, `wav` as it is listed, and the labels. Each column is one chunk.
    text: pa.Table
    # Each row's place in `text`. The windows of a file share one.
    entry: np.ndarray
    samples: np.ndarray
    start: np.ndarray
    window: np.ndarray
    to_end: np.ndarray
    # Each row's place in `origins`.
    source: np.ndarray
    origins: Sequence[Origin]
    left_out: list[LeftOut]

    def __len__(self) -> int:
        return len(self.entry)

    def __getitem__(self, index: int) -> Utterance:
        entry = int(self.entry[index])
        cells = {
            name: column[entry].as_py()
            for name, column in zip(self.text.schema.names, self.text.columns, strict=True)
        }
        return Utterance(
            id=cells.pop("ID"),
            path=self.origins[self.source[index]].resolve(cells.pop("wav")),
            samples=int(self.samples[index]),
            window=int(self.window[index]),
            labels={name: cell for name, cell in cells.items() if cell},
            start=int(self.start[index]),
            to_end=bool(self.to_end[index]),
        )

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Corpus of {len(self):,} utterances, {self.seconds / 3600:,.2f} h>"

    @property
    def seconds(self) -> float:
        return int(self.samples.sum()) / SAMPLE_RATE

    @property
    def label_names(self) -> list[str]:
        return [name for name in self.text.schema.names if name not in ("ID", "wav")]

    def take(self, indices: ArrayLike) -> "Corpus":
        """The rows at `indices`, or where a boolean mask is true."""
        rows = np.asarray(indices)
        rows = rows if rows.size else rows.astype(np.intp)
        return replace(self, **{name: getattr(self, name)[rows] for name in ("entry", *_NUMBERS)})

    def save(self, path: str | Path) -> None:
        """Writes one Arrow file, which `open` maps without reading it."""
        text, entry = self.text, self.entry
        if len(entry) < text.num_rows // 2:
            used, entry = np.unique(entry, return_inverse=True)
            text = text.take(used)
        indices = pa.array(entry.astype(np.int32, copy=False))
        # Dictionary columns are this very layout, so nothing is copied.
        columns = {
            f"text.{name}": pa.DictionaryArray.from_arrays(indices, _whole(text[name]), safe=False)
            for name in text.schema.names
        }
        columns |= {name: pa.array(getattr(self, name)) for name in _NUMBERS}
        about = {
            "version": FORMAT_VERSION,
            "origins": [origin.record(self._sample(n)) for n, origin in enumerate(self.origins)],
            "left_out": [(str(file), reason) for file, reason in self.left_out],
        }
        batch = pa.record_batch(columns, metadata={"bestrq_jax": json.dumps(about)})
        with atomic(Path(path)) as partial, pa.ipc.new_file(str(partial), batch.schema) as writer:
            writer.write_batch(batch)

    @classmethod
    def open(cls, path: str | Path, sources: str, *, root: str | None = None) -> "Corpus":
        """A saved list, with its files where `sources` and `root` are now.

        Refuses sources that are neither the saved ones nor evidently those moved or staged.
        """
        try:
            batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
            about = json.loads(batch.schema.metadata[b"bestrq_jax"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a readable list of utterances ({error}).") from None
        if about["version"] != FORMAT_VERSION:
            raise UserError(
                f"{path} has format {about['version']}, but this version of bestrq_jax reads "
                f"format {FORMAT_VERSION}. Install the version that wrote it."
            )
        names = [name for name in batch.schema.names if name.startswith("text.")]
        return cls(
            text=pa.table({name.removeprefix("text."): batch[name].dictionary for name in names}),
            entry=batch["text.ID"].indices.to_numpy(),
            origins=recognise(about["origins"], sources, root),
            left_out=[LeftOut(Path(file), reason) for file, reason in about["left_out"]],
            **{name: batch[name].to_numpy(zero_copy_only=False) for name in _NUMBERS},
        )

    def _sample(self, source: int) -> list[str]:
        """Listed paths, spread evenly over one source."""
        entries = self.entry[self.source == source]
        return [self.text["wav"][entries[row]].as_py() for row in spread(len(entries))]


def spread(rows: int) -> list[int]:
    """A fixed, even sample of `range(rows)`."""
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_FILES)).astype(int).tolist()


@dataclass
class Listing:
    """What one source holds, before it becomes part of a corpus."""

    origin: Origin
    text: dict[str, pa.ChunkedArray]
    samples: np.ndarray
    start: np.ndarray
    to_end: np.ndarray
    left_out: list[LeftOut]
    # Files at each (rate, channels), among those that were opened.
    formats: dict[tuple[int, int], int]

    def keep(self, mask: np.ndarray) -> None:
        for name, column in self.text.items():
            self.text[name] = column.filter(mask)
        self.samples, self.start, self.to_end = (
            self.samples[mask],
            self.start[mask],
            self.to_end[mask],
        )


def join(listings: Sequence[Listing]) -> Corpus:
    """One corpus of several sources. It takes their text away, to hold no column twice."""
    sizes = [len(listing.samples) for listing in listings]
    columns = {}
    for name in dict.fromkeys(name for listing in listings for name in listing.text):
        pairs = zip(listings, sizes, strict=True)
        columns[name] = _drain(deque(c for each, n in pairs for c in _take_chunks(each, name, n)))
    return Corpus(
        text=pa.table(columns),
        entry=np.arange(sum(sizes), dtype=np.int32),
        samples=np.concatenate([listing.samples for listing in listings], dtype=np.int64),
        start=np.concatenate([listing.start.astype(np.uint32) for listing in listings]),
        window=np.zeros(sum(sizes), np.int32),
        to_end=np.concatenate([listing.to_end for listing in listings]),
        source=np.repeat(np.arange(len(sizes), dtype=np.int16), sizes),
        origins=[listing.origin for listing in listings],
        left_out=[file for listing in listings for file in listing.left_out],
    )


def _take_chunks(listing: Listing, name: str, size: int) -> list[pa.Array]:
    column = listing.text.pop(name, None)
    chunks = column.chunks if column else [pa.nulls(size, pa.large_string())]
    return [chunk.fill_null("") if chunk.null_count else chunk for chunk in chunks if len(chunk)]


def _drain(chunks: deque[pa.Array]) -> pa.Array:
    """Joins chunks of text and frees each in turn, where `concat_arrays` would hold all twice."""
    lengths = np.concatenate([[0], *(pc.binary_length(chunk) for chunk in chunks)])
    offsets = np.cumsum(lengths, out=lengths)
    data, row = pa.allocate_buffer(offsets[-1]), 0
    writer = pa.FixedSizeBufferWriter(data)
    while chunks:
        # Unlike the chunk, which may be a slice, its copy holds just its own text.
        chunk = pa.concat_arrays([chunks.popleft()])
        writer.write(chunk.buffers()[2][: offsets[row + len(chunk)] - offsets[row]])
        row += len(chunk)
        pa.default_memory_pool().release_unused()
    return pa.LargeStringArray.from_buffers(row, pa.py_buffer(offsets), data)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
