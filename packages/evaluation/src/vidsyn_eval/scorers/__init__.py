"""One scorer class for each family of metrics. A scorer connects the inputs, the features and the metric functions.

A constructor validates the inputs, and `list_requests` resolves the models, so that validation precedes any download.
"""

from typing import Protocol

from vidsyn_eval.feature_extraction import FeatureRequest, FeatureStore
from vidsyn_eval.scorers.aggregation import MetricResult


class Scorer(Protocol):
    def list_requests(self) -> list[FeatureRequest]:
        """Return the requests for the features that `compute_results` reads."""

    def compute_results(self, features: FeatureStore) -> dict[str, MetricResult]:
        """Return the results by metric name, or an empty dict if every video was excluded."""
