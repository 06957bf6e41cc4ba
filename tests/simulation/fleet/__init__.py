"""A fleet of pump stations and their hub through a year: promises P1 to P10."""

from simulation.fleet.year import run

__all__ = ["run"]
