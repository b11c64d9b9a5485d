"""Tensor properties as functions, so that a program can name and call them."""

import torch


def T(input: torch.Tensor) -> torch.Tensor:
    return input.T


def mT(input: torch.Tensor) -> torch.Tensor:
    return input.mT


def H(input: torch.Tensor) -> torch.Tensor:
    return input.H


def mH(input: torch.Tensor) -> torch.Tensor:
    return input.mH


AS_FUNCTIONS = {
    "T": T,
    "mT": mT,
    "H": H,
    "mH": mH,
    "real": torch.real,
    "imag": torch.imag,
    "data": torch.Tensor.detach,
}
