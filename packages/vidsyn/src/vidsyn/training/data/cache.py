"""The disk cache of the frozen encoders' outputs.

An entry is named by the digest of its inputs, so it is never stale.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import compute_digest
from drivegaze.utils.logging import show_progress
from drivegaze.utils.prefetch import prefetch_items
from drivegaze.video import Size, compute_content_digest, read_frames
from vidsyn.checkpoints import write_tensors
from vidsyn.encoders.text import TextEmbeddings, TextEncoder
from vidsyn.training.data.dataset import Example, ExclusionReason
from vidsyn.training.data.sampler import Window

_VERSION = 3
"""Increment this when the code computes different outputs from the same inputs."""
_TEXT_BATCH_SIZE = 16
_THREAD_COUNT = min(12, os.cpu_count() or 1)
"""Decoding threads. A GPU encodes a chunk several times faster than one core decodes it."""

Chunk = tuple[Example, tuple[int, ...]]
"""An example and the indices of the frames that share one cache entry."""
Phrase = tuple[str, int | None]
"""A text and its length in tokens. None selects the length that the denoiser expects."""


class UndecodableClipsError(InputError):
    """Some videos failed to decode. `exclusions` has one record per clip."""

    def __init__(self, exclusions: list[Exclusion]) -> None:
        details = format_truncated_list(exclusion.detail for exclusion in exclusions)
        super().__init__(f"{format_count(len(exclusions), 'clip')} cannot be decoded: {details}")
        self.exclusions = exclusions


def iter_window_chunks(window: Window, by_window: bool) -> Iterator[tuple[Chunk, list[int] | None]]:
    """Yield the chunks that contain `window`, each with the window's rows in it, or one chunk if `by_window`."""
    parts = [(tuple(window.frames), None)] if by_window else window.example.iter_chunks(window.frames)
    return (((window.example, frames), rows) for frames, rows in parts)


def _get_entry_path(directory: Path, *content: object) -> Path:
    key = compute_digest(_VERSION, *content)
    return directory / key[:2] / f"{key}.safetensors"


def _read_tensor(path: Path, name: str, rows: list[int] | None = None) -> Tensor:
    try:
        with safe_open(path, "pt") as file:
            if rows is None:
                return file.get_tensor(name).clone()
            return file.get_slice(name)[rows[0] : rows[-1] + 1][[row - rows[0] for row in rows]]
    except SafetensorError:
        raise InputError(f"{path} is corrupt. Delete it, and it will be recomputed.") from None


def _iter_shards(paths: Collection[Path]) -> Iterator[list[Path]]:
    """Yield this process's shard of the missing `paths`, in two rounds that each end with a barrier.

    Round 1 shards by global rank. Round 2 shards by local rank, and is empty unless each machine has its own disk.
    """
    state = PartialState()
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    for rank, shard_count in (
        (state.process_index, state.num_processes),
        (state.local_process_index % local_world_size, local_world_size),
    ):
        yield [path for path in paths if int(path.stem, 16) % shard_count == rank and not path.exists()]
        state.wait_for_everyone()


def _write_entries(entries: Iterable[tuple[Path, dict[str, Tensor]]]) -> None:
    """Write each entry on a thread, while the next ones are computed."""
    for future in prefetch_items(lambda entry: write_tensors(*entry), entries):
        future.result()


def _encode_phrases(phrases: dict[Path, Phrase], encoder: TextEncoder) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Yield the entry of each of `phrases`. Batches are padded to one size, because rounding depends on the size."""
    batch_size = 1 if encoder.device.type == "cpu" else _TEXT_BATCH_SIZE
    for length in dict.fromkeys(length for _, length in phrases.values()):
        for paths in batched((path for path in phrases if phrases[path][1] == length), batch_size, strict=False):
            embeds = encoder.encode([phrases[path][0] for path in paths] + [""] * (batch_size - len(paths)), length)
            for path, tokens, mask in zip(
                paths, embeds.tokens.to("cpu", encoder.dtype), embeds.mask.cpu(), strict=False
            ):
                yield path, {"tokens": tokens[mask] if encoder.zero_padding else tokens, "mask": mask}


@dataclass
class FrameCache:
    """The outputs of one frame encoder, with one file per chunk."""

    directory: Path
    encoder_digest: str
    size: Size
    by_window: bool = False
    """Whether each window is one chunk, for an encoder whose output for a frame depends on earlier frames."""
    _paths: dict[Chunk, Path] = field(default_factory=dict)

    def locate(self, chunks: Collection[Chunk]) -> list[Chunk]:
        """Derive the paths of `chunks` from their content, and return the chunks that are not cached yet."""
        contents = prefetch_items(lambda chunk: compute_content_digest(chunk[0].video, chunk[1]), chunks)
        for chunk, content in zip(chunks, show_progress(contents, "Reading clips", len(chunks)), strict=True):
            self._paths[chunk] = _get_entry_path(
                self.directory, self.encoder_digest, self.size, content.result(), chunk[1]
            )
        return [chunk for chunk in chunks if not self._paths[chunk].exists()]

    def fill(self, encode: Callable[[np.ndarray], Tensor], description: str) -> None:
        """Compute the located entries that are missing. Decoding errors are raised after all others are cached."""
        chunks, failures = {path: chunk for chunk, path in self._paths.items()}, []

        def decode_chunk(path: Path) -> np.ndarray:
            example, frame_indices = chunks[path]
            return read_frames(example.video, frame_indices, self.size)

        def encode_chunks(paths: list[Path]) -> Iterator[tuple[Path, dict[str, Tensor]]]:
            futures = show_progress(
                prefetch_items(decode_chunk, paths, _THREAD_COUNT), f"Caching {description}", len(paths)
            )
            for path, future in zip(paths, futures, strict=True):
                if isinstance(future.exception(), InputError):
                    failures.append((chunks[path][0].clip.clip_id, str(future.exception())))
                else:
                    yield path, {"values": encode(future.result())}

        for paths in _iter_shards(chunks):
            _write_entries(encode_chunks(paths))
        if details := dict(gather_object(failures)):
            raise UndecodableClipsError(
                [Exclusion(clip_id, ExclusionReason.INVALID_VIDEO, detail) for clip_id, detail in details.items()]
            )

    def read(self, window: Window) -> Tensor:
        """Return the cached outputs for the frames of `window`."""
        parts = iter_window_chunks(window, self.by_window)
        return torch.cat([_read_tensor(self._paths[chunk], "values", rows) for chunk, rows in parts])


@dataclass
class TextCache:
    """The outputs of the text encoder, with one file per phrase."""

    directory: Path
    encoder_digest: str

    def _get_path(self, phrase: Phrase) -> Path:
        return _get_entry_path(self.directory, self.encoder_digest, *phrase)

    def find_missing(self, phrases: Iterable[Phrase]) -> list[Phrase]:
        """Return those of `phrases` that are not cached yet."""
        return [phrase for phrase in phrases if not self._get_path(phrase).exists()]

    def fill(self, phrases: Iterable[Phrase], encoder: TextEncoder) -> None:
        """Encode and store those of `phrases` that are missing."""
        phrase_by_path = {self._get_path(phrase): phrase for phrase in phrases}
        for paths in _iter_shards(phrase_by_path):
            entries = _encode_phrases({path: phrase_by_path[path] for path in paths}, encoder)
            _write_entries(show_progress(entries, "Caching texts", len(paths)))

    def read(self, text: str, length: int | None = None) -> TextEmbeddings:
        """Return the cached embeddings of `text`, padded to `length` tokens."""
        path = self._get_path((text, length))
        tokens, mask = _read_tensor(path, "tokens"), _read_tensor(path, "mask")
        return TextEmbeddings(torch.nn.functional.pad(tokens.float(), (0, 0, 0, len(mask) - len(tokens))), mask)
