"""A least-recently-used cache of prompt embeddings, so that a large text encoder rarely has to be on the device."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from vidsyn.encoders.text import TextEmbeddings, TextEncoder
from vidsyn.generation.offloading import DevicePlacement

MAX_CACHED_PROMPTS = 256
"""The capacity of the cache. The embeddings of one prompt occupy up to 8 MB."""


class PromptEmbeddingCache:
    """Caches embeddings by prompt. Each prompt is encoded separately, so its embeddings never depend on the batch."""

    def __init__(self, encoder: TextEncoder, placement: DevicePlacement) -> None:
        self.hidden_size, self._encoder, self._placement = encoder.hidden_size, encoder, placement
        self._entries = OrderedDict[str, TextEmbeddings]()

    def prefetch_prompts(self, prompts: Iterable[str]) -> None:
        """Encode the uncached `prompts` consecutively, so that the encoder is moved to the device only once."""
        requested_prompts = dict.fromkeys(prompts)
        for prompt in requested_prompts:
            if prompt not in self._entries:
                embeddings = self._placement.activate_text_encoder(self._encoder).encode([prompt])
                self._entries[prompt] = TextEmbeddings(*(tensor.cpu() for tensor in embeddings))
            self._entries.move_to_end(prompt)
        while len(self._entries) > max(MAX_CACHED_PROMPTS, len(requested_prompts)):
            self._entries.popitem(last=False)

    def encode(self, prompts: Sequence[str]) -> TextEmbeddings:
        """Return the embeddings of `prompts` as one batch on the device."""
        self.prefetch_prompts(prompts)
        batch = TextEmbeddings.cat([self._entries[prompt] for prompt in prompts])
        return TextEmbeddings(*(tensor.to(self._placement.device) for tensor in batch))
