"""Checking a machine before a long job."""

from halation.jobs.doctor.job import doctor
from halation.jobs.doctor.results import Result, describe, summarise

__all__ = ["Result", "describe", "doctor", "summarise"]
