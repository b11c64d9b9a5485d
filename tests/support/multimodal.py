"""Small blocks of diffusion transformers, vision-language models and adapters."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn


def attend(query, key, value):
    heads = [x.unflatten(-1, (4, -1)).transpose(1, 2) for x in (query, key, value)]
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class JointBlock(nn.Module):
    """MMDiT: two sequences with weights of their own attend together."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(32, 96) for _ in range(2))
        self.out = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, image, text):
        fused = torch.cat([self.qkv[0](text), self.qkv[1](image)], 1)
        words, patches = attend(*fused.chunk(3, -1)).split([text.size(1), image.size(1)], 1)
        return image + self.out[1](patches), text + self.out[0](words)


class SingleBlock(nn.Module):
    """Flux's single stream, with the norms over all heads that Wan has."""

    def __init__(self):
        super().__init__()
        self.modulation, self.fused = nn.Linear(32, 64), nn.Linear(32, 160)
        self.q_norm, self.k_norm, self.out = nn.RMSNorm(32), nn.LayerNorm(32), nn.Linear(96, 32)

    def forward(self, x, time):
        scale, gate = self.modulation(time)[:, None].chunk(2, -1)
        qkv, wide = self.fused(F.layer_norm(x, (32,)) * scale).split([96, 64], -1)
        query, key, value = qkv.chunk(3, -1)
        mixed = attend(self.q_norm(query), self.k_norm(key), value)
        return x + gate * self.out(torch.cat([mixed, F.gelu(wide)], -1))


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        low_rank = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)
        self.adapter = nn.Sequential(nn.Dropout(0.1), *low_rank)

    def forward(self, x):
        return self.frozen(x) + self.adapter(x)


def llava(images):
    """The arguments of `trace`, with this many images of four tokens in each row."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=1, image_size=8, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32),
        image_token_index=31,
        vision_feature_layer=-1,
    )
    ids = torch.randint(3, 30, (len(images), 16))
    for row, count in zip(ids, images, strict=True):
        row[1 : 1 + 4 * count] = 31
    inputs = {"input_ids": ids, "pixel_values": torch.randn(sum(images), 3, 8, 8)}
    return transformers.LlavaForConditionalGeneration(config), (), inputs | {"use_cache": False}
