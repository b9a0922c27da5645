"""How good a run's newest checkpoint is."""

from halation.evaluate.results import evaluate
from halation.evaluate.sets import Sampling
from halation.evaluate.subject import open_run
from halation.evaluate.words import describe

__all__ = ["Sampling", "describe", "evaluate", "open_run"]
