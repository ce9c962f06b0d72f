"""Causal token grounding (CTG): accident reason answering (ArA) from a set of video tokens."""

import torch
from torch import Tensor, nn

from vidsyn.encoders.text import TextEmbeddings

QUESTION_TOKENS, ANSWER_TOKENS = 10, 32
_HEAD_COUNT = 8


class AnswerHead(nn.Module):
    """Scores each answer against the question and the video. Weights are shared, so answer order has no effect."""

    def __init__(self, video_size: int, text_size: int, hidden_size: int) -> None:
        super().__init__()
        self.video = nn.Linear(video_size, hidden_size)
        self.text = nn.Sequential(nn.LayerNorm(text_size), nn.Linear(text_size, hidden_size))
        self.attention = nn.MultiheadAttention(hidden_size, _HEAD_COUNT, batch_first=True)
        self.score = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, 1, bias=False),
        )

    def forward(self, video: Tensor, question: TextEmbeddings, answers: TextEmbeddings) -> Tensor:
        """Return logits (batch, answers).

        `video` is (batch, tokens, video_size), and `answers.tokens` is (batch, answers, tokens, text_size).
        """
        context = torch.cat([self.text(question.tokens), self.video(video)], dim=1)
        padding = nn.functional.pad(~question.mask, (0, video.shape[1]))
        answer_tokens = self.text(answers.tokens)
        attended, _ = self.attention(answer_tokens.flatten(1, 2), context, context, padding, need_weights=False)
        weights = answers.mask / answers.mask.sum(dim=-1, keepdim=True)
        pooled = (attended.reshape(answer_tokens.shape) * answer_tokens * weights[..., None]).sum(dim=2)
        return self.score(pooled).squeeze(-1).float()
