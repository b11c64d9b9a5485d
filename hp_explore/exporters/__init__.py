"""Writes a plan in other tools' formats. Each is exact, or lists what it cannot express."""

from hp_explore.exporters.refusal import ExportError
from hp_explore.exporters.registry import FORMATS, Format, export, export_text

__all__ = ["FORMATS", "ExportError", "Format", "export", "export_text"]
