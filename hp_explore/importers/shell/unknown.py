"""Text whose value the script does not give. It stays in a word, as its source between marks."""

import re

# The marks are private-use characters: an unset variable starts with U+E000, anything else with
# U+E001, and both end with U+E002.
MARKED = re.compile("[\ue000\ue001]([^\ue002]*+)\ue002")
_BLANK = "\ue003"  # Keeps the source in one word.
_UNSET = re.compile("\ue000([^\ue002]*)\ue002")


def unset(name: str) -> str:
    return f"\ue000${name}\ue002"


def unknown(source: str) -> str:
    return f"\ue001{_BLANK.join(readable(source)[:80].split())}\ue002"


def unknown_in(text: str) -> list[str]:
    return [source.replace(_BLANK, " ") for source in MARKED.findall(text)]


def unset_in(text: str) -> list[str]:
    return _UNSET.findall(text)


def without_unset(text: str) -> str:
    """Give the text as the shell would have it in an empty environment."""
    return _UNSET.sub("", text)


def readable(text: str) -> str:
    return MARKED.sub(r"\1", text).replace(_BLANK, " ")
