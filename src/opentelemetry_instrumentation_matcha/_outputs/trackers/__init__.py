"""Experiment trackers as an output: `output` decides what each of the job's runs gets, and a file for each writes it.

To add a tracker, write a module here with a `watch(runs, patches)` function, and list it in `TRACKERS`.
"""

TRACKERS = ("mlflow", "wandb", "tensorboard")
