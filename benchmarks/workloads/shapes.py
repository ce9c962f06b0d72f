"""The dimensions of the benchmark's studies, which all differ from those of `drivegaze demo`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StudyShape:
    """The dimensions of a study. `frame_count` is per clip, and `size` is (height, width)."""

    clip_count: int
    frame_count: int
    fps: int
    size: tuple[int, int]
    subject_count: int
    is_scattered: bool = False
    """Whether each subject has independent gaze targets that cover the entire image."""

    def __str__(self) -> str:
        clips = f"{self.clip_count:,} clips of {self.frame_count} frames, {self.size[1]}x{self.size[0]}"
        return f"{clips} at {self.fps} fps, {self.subject_count} subjects{' with scattered gaze' * self.is_scattered}"


SHAPES = {
    "small": StudyShape(6, 75, 25, (540, 960), 3),
    "large": StudyShape(30, 150, 50, (1080, 1920), 16),
    "scattered": StudyShape(20, 96, 24, (576, 1024), 30, is_scattered=True),
    "tiny-clips": StudyShape(3000, 20, 20, (90, 160), 4),
    "long-clips": StudyShape(2, 7500, 25, (360, 640), 8),
}
