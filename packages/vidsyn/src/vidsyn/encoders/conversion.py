"""Conversion of open_clip's text tower to the transformers classes that a diffusers pipeline loads."""

from typing import Any

from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

_START_TOKEN, _END_TOKEN = "<|startoftext|>", "<|endoftext|>"


def convert_to_transformers_model(clip: Any) -> Any:
    """Return a `CLIPTextModel` with the weights of the text tower of `clip`."""
    blocks = clip.transformer.resblocks
    vocab_size, hidden_size = clip.token_embedding.weight.shape
    config = CLIPTextConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=blocks[0].mlp.c_fc.out_features,
        num_hidden_layers=len(blocks),
        num_attention_heads=blocks[0].attn.num_heads,
        max_position_embeddings=clip.context_length,
        hidden_act="quick_gelu" if type(blocks[0].mlp.gelu).__name__ == "QuickGELU" else "gelu",
        bos_token_id=vocab_size - 2,
        eos_token_id=vocab_size - 1,
    )
    model = CLIPTextModel(config).eval().requires_grad_(False)
    tower = getattr(model, "text_model", model)
    tower.embeddings.token_embedding.weight.copy_(clip.token_embedding.weight)
    tower.embeddings.position_embedding.weight.copy_(clip.positional_embedding)
    pairs = [(tower.final_layer_norm, clip.ln_final)]
    for layer, block in zip(tower.encoder.layers, blocks, strict=True):
        attention = layer.self_attn
        pairs += [(layer.layer_norm1, block.ln_1), (layer.layer_norm2, block.ln_2)]
        pairs += [(layer.mlp.fc1, block.mlp.c_fc), (layer.mlp.fc2, block.mlp.c_proj)]
        pairs += [(attention.out_proj, block.attn.out_proj)]
        weights, biases = block.attn.in_proj_weight.chunk(3), block.attn.in_proj_bias.chunk(3)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        for projection, weight, bias in zip(projections, weights, biases, strict=True):
            projection.load_state_dict({"weight": weight, "bias": bias})
    for target, source in pairs:
        target.load_state_dict(source.state_dict())
    return model


def convert_to_transformers_tokenizer(tokenizer: Any) -> Any:
    """Return the equivalent `CLIPTokenizer`. It pads with token 0, "!", as Stable Diffusion 2's tokenizer does."""
    names = {tokenizer.sot_token_id: _START_TOKEN, tokenizer.eot_token_id: _END_TOKEN}
    vocabulary = {names.get(token_id, piece): token_id for piece, token_id in tokenizer.encoder.items()}
    return CLIPTokenizer(
        vocabulary, list(tokenizer.bpe_ranks), pad_token="!", model_max_length=tokenizer.context_length
    )
