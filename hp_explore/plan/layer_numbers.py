"""Layer numbers in qualified names, such as the 3 of `layers.3.mlp`."""

import re

_NUMBER = re.compile(r"(?<![^. ])[0-9]+(?![^.: ])")
_AFTER_A_DOT = re.compile(r"(?<=\.)[0-9]+\b")


def fold_layers(text: str, *, leading: bool = False) -> str:
    """Turn `layers.3.mlp` into `layers.*.mlp`, in a name or a sentence.

    With `leading`, a number that begins a name is folded too: `*.weight`.
    """
    return (_NUMBER if leading else _AFTER_A_DOT).sub("*", text)


def around_layer(name: str) -> tuple[str, int, str] | None:
    """Split a name at its first layer number: the text before, the number, and the text after."""
    found = _NUMBER.search(name)
    if found is None or len(found[0]) > 9 or found[0] != str(int(found[0])):
        return None
    return name[: found.start()], int(found[0]), name[found.end() :]
