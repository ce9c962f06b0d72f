"""Training CTS and CTG on the frozen miniature's stored features, with stage 2's losses, in each compared variant."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import drivegaze
from features import GATE_FRAMES, compute_gate_inputs
from study import WINDOW_FRAMES
from vidsyn.causal.branch import CausalBranch
from vidsyn.causal.gaze_losses import compute_gaze_distribution, compute_prior_loss
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.causal.selection import Selection
from vidsyn.encoders.text import ClipTextEncoder, TextEmbeddings
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import Settings, load_preset
from vidsyn.training.objectives import compute_ara_terms

VARIANTS: dict[str, dict[str, Any]] = {
    "gaze": {},
    "no-gaze": {"causal.gaze": "none"},
    "shuffled-gaze": {"causal.gaze": "shuffled"},
    "paper-gate": {"causal.gate": True, "causal.gaze_prior": 0},
}
_BATCH_CLIPS, _LEARNING_RATE, _WEIGHT_DECAY, _CHANNEL_DROPOUT, _WARMUP_STEPS = 4, 3e-3, 0.05, 0.1, 20
_CPU = torch.device("cpu")


@dataclass
class ClipFeatures:
    """The stored tensors of some clips. Each has the clips as its first axis, and the frames as its second."""

    hook_points: list[Tensor]
    gaze: Tensor
    clip_tokens: Tensor | None = None

    @classmethod
    def from_files(cls, clips: list[drivegaze.Clip], directory: Path) -> ClipFeatures:
        files = [load_file(directory / f"{clip.clip_id}.safetensors") for clip in clips]
        tap_names = sorted(name for name in files[0] if name.startswith("point"))
        hook_points = [torch.stack([file[name] for file in files]) for name in tap_names]
        return cls(hook_points, torch.stack([file["gaze"] for file in files]))

    def attach_gate_inputs(self, clip_tokens: Tensor, gaze: Tensor) -> ClipFeatures:
        return ClipFeatures([point[:, GATE_FRAMES] for point in self.hook_points], gaze, clip_tokens)

    def select_tokens(self, branch: CausalBranch, indices: tuple[Tensor, Tensor], rng: PerSampleGenerator) -> Selection:
        """Run CTS on the (clips, frames) `indices`. Outside training, the gate gets no gaze."""
        hook_points = [point[indices].flatten(0, 1).float() for point in self.hook_points]
        hook_points = [torch.nn.functional.dropout2d(point, _CHANNEL_DROPOUT, branch.training) for point in hook_points]
        if self.clip_tokens is None:
            return branch.select_ungated(hook_points, len(indices[0]))
        return branch.select_gated(hook_points, self.clip_tokens[indices], self.gaze[indices] * branch.training, rng)


class QuestionEmbeddings:
    """The question and the five answers of each clip, as text embeddings."""

    def __init__(self, encoder: ClipTextEncoder, clips: list[drivegaze.Clip]) -> None:
        texts = sorted({option for clip in clips for option in clip.record.options})
        self._answer_embeds = encoder.encode(texts, ANSWER_TOKENS)
        self._question_embeds = encoder.encode([clips[0].record.question], QUESTION_TOKENS)
        self._option_indices = torch.tensor([list(map(texts.index, clip.record.options)) for clip in clips])
        self.correct_indices = torch.tensor([clip.record.answer for clip in clips])

    def get_embeddings(self, clip_indices: Tensor) -> tuple[TextEmbeddings, TextEmbeddings]:
        question = TextEmbeddings(*(tensor[[0] * len(clip_indices)] for tensor in self._question_embeds))
        return question, TextEmbeddings(*(tensor[self._option_indices[clip_indices]] for tensor in self._answer_embeds))


def train_branch(
    branch: CausalBranch, data: ClipFeatures, questions: QuestionEmbeddings, settings: Settings, step_count: int
) -> None:
    """Each step takes four frames of four clips."""
    optimizer = torch.optim.AdamW(branch.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    causal, (clip_count, frame_count) = settings.causal, data.gaze.shape[:2]
    targets = compute_gaze_distribution(data.gaze, branch.grid, causal.gaze_spread).flatten(2)
    targets = {"recorded": targets, "none": 0 * targets, "shuffled": targets.roll(1, dims=0)}[causal.gaze]
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
            1, (step + 1) / _WARMUP_STEPS, 2 * (1 - step / step_count)
        )
        clip_indices = torch.randint(clip_count, (_BATCH_CLIPS,))
        indices = clip_indices[:, None], torch.rand(_BATCH_CLIPS, frame_count).argsort(dim=1)[:, : len(GATE_FRAMES)]
        rng = PerSampleGenerator(range(step * _BATCH_CLIPS, (step + 1) * _BATCH_CLIPS), _CPU)
        selection = data.select_tokens(branch, indices, rng)
        answers = branch.compute_logits(selection, *questions.get_embeddings(clip_indices), rng)
        loss = settings.train.ara_weight * sum(
            compute_ara_terms(answers, questions.correct_indices[clip_indices]).values()
        )
        (loss + causal.gaze_prior * compute_prior_loss(selection.scores, targets[indices])).mean().backward()
        torch.nn.utils.clip_grad_norm_(branch.parameters(), settings.train.max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
    branch.eval()


@torch.no_grad()
def score_tokens(
    branch: CausalBranch, data: ClipFeatures, questions: QuestionEmbeddings
) -> tuple[np.ndarray, np.ndarray]:
    """Return CTS's logits (clips, frames, rows, columns), and whether CTG answers each clip correctly."""
    scores, is_correct = [], []
    for clip_index in torch.arange(len(data.gaze))[:, None]:
        rng = PerSampleGenerator(clip_index.tolist(), _CPU)
        selection = data.select_tokens(branch, (clip_index[:, None], torch.arange(data.gaze.shape[1])[None]), rng)
        logits = branch.compute_logits(selection, *questions.get_embeddings(clip_index), rng).causal
        scores.append(selection.scores[0].unflatten(1, branch.grid))
        is_correct.append(logits.argmax().item() == questions.correct_indices[clip_index].item())
    return torch.stack(scores).numpy(), np.array(is_correct)


def run_variant(work_directory: Path, name: str, step_count: int) -> None:
    """Train the variant, and write its weights and its token scores on the held-out clips to `variants`."""
    settings = load_preset("miniature").apply_overrides(VARIANTS[name])
    text_encoder = ClipTextEncoder(settings.clip)
    frame_encoder = ClipFrameEncoder(settings.clip) if settings.causal.gate else None

    def read_study(study_name: str, split: str, *feature_names: str) -> tuple[QuestionEmbeddings, list[ClipFeatures]]:
        clips = drivegaze.open(work_directory / study_name / "dataset").select(split)
        data = [
            ClipFeatures.from_files(clips, work_directory / study_name / feature_name) for feature_name in feature_names
        ]
        if frame_encoder:
            gate_inputs = compute_gate_inputs(frame_encoder, clips)
            data = [features.attach_gate_inputs(*gate_inputs) for features in data]
        return QuestionEmbeddings(text_encoder, clips), data

    questions, (data,) = read_study("training", "train", "prompted")
    torch.manual_seed(0)
    branch = CausalBranch(
        [point.shape[2] for point in data.hook_points], frame_encoder, text_encoder.hidden_size, settings.causal
    )
    train_branch(branch, data, questions, settings, step_count)
    (output_directory := work_directory / "variants").mkdir(exist_ok=True)
    weights = {f"causal.{key}": weight.half() for key, weight in branch.state_dict().items()}
    save_file(weights, output_directory / f"{name}.safetensors")
    questions, (prompted, unprompted) = read_study("held-out", "all", "prompted", "unprompted")
    # The prompt contains the answer, so answers are scored without it.
    unprompted_scores, is_answer_correct = score_tokens(branch, unprompted, questions)
    np.savez(
        output_directory / f"{name}.npz",
        prompted=score_tokens(branch, prompted, questions)[0],
        unprompted=unprompted_scores,
        is_answer_correct=is_answer_correct,
        frame_indices=GATE_FRAMES if frame_encoder else range(WINDOW_FRAMES),
    )
