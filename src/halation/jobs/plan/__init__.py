"""What a run would cost, found before it starts and without allocating its model."""

from halation.jobs.plan.planning import plan
from halation.jobs.plan.report import Plan, describe

__all__ = ["Plan", "describe", "plan"]
