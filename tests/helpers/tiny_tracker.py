"""Tiny checkpoints with which `vidsyn track` succeeds: they always output one road user that fills the image."""

import torch
import transformers

from helpers import tiny_scorers

HIDDEN_SIZE = 128


def set_constant_output(layer, bias):
    torch.nn.init.zeros_(layer.weight)
    with torch.no_grad():
        layer.bias.copy_(torch.as_tensor(bias).expand_as(layer.bias))


def write_sam2(directory, is_constant=True):
    """Write a random SAM 2 video model. If `is_constant`, its mask covers the whole image, with high confidence."""
    backbone_config = transformers.Sam2HieraDetConfig(
        hidden_size=4,
        image_size=[64, 64],
        blocks_per_stage=[1, 1, 1, 1],
        embed_dim_per_stage=[4, 8, 16, 32],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        window_size_per_stage=[8, 4, 4, 2],
        global_attention_blocks=[],
    )
    config = transformers.Sam2VideoConfig(
        image_size=64,
        vision_config=transformers.Sam2VisionConfig(
            backbone_config=backbone_config, backbone_channel_list=[32, 16, 8, 4], fpn_hidden_size=HIDDEN_SIZE
        ),
        prompt_encoder_config={"hidden_size": HIDDEN_SIZE, "image_size": 64},
        mask_decoder_config={"hidden_size": HIDDEN_SIZE, "mlp_dim": 8, "num_attention_heads": 1},
        memory_attention_hidden_size=HIDDEN_SIZE,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=8,
        memory_encoder_hidden_size=HIDDEN_SIZE,
        mask_downsampler_embed_dim=HIDDEN_SIZE,
        memory_fuser_embed_dim=HIDDEN_SIZE,
        memory_fuser_intermediate_dim=8,
    )
    torch.manual_seed(0)
    model = transformers.Sam2VideoModel(config)
    decoder = model.mask_decoder
    set_constant_output(decoder.pred_obj_score_head.proj_out, 10.0)
    if is_constant:
        heads = [decoder.iou_prediction_head, *decoder.output_hypernetworks_mlps]
        for layer in [decoder.upscale_conv2, *(head.proj_out for head in heads)]:
            set_constant_output(layer, 10.0)
    model.save_pretrained(directory)
    return str(directory)


def write_constant_detr(directory):
    """Write a DETR whose every box is a car that fills the image."""
    model = transformers.DetrForObjectDetection.from_pretrained(tiny_scorers.write_detr(directory))
    set_constant_output(model.class_labels_classifier, [0.0, 0.0, 10.0, 0.0, 0.0])
    set_constant_output(model.bbox_predictor.layers[-1], [0.0, 0.0, 10.0, 10.0])
    model.save_pretrained(directory)
    return str(directory)
