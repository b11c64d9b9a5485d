"""A plan in other tools' forms. Each is exact, or refuses and lists what it cannot say."""

from hp_explore.exporters.formats import FORMATS, Format, export, export_text
from hp_explore.exporters.refusal import ExportError

__all__ = ["FORMATS", "ExportError", "Format", "export", "export_text"]
