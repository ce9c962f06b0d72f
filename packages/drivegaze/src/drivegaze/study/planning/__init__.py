"""Study planning: group clips into playlists, render the playlist videos, and schedule the recording sessions."""

from drivegaze.study.planning.pipeline import plan_study
from drivegaze.study.planning.summary import StudyPlan

__all__ = ["StudyPlan", "plan_study"]
