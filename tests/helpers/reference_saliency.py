"""pysaliency, the reference implementation for the saliency tests and benchmark."""

import sys
import types
from importlib.util import find_spec

import numpy as np

PYSALIENCY_MISSING_MESSAGE = "pysaliency is not installed: uv run --with pysaliency==0.2.22"


def import_pysaliency():
    """Return pysaliency, or None if it is not installed. It needs two names that numpy and setuptools have removed."""
    if find_spec("pysaliency") is None:
        return None
    if not hasattr(np, "trapz"):
        np.trapz = np.trapezoid  # noqa: NPY201 - the same function under its old name
    if needs_stub := find_spec("pkg_resources") is None:  # pysaliency uses it only to read MATLAB models' scripts
        sys.modules["pkg_resources"] = types.SimpleNamespace(resource_string=None, resource_listdir=None)
    try:
        import pysaliency
    finally:
        if needs_stub:
            del sys.modules["pkg_resources"]
    return pysaliency


def compute_pysaliency_metrics(prediction, gaze, fixations, negatives, baseline, jitter=False):
    """Compute one frame's seven metrics with pysaliency. `fixations` and `negatives` are rows of (x, y)."""
    pysaliency = import_pysaliency()

    class FixedMapModel(pysaliency.SaliencyMapModel):
        def __init__(self, image):
            super().__init__(caching=False)
            self.image = image.astype(float)  # as pysaliency's file loader does

        def _saliency_map(self, stimulus):
            return self.image.copy()

    # pysaliency's shuffled AUC takes the negatives from the fixations on a second stimulus.
    stimuli = pysaliency.Stimuli([np.zeros(gaze.shape), np.ones(gaze.shape)])
    x, y = np.concatenate([fixations, negatives]).T
    stimulus_indices = np.repeat([0, 1], [len(fixations), len(negatives)])
    with np.errstate(invalid="ignore"):  # pysaliency multiplies uninitialized memory by NaN
        all_fixations = pysaliency.Fixations.create_without_history(x, y, stimulus_indices)
    positives, stimulus = all_fixations[all_fixations.n == 0], stimuli[:1]
    model = pysaliency.ResizingSaliencyMapModel(FixedMapModel(prediction), verbose=False)
    ground_truth = FixedMapModel(gaze)
    density, prior = map(pysaliency.models.SaliencyMapNormalizingModel, (model, FixedMapModel(baseline)))
    with np.errstate(divide="ignore"):
        return {
            "kld": pysaliency.metrics.MIT_KLDiv(model.saliency_map(stimulus[0]), ground_truth.image),
            "cc": model.CC(stimulus, ground_truth),
            "sim": model.SIM(stimulus, ground_truth),
            "nss": model.NSS(stimulus, positives),
            "auc_judd": model.AUC_Judd(stimulus, positives, jitter=jitter),
            "sauc": model.sAUCs(stimuli, all_fixations)[: len(fixations)].mean(),
            "ig": density.information_gain(stimulus, positives, prior),
        }
