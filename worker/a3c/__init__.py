"""A3C on Gymnasium. `training.work` is one worker; `hogwild.a3c` starts several.

`settings`, `references`, `environments`, `spaces`, `progress` and what they import do without torch, so that the
launching process can check a run and watch it without paying for that import.
"""
