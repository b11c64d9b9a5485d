"""A plan in other tools' forms. Each is exact, or refuses and lists what it cannot say."""

from hp_explore.exporters.refusal import ExportError
from hp_explore.exporters.registry import FORMATS, Format, export, export_text

__all__ = ["FORMATS", "ExportError", "Format", "export", "export_text"]
