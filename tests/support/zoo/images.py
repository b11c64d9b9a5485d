"""A sample of timm's classifiers, one of each build, on images of 64 by 64 pixels."""

import torch

from tests.support.causal_lms import with_random_weights

BATCH, SIDE = 4, 64

_PLAIN = {"img_size": SIDE, "embed_dim": 192, "depth": 4, "num_heads": 4}
_STAGES = {"img_size": SIDE, "depths": (2, 2, 2, 2)}
_SWIN = _STAGES | {"embed_dim": 32, "num_heads": (2, 4, 8, 16), "window_size": 4}
_MODELS = {
    "beit_base_patch16_224": _PLAIN,
    "cait_xxs24_224": _PLAIN,
    "convnext_atto": {},
    "convnextv2_atto": {},
    "deit3_small_patch16_224": _PLAIN,
    "efficientnet_b0": {},
    "eva02_small_patch14_224": _PLAIN | {"patch_size": 16},
    "gmlp_ti16_224": {"img_size": SIDE},
    "mixer_s16_224": {"img_size": SIDE},
    "mobilenetv3_small_100": {},
    "poolformer_s12": {},
    "pvt_v2_b0": {"num_heads": (2, 2, 4, 8)},
    "resnet18": {},
    "resnet26": {},
    "swin_tiny_patch4_window7_224": _SWIN,
    "swinv2_tiny_window8_256": _SWIN,
    "vit_base_patch16_siglip_224": _PLAIN,
    "vit_small_patch14_reg4_dinov2": _PLAIN | {"patch_size": 16},
    "vit_small_patch16_224": _PLAIN,
    "xcit_nano_12_p16_224": {"img_size": SIDE, "depth": 4},
}


def class_names():
    return list(_MODELS)


def tiny_classifier(name):
    import timm

    model = with_random_weights(lambda: timm.create_model(name, num_classes=10, **_MODELS[name]))
    return model, {"x": torch.randn(BATCH, 3, SIDE, SIDE)}
