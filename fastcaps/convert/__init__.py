"""Recognises hand-written routing layers by their behaviour and swaps in fused ones."""

from fastcaps.convert.conversion import convert
from fastcaps.convert.report import Converted, Report, Skipped

__all__ = ["Converted", "Report", "Skipped", "convert"]
