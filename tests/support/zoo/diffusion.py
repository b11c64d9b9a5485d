"""A sample of diffusers' models, with four layers of width 64 on images of 144 patches."""

import torch

from tests.support.causal_lms import with_random_weights

BATCH, WORDS, WIDTH = 4, 16, 64
SIDE, PATCHES = 24, 12  # Along one side of a latent image.

_BLOCKS = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 4, "in_channels": 4}
_JOINT = _BLOCKS | {"joint_attention_dim": WIDTH}
_CROSS = _BLOCKS | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH, "out_channels": 4}
_SINGLE = _JOINT | {"num_layers": 2, "num_single_layers": 2}
_IMAGE, _VIDEO, _PATCHES = (4, SIDE, SIDE), (4, 2, SIDE, SIDE), (PATCHES**2, 4)
_POOLED = {"pooled_projections": (WIDTH,)}
_MASK = {"encoder_attention_mask": torch.ones(BATCH, WORDS, dtype=torch.bool)}


def _ids(axes):
    return {
        "img_ids": torch.arange(1.0 * PATCHES**2).repeat(axes, 1).T,
        "txt_ids": torch.zeros(WORDS, axes),
    }


# The settings, the shape of one sample, and the other inputs. A tuple is a shape too.
_MODELS = {
    "AuraFlowTransformer2DModel": (
        {key: each for key, each in _JOINT.items() if key != "num_layers"}
        | {"num_mmdit_layers": 2, "num_single_dit_layers": 2, "caption_projection_dim": WIDTH}
        | {"sample_size": SIDE, "pos_embed_max_size": PATCHES**2},
        _IMAGE,
        {},
    ),
    "CogVideoXTransformer3DModel": (
        _BLOCKS
        | {"out_channels": 4, "time_embed_dim": 16, "text_embed_dim": WIDTH}
        | {"sample_width": SIDE, "sample_height": SIDE}
        | {"sample_frames": 5, "max_text_seq_length": WORDS},
        (2, 4, SIDE, SIDE),
        {},
    ),
    "CogView4Transformer2DModel": (
        _BLOCKS
        | {"out_channels": 4, "text_embed_dim": WIDTH, "time_embed_dim": 16, "condition_dim": 8},
        _IMAGE,
        dict.fromkeys(("original_size", "target_size", "crop_coords"), (2,)),
    ),
    "DiTTransformer2DModel": (
        _BLOCKS | {"sample_size": SIDE, "num_embeds_ada_norm": 10},
        _IMAGE,
        {"encoder_hidden_states": None, "class_labels": torch.arange(BATCH)},
    ),
    "Flux2Transformer2DModel": (
        _SINGLE | {"axes_dims_rope": (4, 4, 4, 4), "timestep_guidance_channels": 16},
        _PATCHES,
        _ids(4) | {"guidance": ()},
    ),
    "FluxTransformer2DModel": (
        _SINGLE | {"pooled_projection_dim": WIDTH, "axes_dims_rope": (4, 6, 6)},
        _PATCHES,
        _POOLED | _ids(3),
    ),
    "HunyuanVideoTransformer3DModel": (
        _BLOCKS
        | {"num_layers": 2, "num_single_layers": 2, "num_refiner_layers": 1, "out_channels": 4}
        | {"text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH, "rope_axes_dim": (4, 6, 6)},
        _VIDEO,
        _POOLED | _MASK | {"guidance": ()},
    ),
    "LTXVideoTransformer3DModel": (
        _CROSS,
        _PATCHES,
        _MASK | {"num_frames": 1, "height": PATCHES, "width": PATCHES},
    ),
    "Lumina2Transformer2DModel": (
        {"hidden_size": WIDTH, "num_attention_heads": 4, "num_kv_heads": 2, "in_channels": 4}
        | {"num_layers": 2, "num_refiner_layers": 1, "axes_dim_rope": (4, 6, 6)}
        | {"cap_feat_dim": WIDTH},
        _IMAGE,
        _MASK,
    ),
    "MochiTransformer3DModel": (
        _BLOCKS | {"pooled_projection_dim": 32, "text_embed_dim": WIDTH, "time_embed_dim": 16},
        _VIDEO,
        _MASK,
    ),
    "PixArtTransformer2DModel": (_CROSS | {"sample_size": SIDE}, _IMAGE, {}),
    "QwenImageTransformer2DModel": (
        _JOINT | {"out_channels": 1, "axes_dims_rope": (4, 6, 6)},
        _PATCHES,
        {"img_shapes": [[(1, PATCHES, PATCHES)]] * BATCH},
    ),
    "SD3Transformer2DModel": (
        _JOINT
        | {"sample_size": SIDE, "caption_projection_dim": WIDTH, "pooled_projection_dim": WIDTH}
        | {"out_channels": 4},
        _IMAGE,
        _POOLED,
    ),
    "SanaTransformer2DModel": (
        _CROSS | {"num_cross_attention_heads": 4, "cross_attention_head_dim": 16},
        (4, PATCHES, PATCHES),
        {},
    ),
    "UNet2DConditionModel": (
        {"block_out_channels": (32, WIDTH), "layers_per_block": 1, "cross_attention_dim": WIDTH}
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "norm_num_groups": 8}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 4},
        (4, PATCHES, PATCHES),
        {},
    ),
    "WanTransformer3DModel": (
        _BLOCKS | {"out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 4 * WIDTH},
        _VIDEO,
        {},
    ),
}


def class_names():
    return list(_MODELS)


def tiny_diffusion(name):
    import diffusers

    settings, shape, others = _MODELS[name]
    model = with_random_weights(lambda: getattr(diffusers, name)(**settings))
    given = {"sample" if name.startswith("UNet") else "hidden_states": shape}
    given |= {"encoder_hidden_states": (WORDS, WIDTH), "timestep": ()} | others
    return model, {
        key: torch.rand(BATCH, *each) if isinstance(each, tuple) else each
        for key, each in given.items()
        if each is not None
    }
