"""The synthetic study: rendered accident scenes with ground-truth boxes, and the gaze of simulated subjects."""

from drivegaze.synthetic.baselines import shortcut_scores
from drivegaze.synthetic.study import StudySummary, write_study

__all__ = ["StudySummary", "shortcut_scores", "write_study"]
