"""Any image-and-text model of transformers at a tiny size, with one image in each row."""

import dataclasses
import inspect
import itertools
import math
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.support.causal_lms import VOCABULARY, tiny_settings, with_random_weights
from tests.support.exported import tensors

BATCH, WORDS, PATCH, PATCHES = 4, 4, 4, 4  # The patches are those along one side.
SIDE, IMAGE_TOKEN = PATCH * PATCHES, VOCABULARY - 1

_SIZES = {
    r"^(max_)?(image|img)_size$": SIDE,
    r"^(pos_emb_(height|width)|position_embedding_size)$": PATCHES,
    r"^(spatial_)?patch_size$": PATCH,
    r"^depth$": 2,
    r"^(num_position_embeddings|num_patches)$": PATCHES**2,
    r"^(mm_tokens_per_image|num_query_tokens|n_latents|resampler_n_latents)$": 4,
    r"^(projection_dim|project(or|ion)_(input|output)_dim|vision_output_dim|output_channels)$": 32,
    r"^image_token_(id|index)$": IMAGE_TOKEN,
    r"^(video|audio)_token_(id|index)$": IMAGE_TOKEN - 1,
}
_LAYER_NUMBERS = r"^(deepstack_visual_indexes|fullatt_block_indexes|cross_attention_layers)$"


def class_names():
    return sorted(set(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()))


def tiny_vision_language(name):
    """The model, and the first of the usual forms of its inputs on which it runs."""
    model_class = getattr(transformers, name)
    config = model_class.config_class(**_settings(model_class.config_class))
    _fit_rotary_sections(config.get_text_config())
    model, errors = with_random_weights(lambda: model_class(config)), []
    for images in _image_inputs(model):
        try:
            inputs = _text_inputs(model, _tokens_of(model, images)) | images
            pixels = next(iter(images.values())).requires_grad_()
            torch.autograd.grad(tensors(model(**inputs))[0].sum(), pixels)  # It reads them.
        except Exception as error:
            errors.append(error)
        else:
            pixels.requires_grad_(False)
            return model, inputs
    raise errors[0] if errors else ValueError("it takes no pixel_values")


def _settings(config_class):
    settings = tiny_settings(config_class)
    for field in dataclasses.fields(config_class):
        name = field.name
        if isinstance(part := settings.get(name), dict) and "model_type" in part:
            kind = config_class.sub_configs[name]
            kind = type(getattr(config_class(), name)) if kind is transformers.AutoConfig else kind
            settings[name] = _settings(kind) | {"model_type": kind.model_type}
        elif re.search(_LAYER_NUMBERS, name):
            settings[name] = [1]
        elif size := next((n for pattern, n in _SIZES.items() if re.search(pattern, name)), None):
            is_pair = isinstance(field.default, tuple | list) and len(field.default) == 2
            is_pair |= (
                field.default is None
                and "list" in str(field.type)
                and "int |" not in str(field.type)
            )
            settings[name] = [size, size] if is_pair else size
        elif name == "image_grid_pinpoints":
            settings[name] = [[SIDE, SIDE]]
        elif name == "patch_to_query_dict" or name.endswith("_patch_to_query_dict"):
            settings[name] = {PATCHES**2: 4}
    if "window_size" in settings and "patch_size" in settings:
        settings["window_size"] = 2 * PATCH
    return settings


def _fit_rotary_sections(text):
    """Time, height and width each turn a part of the head's pairs."""
    if isinstance(rope := getattr(text, "rope_parameters", None), dict) and "rope_type" in rope:
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _image_inputs(model):
    accepted, count = inspect.signature(model.forward).parameters, PATCHES**2
    optional = {
        "image_grid_thw": torch.tensor([[1, PATCHES, PATCHES]] * BATCH),
        "image_sizes": torch.tensor([[SIDE, SIDE]] * BATCH),
        "spatial_shapes": torch.tensor([[PATCHES, PATCHES]] * BATCH),
        "image_position_ids": torch.cartesian_prod(*[torch.arange(PATCHES)] * 2).repeat(
            BATCH, 1, 1
        ),
    }
    extras = {name: each for name, each in optional.items() if name in accepted}
    if "spatial_shapes" in extras:
        extras["pixel_attention_mask"] = torch.ones(BATCH, count, dtype=torch.int64)
    image, patch = (3, SIDE, SIDE), (3, PATCH, PATCH)
    shapes = [(BATCH, *image), (BATCH, 1, *image), (BATCH, count, math.prod(patch))]
    shapes.append((BATCH, 2, *image))  # The whole image, and its one tile.
    if "image_grid_thw" in extras:
        shapes = [(BATCH * count, *x) for x in ([2 * math.prod(patch)], [math.prod(patch)], patch)]
    without_sizes = {name: each for name, each in extras.items() if name != "image_sizes"}
    for shape, others in itertools.product(shapes, (without_sizes, extras)):
        if "pixel_values" in accepted:
            yield {"pixel_values": torch.randn(shape)} | others


def _tokens_of(model, images):
    """How many placeholders an image fills; none where it is attended to, or prepended."""
    if getattr(model.config, "image_token_id", None) != IMAGE_TOKEN:
        return 0
    if hasattr(model.config, "num_query_tokens"):
        return model.config.num_query_tokens
    owner = model if hasattr(model, "get_image_features") else model.base_model
    features = tensors(owner.get_image_features(**images, return_dict=True).pooler_output)
    return sum(each.numel() // each.size(-1) for each in features) // BATCH


def _text_inputs(model, placeholders):
    accepted = inspect.signature(model.forward).parameters
    ids = torch.randint(3, VOCABULARY - 2, (BATCH, placeholders + WORDS))
    ids[:, 1 : 1 + placeholders] = IMAGE_TOKEN
    is_image = (ids == IMAGE_TOKEN).long()
    optional = {"mm_token_type_ids": is_image, "token_type_ids": is_image, "use_cache": False}
    if model.config.is_encoder_decoder:
        optional["decoder_input_ids"] = ids[:, -WORDS:].clone()
    if "qformer_input_ids" in accepted:
        optional["qformer_input_ids"] = ids[:, -WORDS:].clone()
    return {"input_ids": ids} | {name: x for name, x in optional.items() if name in accepted}
