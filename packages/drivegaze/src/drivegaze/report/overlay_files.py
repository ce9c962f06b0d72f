"""The paths of overlay files, and the metadata that distinguishes them from files that must not be replaced."""

from pathlib import Path

from drivegaze import video
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest, escape_path

FIGURE_SUFFIXES = (".png", ".pdf")
_SUFFIXES = (".mp4", ".gif", *FIGURE_SUFFIXES)
_OTHER_MEDIA_SUFFIXES = {*video.VIDEO_SUFFIXES, *video.IMAGE_SUFFIXES, ".svg", ".eps"}
_MARKER_SEARCH_BYTES = 1 << 20


def get_output_paths(clips: list[Clip], output_path: Path) -> list[Path]:
    """Return an output path for each of `clips` if `output_path` is a directory, and otherwise `[output_path]`."""
    suffix = output_path.suffix.lower()
    if output_path.is_dir() or not (output_path.exists() or suffix in {*_SUFFIXES, *_OTHER_MEDIA_SUFFIXES}):
        return [output_path / f"{escape_path(clip.clip_id)}.mp4" for clip in clips]
    if suffix not in _SUFFIXES:
        raise InputError(
            f"--out must be a directory or a file name that ends in .mp4, .gif, .png or .pdf, got {output_path}."
        )
    if len(clips) > 1 and suffix not in FIGURE_SUFFIXES:
        raise InputError(f"--out must be a directory for {len(clips)} clips, or a figure, got the file {output_path}.")
    return [output_path]


def format_marker(path: Path) -> str:
    """Return the metadata of an overlay. It includes the file name, as video editors copy metadata to other files."""
    name = ascii(path.name)
    # A digest has no characters that a PDF file would escape.
    return f"drivegaze overlay {name if path.suffix.lower() == '.mp4' else compute_digest(name)}"


def check_overwrite(output_paths: list[Path], dataset: Dataset) -> None:
    """Raise `InputError` if one of `output_paths` exists and is not an earlier overlay."""
    source_videos = {clip.video.resolve() for clip in dataset if clip.video}
    for path in output_paths:
        if path.resolve() in source_videos:
            raise InputError(f"{path} is one of the dataset's videos. Specify another --out.")
        if path.is_symlink() or (path.exists() and not _is_earlier_overlay(path)):
            raise InputError(f"{path} exists, and `drivegaze overlay` did not write it. Specify another --out.")


def _is_earlier_overlay(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() != ".mp4":
        with path.open("rb") as file:
            if path.suffix.lower() == ".pdf":  # its metadata follows the images
                file.seek(max(0, path.stat().st_size - _MARKER_SEARCH_BYTES))
            return format_marker(path).encode() in file.read(_MARKER_SEARCH_BYTES)
    try:
        return video.read_metadata(path).get("comment") == format_marker(path)
    except InputError:
        return False
