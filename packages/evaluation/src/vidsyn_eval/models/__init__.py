"""Pretrained models: loading, video and image encoders, detectors, the entity judge and the tracker."""
