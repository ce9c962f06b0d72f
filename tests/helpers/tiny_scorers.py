"""Tiny random checkpoints of the scoring models, saved by transformers so that the real loaders read them."""

import string

import torch
import transformers

ENCODER_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DETR_SIZES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 6,
}
DETECTOR_SIZE = {"shortest_edge": 96, "longest_edge": 160}


def _save_checkpoint(directory, model_class, config, *processors):
    torch.manual_seed(0)
    for component in (model_class(config), *processors):
        component.save_pretrained(directory)
    return str(directory)


def write_clip(directory):
    letters = [letter + suffix for letter in string.ascii_lowercase + ",-" for suffix in ("", "</w>")]
    vocab = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    special_token_ids = {"bos_token_id": len(vocab) - 2, "eos_token_id": len(vocab) - 1}
    config = transformers.CLIPConfig(
        text_config=ENCODER_SIZES | special_token_ids | {"vocab_size": len(vocab)},
        vision_config=ENCODER_SIZES | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.CLIPProcessor(image_processor, transformers.CLIPTokenizer(vocab=vocab, merges=[]))
    return _save_checkpoint(directory, transformers.CLIPModel, config, processor)


def write_dinov2(directory):
    config = transformers.Dinov2Config(**ENCODER_SIZES, image_size=224, patch_size=56)
    return _save_checkpoint(directory, transformers.Dinov2Model, config)


def write_detr(directory):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    labels = dict(enumerate(["person", "bicycle", "car", "dog"]))
    config = transformers.DetrConfig(backbone_config=backbone, id2label=labels, **DETR_SIZES)
    processor = transformers.DetrImageProcessor(size=DETECTOR_SIZE)
    return _save_checkpoint(directory, transformers.DetrForObjectDetection, config, processor)


def write_grounding_dino(directory):
    # The model hard-codes BERT's token ids for [CLS], [SEP] and the period.
    tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokens |= dict(enumerate(["ego", "-", "car", "hits", "a", "pedestrian", "cyclist"], 200))
    vocab = {tokens.get(index, f"[unused{index}]"): index for index in range(1030)}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1, 1, 1], num_heads=[1, 1, 1], window_size=2, out_indices=[2, 3]
        ),
        text_config=transformers.BertConfig(**ENCODER_SIZES, vocab_size=len(vocab)),
        num_feature_levels=2,
        **DETR_SIZES,
    )
    image_processor = transformers.GroundingDinoImageProcessor(size=DETECTOR_SIZE)
    processor = transformers.GroundingDinoProcessor(image_processor, transformers.BertTokenizer(vocab=vocab))
    return _save_checkpoint(directory, transformers.GroundingDinoForObjectDetection, config, processor)


def write_siglip(directory):
    """Write a SigLIP model with a case-sensitive tokenizer of single characters, as SigLIP 2's is case-sensitive."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_letters, "."]
    tokenizer = transformers.GemmaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    config = transformers.SiglipConfig(
        text_config=ENCODER_SIZES
        | {"vocab_size": len(tokens), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
        vision_config=ENCODER_SIZES | {"image_size": 32, "patch_size": 8},
    )
    image_processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return _save_checkpoint(
        directory, transformers.SiglipModel, config, transformers.SiglipProcessor(image_processor, tokenizer)
    )
