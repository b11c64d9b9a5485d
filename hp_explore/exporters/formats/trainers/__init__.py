"""Jobs for Megatron-LM, torchtitan and accelerate, which run standard plans alone."""
