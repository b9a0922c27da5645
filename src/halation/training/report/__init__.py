"""`report.html`: a run in one offline file, made from the run folder alone and without torch."""

from halation.training.report.writer import Report, write_report

__all__ = ["Report", "write_report"]
