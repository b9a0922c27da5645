"""How good a run's newest checkpoint is."""

from halation.jobs.evaluate.results import describe, evaluate
from halation.jobs.evaluate.sets import Sampling
from halation.jobs.evaluate.subject import open_run

__all__ = ["Sampling", "describe", "evaluate", "open_run"]
