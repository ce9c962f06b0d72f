"""Training output: console messages, the step log `log.jsonl`, and TensorBoard event files."""

import io
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from accelerate import PartialState
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from drivegaze.utils.files import write_text

logger = logging.getLogger(__name__)

_REPORTS_PER_STAGE = 5
_GIF_FRAME_MS = 125


def log_on_main_process(message: str, level: int = logging.INFO) -> None:
    """Log `message` on the main process only, so that a multi-process launch reports it once."""
    if PartialState().is_main_process:
        logger.log(level, message)


class StepLogger:
    """Appends one JSON line per step to `path`, and periodically logs the means of the recent steps."""

    def __init__(self, path: Path, stage: int, first_step: int, step_count: int) -> None:
        self._path, self._stage, self._step_count = path, stage, step_count
        self._report_interval = min(100, max(1, step_count // _REPORTS_PER_STAGE))
        self._recent_losses: list[dict[str, float]] = []
        self._last_report_time = time.monotonic()
        # Steps after the checkpoint will run again, and a killed run may have left an incomplete line.
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        rows = ((line, json.loads(line)) for line in lines if line.endswith("}\n"))
        write_text(path, "".join(line for line, row in rows if (row["stage"], row["step"]) <= (stage, first_step)))

    def log_step(self, step: int, losses: dict[str, float]) -> None:
        """Record the mean `losses` of `step`."""
        with self._path.open("a") as file:
            file.write(json.dumps({"stage": self._stage, "step": step, **losses}) + "\n")
        self._recent_losses.append(losses)
        if step % self._report_interval == 0 or step == self._step_count:
            count, now = len(self._recent_losses), time.monotonic()
            means = ", ".join(f"{name} {sum(row[name] for row in self._recent_losses) / count:.3f}" for name in losses)
            logger.info(f"  step {step:,}: {means} ({(now - self._last_report_time) / count:.2f} s per step)")
            self._recent_losses, self._last_report_time = [], now


class TensorBoardLogger(SummaryWriter):
    """Writes one stage's event files. Events after `first_step` are purged, because those steps will run again."""

    def __init__(self, directory: Path, stage: int, first_step: int) -> None:
        super().__init__(str(directory / f"stage-{stage}"), purge_step=first_step + 1, flush_secs=20)

    def add_scalar_group(self, group: str, values: Mapping[str, float], step: int) -> None:
        """Log each of `values` under the tag "`group`/name"."""
        for name, value in values.items():
            self.add_scalar(f"{group}/{name}", value, step)

    def add_clip(self, tag: str, frames: np.ndarray, step: int) -> None:
        """Log uint8 `frames` (frames, height, width, 3) as a GIF. `add_video` does the same, but needs moviepy."""
        first, *rest = map(Image.fromarray, frames)
        gif = io.BytesIO()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=_GIF_FRAME_MS, loop=0)
        image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
        assert self.file_writer is not None
        self.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
