"""The entity judge's model: a zero-shot classifier of image crops."""

from vidsyn_eval.models.clip import CLIPEncoder


class EntityJudge(CLIPEncoder):
    """The image and text encoders of `settings.judge_model`: SigLIP or CLIP, in any form that `CLIPEncoder` loads.

    They embed crops and class descriptions, which `vidsyn_eval.metrics.entity` compares.
    """

    _settings_field, _path_option = "judge_model", "--judge-model"
    _alternative = "--judge-model ViT-L-14-quickgelu:openai"
