"""The models that the GPUs of one process share."""

from .attribution import Lessons

SharedModels = dict[str, Lessons]
